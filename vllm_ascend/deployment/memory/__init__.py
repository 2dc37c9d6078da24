"""What a deployment takes of each card's memory, from its configuration alone."""
