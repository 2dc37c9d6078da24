"""Attention with a bias by distance, and the short convolutions around it, as Inkling has them."""
