"""Inkling-Small's text, and its MTP modules. Nearly every layer of vLLM's own needs CUDA."""
