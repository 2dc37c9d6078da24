"""Kimi-Linear, Kimi-K3, and the vision tower of K2.5 and K3."""
