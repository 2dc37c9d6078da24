"""Qwen4 and Qwen3.8-Flash-Next."""
