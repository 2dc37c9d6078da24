"""Reading checkpoints as they were saved, and checking that what was saved is what runs."""
