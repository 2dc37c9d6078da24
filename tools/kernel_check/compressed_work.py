"""What a row of DeepSeek-V4's attention touches, as the context and `--max-model-len` grow.

Only two of its kernels see a length. This runs their compiled code with a graph's shapes.
"""

from collections.abc import Callable
from typing import Any

import torch

from tools.kernel_check import work
from tools.kernel_check.deepseek_v4 import WINDOW
from vllm_ascend.attention.deepseek_v4.kernels import keys

ROWS = 4
TOP_K = 512
LENGTHS = ((8192, 100_000), (8192, 1_000_000), (81_920, 1_000_000))


def measure(ratio: int, context: int, max_model_len: int) -> dict[str, int]:
    """For each row of one request that verifies four."""
    moved = []

    def run(call: Callable[[], Any]) -> Any:
        done, result = work.measure(call)
        moved.append(done.total("bytes"))
        return result

    given = torch.tensor([0, ROWS]).int(), torch.tensor([context]).int()
    tables = [torch.ones(1, max_model_len // 16).int()] * {1: 1, 4: 3, 128: 2}[ratio]
    layout = run(lambda: keys.lay_out(*given, tables, ROWS, max_model_len, WINDOW, ratio))
    selected = torch.arange(TOP_K).int().repeat(ROWS, 1, 1) if ratio == 4 else None
    listed = run(lambda: keys.list_keys(layout, selected))
    held = listed, layout.block_table, layout.phase_block_table
    return {
        "Keys attended": int((listed[-1, 0, : layout.kv_lens[0]] >= 0).sum()),
        "Keys scored": int(layout.phase_kv_lens[-1]) if ratio == 4 else 0,
        "Bytes of lists moved": sum(moved) // ROWS,
        "Bytes of lists held": sum(tensor.nbytes for tensor in held) // ROWS,
    }


def compare() -> None:
    print("\nDeepSeek-V4's attention, for each row. The sink is one of the keys.\n")
    for ratio in (1, 4, 128):
        for context, longest in LENGTHS:
            counts = measure(ratio, context, longest).items()
            cells = "".join(f"  {name} {count:>6,}" for name, count in counts)
            print(f"Ratio {ratio:>3}, {context:>6,} of {longest:>9,}:{cells}", flush=True)
