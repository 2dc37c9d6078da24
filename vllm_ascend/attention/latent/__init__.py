"""Multi-head latent attention (MLA), over every key or over those that an indexer picks."""
