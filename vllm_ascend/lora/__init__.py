"""LoRA adapters, behind vLLM's API and its caches of loaded adapters."""
