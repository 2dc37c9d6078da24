"""vLLM's GPU worker and model runner, wired to the NPU."""
