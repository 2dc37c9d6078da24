"""DeepSeek-V4's attention: a window, compressed entries and a sink."""
