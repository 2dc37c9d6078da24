"""KDA's prefill in chunks against row by row, by Huawei's cost model on an A2."""

import argparse
import json
import re
from collections.abc import Callable
from unittest import mock

from tools.kernel_check import toolchain

HEAD_DIM = 128


def costs(launch_kernels: Callable[[], None], num_tokens: int) -> dict[str, float]:
    """Microseconds on the busiest core, for each kernel."""
    from tools.kernel_check import cost_model, work
    from tools.kernel_check.compiler import compile_launch
    from tools.kernel_check.launches import intercepted
    from vllm_ascend.kernels.layers import tiling

    with (
        intercepted() as made,
        mock.patch.object(tiling, "vector_cores", lambda: work.VECTOR_CORES),
    ):
        launch_kernels()
    found = {}
    for launch in made:
        ttir = compile_launch(launch, "A2").ttir
        # The model cannot follow a loop whose length is loaded, and here that is the prompt's.
        ttir = re.sub(r"tt\.load %\w+ : !tt\.ptr<i32>", f"arith.constant {num_tokens} : i32", ttir)
        # It charges for both sides of a branch, but of a prompt's rows only one saves its state.
        ttir = re.sub(r"(?s)(scf\.if %\w+ \{[^{}]*?)tt\.store [^\n]*", r"\1", ttir)
        cores = toolchain.CHIPS["A2"][1] if "tt.dot" in ttir else work.VECTOR_CORES
        found[launch.name.rpartition(".")[2]] = cost_model.as_written(launch, ttir, cores)
    return found


def measure(num_tokens: int, num_heads: int) -> dict[str, dict[str, float]]:
    import torch

    from tools.kernel_check.step import META, tensor
    from vllm_ascend.attention.recurrent.kernels.channel_gates import KdaInputs
    from vllm_ascend.attention.recurrent.kernels.chunks import CHUNK, Chunks, chunked_kda
    from vllm_ascend.attention.recurrent.kernels.delta_rule import recurrent_delta_rule
    from vllm_ascend.attention.recurrent.kernels.steps import new_steps

    rows = tensor(torch.bfloat16, num_tokens, num_heads, HEAD_DIM)
    beta = tensor(torch.float32, num_tokens, num_heads)
    inputs = KdaInputs(rows, rows, rows, rows.float(), beta)
    states = tensor(torch.float32, 2, num_heads, HEAD_DIM, HEAD_DIM)
    steps, block_table = new_steps(1, META), tensor(torch.int32, 1, 1)
    num_chunks = -(-num_tokens // CHUNK.value)
    chunks = Chunks(tensor(torch.int32, num_chunks + 1), tensor(torch.int32, 2))

    def by_row() -> None:
        recurrent_delta_rule(inputs, states, steps, block_table, rows)

    def by_chunk() -> None:
        chunked_kda(inputs, chunks, states, steps, block_table, rows)

    return {"rows": costs(by_row, num_tokens), "chunks": costs(by_chunk, num_tokens)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="of one prompt")
    parser.add_argument("--heads", type=int, nargs="+", default=[6, 8, 12, 32], help="on a rank")
    parser.add_argument("--json", action="store_true", help="print a line for each number of heads")
    arguments = parser.parse_args()
    toolchain.activate()
    for num_heads in arguments.heads:
        found = measure(arguments.tokens, num_heads)
        if arguments.json:
            print(json.dumps(found))
            continue
        rows, chunks = (sum(found[way].values()) for way in ("rows", "chunks"))
        print(f"{num_heads} heads: {rows:,.0f} us by rows, {chunks:,.0f} by chunks", end="")
        print(f" ({chunks / rows:.2f})")
        for name, cost in found["chunks"].items():
            print(f"  {name:24}{cost:10,.0f}")


if __name__ == "__main__":
    main()
