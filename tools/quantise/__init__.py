"""Checkpoints that ModelSlim itself writes, for the tests."""
