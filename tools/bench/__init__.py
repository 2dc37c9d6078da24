"""What a decode step costs the host: counted on the software NPU, or over the real wheel."""
