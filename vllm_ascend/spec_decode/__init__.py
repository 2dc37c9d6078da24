"""Drafts on Ascend: thin subclasses of vLLM's proposers."""
