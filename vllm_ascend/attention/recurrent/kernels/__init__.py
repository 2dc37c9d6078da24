"""The kernels of a gated delta layer. Only device tensors drive them, so graphs need no update."""
