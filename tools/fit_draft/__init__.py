"""Fits the demo drafts on SmolLM2's own answers."""
