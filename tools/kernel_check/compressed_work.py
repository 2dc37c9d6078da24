"""What a row of DeepSeek-V4's attention touches, as the context and `--max-model-len` grow.

Only two of its kernels see a length. This runs their compiled code with a graph's shapes.
"""

from collections.abc import Callable
from typing import TypeVar

import torch

from tools.kernel_check import work
from tools.kernel_check.deepseek_v4 import COMPRESSORS, INDEX_TOP_K, WINDOW
from vllm_ascend.attention.deepseek_v4.kernels import keys

ROWS = 4
# A context, and the --max-model-len.
LENGTHS = ((8192, 100_000), (8192, 1_000_000), (81_920, 1_000_000))

Result = TypeVar("Result")


def measure(ratio: int, context: int, max_model_len: int) -> dict[str, int]:
    """For each row of one request that verifies four."""
    moved = []

    def run(call: Callable[[], Result]) -> Result:
        done, result = work.measure(call)
        moved.append(done.total("bytes"))
        return result

    num_caches = 1 + len(COMPRESSORS[ratio])
    has_indexer = ratio == 4
    layout = run(
        lambda: keys.lay_out(
            query_start_loc=torch.tensor([0, ROWS]).int(),
            seq_lens=torch.tensor([context]).int(),
            block_tables=[torch.ones(1, max_model_len // 16).int()] * num_caches,
            num_tokens=ROWS,
            max_seq_len=max_model_len,
            sliding_window=WINDOW,
            compress_ratio=ratio,
        )
    )
    topk_indices = torch.arange(INDEX_TOP_K).int().repeat(ROWS, 1, 1) if has_indexer else None
    sparse_indices = run(lambda: keys.list_keys(layout, topk_indices))
    held = sparse_indices, layout.block_table, layout.phase_block_table
    return {
        "Keys attended": int((sparse_indices[-1, 0, : layout.kv_lens[0]] >= 0).sum()),
        "Keys scored": int(layout.phase_kv_lens[-1]) if has_indexer else 0,
        "Bytes of lists moved": sum(moved) // ROWS,
        "Bytes of lists held": sum(tensor.nbytes for tensor in held) // ROWS,
    }


def compare() -> None:
    print("\nDeepSeek-V4's attention, for each row. The sink is one of the keys.\n")
    for ratio in COMPRESSORS:
        for context, longest in LENGTHS:
            counts = measure(ratio, context, longest).items()
            cells = "".join(f"  {name} {count:>6,}" for name, count in counts)
            print(f"Ratio {ratio:>3}, {context:>6,} of {longest:>9,}:{cells}", flush=True)
