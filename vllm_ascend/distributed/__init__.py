"""Collectives over HCCL."""
