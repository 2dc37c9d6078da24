"""The sizes that biased attention and its convolutions work with."""

from vllm.utils.math_utils import cdiv
from vllm.utils.mem_constants import MiB_bytes

from vllm_ascend.attention.dense.limits import CUBE_CORES
from vllm_ascend.device.chips import BLOCK_SIZE

TAPS = 4
HEAD_SIZES = (64, 128)
MAX_EXTENT = 1024  # A row's bias for a tile of heads must fit the Unified Buffer.
TILE_ROWS = 128  # The most rows of a request that share their near keys.
SPAN = 32  # The most rows of a request that a core convolves at once.


def near_blocks(extent: int, tile_rows: int) -> int:
    """How many blocks can hold the keys that the bias reaches from a tile's rows."""
    return cdiv(BLOCK_SIZE - 1 + extent - 1 + tile_rows, BLOCK_SIZE)


def ring_rows(kv_width: int, hidden_width: int) -> int:
    """How many tokens' inputs to a layer's four convolutions fit one page of keys and values."""
    return BLOCK_SIZE * kv_width // (kv_width + hidden_width)


def near_workspace_bytes(head_size: int) -> int:
    """The most that a call with a bias takes (fia_tiling_nonquant.cpp)."""
    products = 512 * 512 * 6 + 512 * head_size * 8
    partial_results = 512 * (head_size + 16) * 4
    return 16 * MiB_bytes + 2 * CUBE_CORES * (products + partial_results)
