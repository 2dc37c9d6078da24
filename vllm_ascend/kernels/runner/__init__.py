"""What runs in place of the kernels of vLLM's runner. overrides.py is the table."""
