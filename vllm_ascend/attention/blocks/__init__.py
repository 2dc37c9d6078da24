"""Attention over the blocks of keys that an indexer picks, as in MiniMax-M3."""
