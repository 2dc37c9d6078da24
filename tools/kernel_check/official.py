"""Count the work of our kernels and of the official plugin's, compiled in the same run."""

import functools
import importlib.util
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

from tools.kernel_check import toolchain

OFFICIAL = "vllm-ascend==0.35.0rc1"
HEADS = 32
KV_HEADS = 4
HEAD_SIZE = 128
CORES = 40
Q_WIDTH = HEADS * HEAD_SIZE
KV_WIDTH = KV_HEADS * HEAD_SIZE
BF16 = 2  # Bytes.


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


def measure(call: Callable[[], object], tokens: int) -> Counter[str]:
    """The executed work per token of the one kernel that `call` launches on an A2."""
    from tools.kernel_check import hivm
    from tools.kernel_check.compiler import compile_launch
    from tools.kernel_check.launches import intercepted

    with intercepted() as launches:
        call()
    (launch,) = launches
    compiled = compile_launch(launch, "A2")
    if compiled.error:
        raise RuntimeError(f"{launch.name}: {compiled.error}")
    work = hivm.executed_work(launch, compiled.hivm, CORES)
    figures = Counter({name: round(total / tokens) for name, total in work.items()})
    figures["UB bytes"] = compiled.ub_bytes
    figures["scalar loops"] = len(hivm.scalar_loops(compiled.hivm))
    return figures


def compare(rope: ModuleType, fused: ModuleType, kernel: str, tokens: int) -> list[str]:
    import torch

    from tools.kernel_check.step import MODEL_LEN, tensor
    from vllm_ascend.kernels.layers.norm_rotary import split_norm_rotate
    from vllm_ascend.kernels.layers.rotary import rotate

    positions, table = tensor(torch.int64, tokens), tensor(torch.bfloat16, MODEL_LEN, HEAD_SIZE)
    q, k = (tensor(torch.bfloat16, tokens, heads, HEAD_SIZE) for heads in (HEADS, KV_HEADS))
    qkv = tensor(torch.bfloat16, tokens, Q_WIDTH + 2 * KV_WIDTH)
    weight = tensor(torch.bfloat16, HEAD_SIZE)
    # The least that any kernel moves: each row in and out, its angles, and the weights once.
    if kernel == "RoPE":
        least = BF16 * (2 * (Q_WIDTH + KV_WIDTH) + HEAD_SIZE)
        calls = (
            lambda: rope.rope_forward_triton(q, k, cos_sin_cache=table, positions=positions),
            lambda: rotate(positions, q.flatten(1), k.flatten(1), table, HEAD_SIZE, True),
        )
    else:
        least = BF16 * (2 * qkv.shape[1] + HEAD_SIZE + 2 * HEAD_SIZE / tokens)
        calls = (
            lambda: fused.split_qkv_rmsnorm_rope_impl(
                qkv, table, positions, weight, weight, Q_WIDTH, KV_WIDTH, HEAD_SIZE, 1e-6
            ),
            lambda: split_norm_rotate(positions, qkv, weight, weight, 1e-6, table, HEADS, KV_HEADS),
        )
    theirs, ours = (measure(call, tokens) for call in calls)
    lines = []
    for name in ("elements", "bytes", "vector ops", "barriers", "scalar loops", "UB bytes"):
        ratio = f"{ours[name] / theirs[name]:.3f}" if theirs[name] else ""
        note = f"  {ours[name] / least - 1:.1%} over the minimum" if name == "bytes" else ""
        lines.append(
            f"{kernel:7}{tokens:7}  {name:13}{theirs[name]:9,}{ours[name]:9,}{ratio:>7}{note}"
        )
    return lines


def compare_verification(official: Callable) -> None:
    from tools.kernel_check import verification_work
    from vllm_ascend.kernels.runner import overrides, verification

    # The official plugin launches one of vLLM's kernels, so it goes before our table does.
    theirs = list(verification_work.measure(official, CORES))
    overrides.register()
    ours = verification_work.measure(verification.rejection_sample, CORES)
    counts = ("elements", "vector ops", "bytes", "launches")
    print(f"\nVerifying one request's {verification_work.DRAFTS} drafts: official, ours, ratio.\n")
    print(f"{'Sampling':25}{'Accepted':>9}" + "".join(f"{name:>31}" for name in counts))
    for (sampling, accepted, a), (_, _, b) in zip(theirs, ours, strict=True):
        cells = (f"{a[name]:13,}{b[name]:12,}{b[name] / a[name]:6.2f}" for name in counts)
        print(f"{sampling:25}{accepted:9}{''.join(cells)}", flush=True)


def main() -> None:
    toolchain.activate()
    from vllm_ascend.kernels.layers import tiling

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(tiling, "vector_cores", lambda: CORES),
    ):
        toolchain.unpack(Path(folder), OFFICIAL)
        *rotary, verify = load_official(Path(folder))
        print(f"{HEADS} query heads, {KV_HEADS} KV heads of size {HEAD_SIZE}, bf16, on an A2.")
        print("The compiler's counts, not timings. The first four are executed, per token.\n")
        print(f"{'Kernel':7}{'Tokens':>7}  {'Count':13}{'Official':>9}{'Ours':>9}{'Ratio':>7}")
        for kernel, tokens in (("RoPE", 4096), ("Fused", 4096), ("Fused", 16)):
            print("\n".join(compare(*rotary, kernel, tokens)))
        compare_verification(verify)
        from tools.kernel_check import compressed_work, delta_work

        delta_work.compare(CORES)
        compressed_work.compare(CORES)


if __name__ == "__main__":
    main()
