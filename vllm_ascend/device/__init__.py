"""Chip facts and runtime set-up. Nothing here imports vLLM."""
