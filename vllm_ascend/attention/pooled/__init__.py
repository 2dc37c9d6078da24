"""Attention to the groups of tokens that an indexer picks by their pooled keys."""
