"""What a decode step costs the host: counts on the software NPU, or real times on a card."""
