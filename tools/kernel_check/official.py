"""Count the work of our kernels and of the official plugin's, compiled in the same run."""

import argparse
import functools
import importlib.util
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING
from unittest import mock

from tools.kernel_check import toolchain

if TYPE_CHECKING:  # It imports Triton, which must wait for `toolchain.activate`.
    from tools.kernel_check.work import Work

OFFICIAL = "vllm-ascend==0.35.0rc1"
HEADS = 32
KV_HEADS = 4
HEAD_SIZE = 128
CORES = 40
Q_WIDTH = HEADS * HEAD_SIZE
KV_WIDTH = KV_HEADS * HEAD_SIZE


def load_official(folder: Path) -> tuple[ModuleType, ModuleType, Callable]:
    """Its kernel files and their helper, without its package, which has the name of ours."""

    def load(path: str) -> ModuleType:
        name = "vllm_ascend." + path.replace("/", ".")
        spec = importlib.util.spec_from_file_location(name, folder / "vllm_ascend" / f"{path}.py")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    from tools.kernel_check.compiler import UB_BYTES

    device = load("ops/triton/triton_utils")
    device._NUM_VECTORCORE, device._UB_SIZE_BYTES = CORES, UB_BYTES
    # Verification imports these two for settings only. It has a path for the vLLM that we run.
    sys.modules["vllm_ascend.utils"] = SimpleNamespace(vllm_version_is=lambda _: False)
    sys.modules["vllm_ascend.ascend_config"] = SimpleNamespace(get_ascend_config=None)
    load("ops/triton/spec_decode/entropy_verify")
    load("ops/triton/spec_decode/resample")
    verify = load("worker/v2/spec_decode/rejection_sampler_utils").rejection_sample
    return (
        load("ops/triton/rope"),
        load("ops/triton/linearnorm/split_qkv_rmsnorm_rope"),
        functools.partial(verify, use_entropy_verify=False),
    )


def _row(name: str, theirs: float, ours: float) -> str:
    cells = "".join(
        f"{value:16,.{1 if isinstance(value, float) else 0}f}" for value in (theirs, ours)
    )
    return f"  {name:34}{cells}" + (f"{ours / theirs:8.2f}" if theirs else "")


def report(title: str, theirs: "Work", ours: "Work") -> None:
    print(f"\n{title:36}{'Official':>16}{'Ours':>16}{'Ratio':>8}")
    print(_row("launches", len(theirs.launches), len(ours.launches)))
    for count in ("elements", "vector ops", "bytes", "transfers", "barriers"):
        print(_row(count, theirs.total(count), ours.total(count)))
    for count in ("elements", "bytes"):
        print(_row(f"{count} of the busiest core", theirs.busiest(count), ours.busiest(count)))
    print(f"  {'cores used':34}{theirs.cores_used()!s:>16}{ours.cores_used()!s:>16}")
    print(_row("cost model, us, as run", theirs.time_as_run(), ours.time_as_run()), flush=True)


def compare_rotary(rope: ModuleType, fused: ModuleType, tokens: int) -> None:
    import torch

    from tools.kernel_check.work import measure
    from vllm_ascend.kernels.layers.norm_rotary import split_norm_rotate
    from vllm_ascend.kernels.layers.rotary import rotate

    positions = torch.arange(tokens)
    table = torch.randn(tokens, HEAD_SIZE).bfloat16()
    q, k = (torch.randn(tokens, heads, HEAD_SIZE).bfloat16() for heads in (HEADS, KV_HEADS))
    qkv = torch.randn(tokens, Q_WIDTH + 2 * KV_WIDTH).bfloat16()
    weight = torch.randn(HEAD_SIZE).bfloat16()
    calls = {
        "RoPE": (
            lambda: rope.rope_forward_triton(q, k, cos_sin_cache=table, positions=positions),
            lambda: rotate(positions, q.flatten(1), k.flatten(1), table, HEAD_SIZE, True),
        ),
        "Fused": (
            lambda: fused.split_qkv_rmsnorm_rope_impl(
                qkv, table, positions, weight, weight, Q_WIDTH, KV_WIDTH, HEAD_SIZE, 1e-6
            ),
            lambda: split_norm_rotate(positions, qkv, weight, weight, 1e-6, table, HEADS, KV_HEADS),
        ),
    }
    for kernel, (their_call, our_call) in calls.items():
        theirs, _ = measure(their_call, at_best=True)
        ours, _ = measure(our_call)
        report(f"{kernel}, {tokens:,} tokens", theirs, ours)
        print(_row("cost model, us, as written", theirs.time_as_written(), ours.time_as_written()))
        print(_row("UB bytes", *(work.launches[0].compiled.ub_bytes for work in (theirs, ours))))


def compare_verification(official: Callable, most_requests: int, seed: int) -> None:
    from tools.kernel_check.verification_work import BATCHES, DRAFTS, SAMPLING, measure_batch
    from vllm_ascend.kernels.runner import overrides, verification

    cases = {
        f"{name}; {size}": (sampling, accepted)
        for name, sampling in SAMPLING.items()
        for size, accepted in BATCHES.items()
        if len(accepted) <= most_requests
    }
    # The official plugin launches one of vLLM's kernels, so it goes before our table does.
    theirs = {
        title: measure_batch(official, sampling, accepted, seed, at_best=True)
        for title, (sampling, accepted) in cases.items()
    }
    overrides.register()
    print(f"\nVerifying {DRAFTS} drafts, by kind of sampling and number of requests.")
    for title, (sampling, accepted) in cases.items():
        ours = functools.partial(verification.rejection_sample, all_greedy=sampling.is_greedy)
        report(title, theirs[title], measure_batch(ours, sampling, accepted, seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("rotary", "verification", "delta", "compressed"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 1024], help="to rotate")
    parser.add_argument("--requests", type=int, default=32, help="the most to verify, up to 256")
    parser.add_argument("--seed", type=int, default=0, help="of the logits and the draws")
    arguments = parser.parse_args()
    toolchain.activate()
    from tools.kernel_check import compressed_work, delta_work
    from vllm_ascend.kernels.layers import tiling

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(tiling, "vector_cores", lambda: CORES),
    ):
        toolchain.unpack(Path(folder), OFFICIAL)
        rope, fused, verify = load_official(Path(folder))
        print("What the compiled code does on an A2. Nothing here is a timing.")
        if arguments.only in (None, "rotary"):
            print(f"\n{HEADS} query heads and {KV_HEADS} KV heads of size {HEAD_SIZE}, in bf16.")
            for tokens in arguments.tokens:
                compare_rotary(rope, fused, tokens)
        if arguments.only in (None, "verification"):
            compare_verification(verify, arguments.requests, arguments.seed)
        if arguments.only in (None, "delta"):
            delta_work.compare()
        if arguments.only in (None, "compressed"):
            compressed_work.compare()


if __name__ == "__main__":
    main()
