"""What the latent operators take, by the wheel's documents and op-plugin's pages."""

LATENT_SIZE = 512
ROPE_SIZE = 64
MAX_HEADS = 128
MAX_ROWS = 16  # Of one request in the fused operator's absorbed form.
INDEX_SIZE = 128
MAX_INDEX_HEADS = 64
MAX_SELECTED = 2048
# The most that any of them takes in a call on 24 cores, by their tiling sources.
WORKSPACE_BYTES = 144 << 20
# What a graph holds for the fused operator: twice its largest, as the wheel allocates it.
FUSED_GRAPH_WORKSPACE_BYTES = 250 << 20
# Each call's own, on 24 cores (lightning_indexer_tiling.cpp, sparse_flash_attention_tiling.cpp).
INDEXER_WORKSPACE_BYTES = 70 << 20
SPARSE_WORKSPACE_BYTES = 100 << 20
INT8_SPARSE_WORKSPACE_BYTES = 116 << 20  # kv_quant_sparse_flash_attention_tiling.cpp


def selection_workspaces(is_int8: bool) -> list[int]:
    """The indexer's, and then that of attention to the keys that it chose."""
    attention = INT8_SPARSE_WORKSPACE_BYTES if is_int8 else SPARSE_WORKSPACE_BYTES
    return [INDEXER_WORKSPACE_BYTES, attention]
