"""What the latent operators take, by the wheel's documents and op-plugin's pages."""

LATENT_SIZE, ROPE_SIZE, MAX_HEADS = 512, 64, 128
MAX_ROWS = 16  # Of one request in the fused operator's absorbed form.
INDEX_SIZE, MAX_INDEX_HEADS, MAX_SELECTED = 128, 64, 2048
# More than any of them takes on 24 cores, by their tiling sources.
WORKSPACE_BYTES = 96 << 20
