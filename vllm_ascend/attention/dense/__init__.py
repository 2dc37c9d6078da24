"""Attention over plain keys and values, on two backends."""
