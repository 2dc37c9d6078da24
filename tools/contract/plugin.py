"""The plugin itself over the wheel. No operator computes, so no value is looked at."""

import functools
import os
import re
import tempfile
from pathlib import Path

import torch

import vllm_ascend
from tools.contract import launcher, profiler, transfer, vendor
from tools.contract.interface import Verdicts
from vllm_ascend.patches import launcher_cxx20

# CANN's guide to task updates. An external event is a value in memory, or an event on older CANN.
STEPS = {
    "begin": "aclmdlRICaptureBegin",
    "wait": "aclrtValueWait|aclrtStreamWaitEvent",
    "signal": "aclrtValueWrite|aclrtResetEvent|aclrtRecordEvent",
    "group(": "aclmdlRICaptureTaskGrpBegin",
    "update(": "aclmdlRICaptureTaskUpdateBegin",
    ")": "aclmdlRICaptureTask(Grp|Update)End",
    "attention": r"aclnnFusedInferAttentionScoreV\d",
    "other": r"aclnn\w+(?<!WorkspaceSize)",
    "end": "aclmdlRICaptureEnd",
    "replay": "aclmdlRIExecuteAsync",
    "sync": r"aclrtSynchronize\w+",
}
CAPTURE = "sync begin wait signal group( attention ) end"
REPLAY = "signal wait replay update( attention ) signal"
# Qwen3-32B's widths, and Qwen3-30B-A3B's.
REAL_SIZES = {
    "dense": dict(
        hidden_size=5120, intermediate_size=25600, num_attention_heads=64, num_key_value_heads=8
    ),
    "MoE": dict(
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_attention_heads=32,
        num_key_value_heads=4,
    ),
}
# What must reach CANN from a graph of each recipe of tools/bench.
INT8_OPERATORS = {
    "dense-W8A8": "AddRmsNormDynamicQuantV2 DynamicQuant DequantSwigluQuantV2",
    "dense-static": "AddRmsNormQuantV2 AscendQuantV3 DequantSwigluQuantV2",
    "MoE-W8A8": "GroupedMatmulSwigluQuantWeightNzV2 GroupedMatmulWeightNz",
    "MoE-W4A8": "GroupedMatmulWeightNz DequantSwigluQuantV2",
}


def _pretend_a_card() -> None:
    vllm_ascend.DRIVER_NODE = Path(os.devnull)
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # A child could not load the wheel.


@functools.cache
def _start() -> None:
    _pretend_a_card()
    from vllm_ascend.cli.check.start import start_device

    start_device()


def _steps() -> str:
    steps = [
        next((step for step, pattern in STEPS.items() if re.fullmatch(pattern, call)), None)
        for call in vendor.take_cann_calls()
    ]
    return " ".join(filter(None, steps))


def graph_sequence() -> Verdicts:
    """What reaches CANN when one attention layer is captured and then replayed."""
    _start()
    from vllm_ascend.cli.check.probes.attention import PagedLayer
    from vllm_ascend.graph.acl_graph import AclGraph, capture

    layer = PagedLayer()
    query = layer.queries(16).npu()
    layer.schedule([(4, 4)] * 4)
    vendor.take_cann_calls()
    graph = AclGraph()
    with capture(graph):
        layer.attend(query)
    seen = _steps()
    yield "capture", None if seen == CAPTURE else f"CANN saw `{seen}`, not `{CAPTURE}`"
    layer.schedule([(4, 300), (2, 9)])
    graph.replay()
    seen = _steps()
    yield "replay", None if seen == REPLAY else f"CANN saw `{seen}`, not `{REPLAY}`"


def profiling() -> Verdicts:
    _start()
    yield from profiler.records()


def connectors() -> Verdicts:
    _start()
    yield from transfer.memory_and_copies()


def self_test() -> Verdicts:
    """So that `vllm-ascend check` does not fail on a card by a mistake of its own."""
    _start()
    from vllm_ascend.cli.check.probes import PROBES, Unavailable, collectives, mc2

    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        with_one_rank = {
            f"{name} with one rank": functools.partial(
                collectives.as_a_rank, work, 0, 1, f"{folder}/{name}"
            )
            for name, work in (("HCCL", collectives.exchange), ("MC2", mc2.exchange))
        }
        for name, probe in (PROBES | with_one_rank).items():
            try:
                shapes = [
                    (result.cpu().shape, torch.as_tensor(expected).shape)
                    for result, expected in probe()
                ]
                faults = [f"the shape is {a}, not {b}" for a, b in shapes if a != b]
                legacy = vendor.legacy_launches(vendor.take_cann_calls())
                yield name, faults[0] if faults else legacy
            except Unavailable:
                continue
            except Exception as error:
                yield name, repr(error)[:300]


def _captured(calls: list[str]) -> list[str]:
    """The calls inside any graph. The first alone may be a piece that ends at attention."""
    inside = []
    is_capturing = False
    for call in calls:
        if call in (STEPS["begin"], STEPS["end"]):
            is_capturing = call == STEPS["begin"]
        elif is_capturing:
            inside.append(call)
    return inside


def engine(target_kind: str, draft_kind: str) -> Verdicts:
    """A whole start: the platform, weights, profiling, capture and vLLM's warm-up steps."""
    _pretend_a_card()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM
    from vllm.platforms import current_platform

    from tests.support.checkpoints import Checkpoints
    from vllm_ascend.device.runtime import current_chip

    current_chip()
    forkable = not torch.npu.is_initialized() and "aclInit" not in vendor.take_cann_calls()
    yield "naming the chip", None if forkable else "it starts the runtime, so vLLM cannot fork"
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder))
        target = checkpoints.target(target_kind)
        LLM(
            target,
            speculative_config=checkpoints.speculation(draft_kind, target),
            dtype="bfloat16",
            max_model_len=512,
            max_num_seqs=4,
            gpu_memory_utilization=0.1,
            use_tqdm_on_load=False,
        )
    calls = vendor.take_cann_calls()
    yield "platform", None if current_platform.device_type == "npu" else "it is not ours"
    patched = os.environ.get("CC") == launcher_cxx20.WRAPPER
    yield "launchers", None if patched else "start-up left them to be built as C++17"
    yield "operators", vendor.legacy_launches(calls)
    captured = _captured(calls)
    yield "kernels", None if launcher.LAUNCH in captured else "no Triton kernel is in its graph"
    for step in ("group(", "update(", "replay"):
        yield STEPS[step], None if STEPS[step] in calls else "the engine never called it"


def int8_engine(recipe: str, dtype: str) -> Verdicts:
    """A start with two quantised layers of real width, over 8,192 rows and then in graphs."""
    _pretend_a_card()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    from tools.bench import models

    with tempfile.TemporaryDirectory() as folder:
        sizes = REAL_SIZES[models.RECIPES[recipe][0]]
        options = models.engine_options(
            Path(folder), recipe, method=None, layers=2, vocabulary=512, **sizes
        )
        options.update(max_num_seqs=4, max_num_batched_tokens=8192, kv_cache_memory_bytes=1 << 26)
        LLM(**options, dtype=dtype)
    calls = vendor.take_cann_calls()
    yield "operators", vendor.legacy_launches(calls)
    captured = _captured(calls)
    for name in ("QuantMatmulWeightNz", *INT8_OPERATORS[recipe].split()):
        found = any(call.startswith(f"aclnn{name}") for call in captured)
        yield name, None if found else f"the graph has only {sorted(set(captured))}"
    converts = any("TransQuantParam" in call for call in captured)
    yield "scales", "each product converts them" if converts else None
