"""Attention backends, the cache layout, and the only host reads of lengths."""
