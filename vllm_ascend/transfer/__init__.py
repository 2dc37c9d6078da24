"""Moves the KV cache off the card with vLLM's connectors: to another server, or to the host."""
