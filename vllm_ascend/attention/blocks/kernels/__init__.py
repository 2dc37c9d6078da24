"""What goes into the indexer, and the blocks that come of its ranking."""
