"""Count the work of our rotary kernels and of the official plugin's, compiled in the same run."""

import importlib.util
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from unittest import mock

from tools.kernel_check import toolchain

OFFICIAL = "vllm-ascend==0.35.0rc1"
HEADS, KV_HEADS, HEAD_SIZE, CORES = 32, 4, 128, 40
Q_WIDTH, KV_WIDTH, BF16 = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE, 2


def load_official(folder: Path) -> tuple[ModuleType, ModuleType]:
    """Its two kernel files and their helper, without its package, which has the name of ours."""

    def load(path: str) -> ModuleType:
        name = "vllm_ascend.ops.triton." + path.replace("/", ".")
        file = folder / "vllm_ascend" / "ops" / "triton" / f"{path}.py"
        spec = importlib.util.spec_from_file_location(name, file)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    from tools.kernel_check.compiler import UB_BYTES

    device = load("triton_utils")
    device._NUM_VECTORCORE, device._UB_SIZE_BYTES = CORES, UB_BYTES
    return load("rope"), load("linearnorm/split_qkv_rmsnorm_rope")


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
    from vllm_ascend.kernels.qkv_norm_rotary import split_norm_rotate
    from vllm_ascend.kernels.rotary import rotate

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


def main() -> None:
    toolchain.activate()
    from vllm_ascend.kernels import tiling

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(tiling, "vector_cores", lambda: CORES),
    ):
        toolchain.unpack(Path(folder), OFFICIAL)
        official = load_official(Path(folder))
        print(f"{HEADS} query heads, {KV_HEADS} KV heads of size {HEAD_SIZE}, bf16, on an A2.")
        print("The compiler's counts, not timings. The first four are executed, per token.\n")
        print(f"{'Kernel':7}{'Tokens':>7}  {'Count':13}{'Official':>9}{'Ours':>9}{'Ratio':>7}")
        for kernel, tokens in (("RoPE", 4096), ("Fused", 4096), ("Fused", 16)):
            print("\n".join(compare(*official, kernel, tokens)))


if __name__ == "__main__":
    main()
