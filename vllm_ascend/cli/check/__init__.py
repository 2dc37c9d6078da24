"""The self-test. Only its child processes import torch, which may be the thing that is broken."""
