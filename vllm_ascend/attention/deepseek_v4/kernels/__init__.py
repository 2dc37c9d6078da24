"""DeepSeek-V4's attention, around the vendor's indexer and sparse operator."""
