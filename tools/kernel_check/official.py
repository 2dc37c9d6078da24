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
CORES = 40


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


def _report_rotary(title: str, theirs: "Work", ours: "Work") -> None:
    report(title, theirs, ours)
    print(_row("cost model, us, as written", theirs.time_as_written(), ours.time_as_written()))


def compare_rope(rope: ModuleType, tokens: int, heads: int, kv_heads: int, size: int) -> None:
    import torch

    from tools.kernel_check.work import measure
    from vllm_ascend.kernels.layers.rotary import rotate

    positions = torch.arange(tokens)
    cos_sin_cache = torch.randn(tokens, size).bfloat16()
    q = torch.randn(tokens, heads, size).bfloat16()
    k = torch.randn(tokens, kv_heads, size).bfloat16()
    theirs, _ = measure(
        lambda: rope.rope_forward_triton(q, k, cos_sin_cache=cos_sin_cache, positions=positions),
        at_best=True,
    )
    ours, _ = measure(
        lambda: rotate(positions, q.flatten(1), k.flatten(1), cos_sin_cache, size, is_neox=True)
    )
    _report_rotary(f"RoPE, {tokens:,} tokens", theirs, ours)


def compare_fused(fused: ModuleType, tokens: int, heads: int, kv_heads: int, size: int) -> None:
    """The two compiled kernels must agree."""
    import torch

    from tools.kernel_check.step import EPS
    from tools.kernel_check.work import measure
    from vllm_ascend.kernels.layers.norm_rotary import split_norm_rotate

    torch.manual_seed(0)
    inputs = dict(
        positions=torch.randperm(tokens),
        cos_sin_cache=torch.randn(tokens, size).sin().bfloat16(),
        q_weight=torch.rand(size).bfloat16(),
        k_weight=torch.rand(size).bfloat16(),
        eps=EPS,
    )
    qkv = torch.randn(tokens, (heads + 2 * kv_heads) * size).bfloat16()
    theirs, expected = measure(
        lambda: fused.split_qkv_rmsnorm_rope_impl(
            qkv, q_hidden_size=heads * size, kv_hidden_size=kv_heads * size, head_dim=size, **inputs
        ),
        at_best=True,
    )
    ours, outputs = measure(
        lambda: split_norm_rotate(qkv=qkv, num_heads=heads, num_kv_heads=kv_heads, **inputs)
    )
    # Theirs rounds to bf16 after each step.
    torch.testing.assert_close(outputs, list(expected), rtol=0.02, atol=0.03)
    _report_rotary(f"Fused, {tokens:,} tokens", theirs, ours)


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
    parser.add_argument(
        "--only", choices=("rotary", "verification", "delta", "compressed", "spread")
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 1024], help="to rotate")
    parser.add_argument(
        "--heads", type=int, nargs=3, default=[32, 4, 128], metavar=("QUERY", "KV", "SIZE")
    )
    parser.add_argument("--requests", type=int, default=32, help="the most to verify, up to 256")
    parser.add_argument("--seed", type=int, default=0, help="of the logits and the draws")
    arguments = parser.parse_args()
    toolchain.activate()
    from tools.kernel_check import compressed_work, delta_work, spread
    from vllm_ascend.kernels.layers import tiling

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(tiling, "vector_cores", lambda: CORES),
    ):
        toolchain.unpack(Path(folder), OFFICIAL)
        rope, fused, verify = load_official(Path(folder))
        print("What the compiled code does on an A2. Nothing here is a timing.")
        if arguments.only in (None, "rotary"):
            heads, kv_heads, size = arguments.heads
            print(f"\n{heads} query heads and {kv_heads} KV heads of size {size}, in bf16.")
            for tokens in arguments.tokens:
                compare_rope(rope, tokens, heads, kv_heads, size)
                compare_fused(fused, tokens, heads, kv_heads, size)
        if arguments.only in (None, "verification"):
            compare_verification(verify, arguments.requests, arguments.seed)
        if arguments.only in (None, "delta"):
            delta_work.compare()
        if arguments.only in (None, "compressed"):
            compressed_work.compare()
        if arguments.only in (None, "spread"):
            spread.compare()


if __name__ == "__main__":
    main()
