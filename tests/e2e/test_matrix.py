"""Drafts, graph modes and parallelism together. `make nightly` runs the cells left out here."""

import itertools

import pytest

from tests.support import probe
from tests.support.engine import EXACT, Engine
from tests.support.reference import (
    assert_greedy,
    assert_same_drafts,
    tolerance,
    worst_draft_error,
)

MODES = ("NONE", "PIECEWISE", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE", "FULL")
LAYOUTS = {
    "one": ("qwen3", {}),
    "tp2": ("qwen3", {"tensor_parallel_size": 2}),
    "dp2": ("qwen3_moe", {"data_parallel_size": 2, "enable_expert_parallel": True}),
}
MORE_LAYOUTS = {
    "flash": ("qwen3", {"attention_backend": "FLASH_ATTN"}),
    "flash-dp2": ("qwen3_moe", LAYOUTS["dp2"][1] | {"attention_backend": "FLASH_ATTN"}),
    "moe-tp2": ("qwen3_moe", {"tensor_parallel_size": 2}),
    "moe-ep2": ("qwen3_moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    "dp2-no-ep": ("qwen3_moe", {"data_parallel_size": 2}),
    "dp2-tp2": ("qwen3_moe", LAYOUTS["dp2"][1] | {"tensor_parallel_size": 2}),
    "dense-dp2": ("qwen3", {"data_parallel_size": 2}),
}
COVERING = [
    (None, "FULL_DECODE_ONLY", "one"),
    ("dflash", "FULL_AND_PIECEWISE", "flash"),
    ("dflash", "PIECEWISE", "one"),
    ("dflash", "FULL", "one"),
    ("dspark", "FULL_AND_PIECEWISE", "tp2"),
    ("dspark", "FULL", "dp2"),
    ("eagle3", "FULL_AND_PIECEWISE", "one"),
    ("dspark", "FULL", "flash"),
]
EVERY = [
    *itertools.product((None, "dflash", "dspark"), MODES, LAYOUTS),
    *(("dflash", mode, "flash") for mode in MODES),
    *(("dflash", "FULL_AND_PIECEWISE", layout) for layout in MORE_LAYOUTS if layout != "flash"),
    *(("eagle3", "FULL_AND_PIECEWISE", layout) for layout in ("tp2", "dp2", "flash")),
]
CELLS = COVERING + [
    pytest.param(*cell, marks=pytest.mark.nightly) for cell in EVERY if cell not in COVERING
]


@pytest.mark.parametrize(("draft", "mode", "layout"), CELLS)
def test_text_and_drafts_equal_the_eager_run(checkpoints, eager_run, prompts, draft, mode, layout):
    kind, options = (LAYOUTS | MORE_LAYOUTS)[layout]
    target = checkpoints.target(kind)
    expected_answers, expected_drafts = eager_run(target, draft or "dflash")
    with Engine(
        target,
        speculative_config=checkpoints.speculation(draft, target) if draft else None,
        # Few sizes, so that nearly every step is padded.
        compilation_config={
            "cudagraph_mode": mode,
            "decode_cudagraph_capture_request_sizes": [2, 7],
            "prefill_cudagraph_capture_token_sizes": [11, 31, 256],
        },
        max_num_seqs=7,
        **options,
    ) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        answers = engine.tokens(prompts)
        drafts = engine.drafts()
        steps = engine.on_workers(probe.take_steps)[0]
        for captured, planned in engine.on_workers(probe.captured_and_planned):
            assert captured == planned

    assert_greedy(checkpoints.models[target], prompts, answers, EXACT)
    if EXACT:
        assert answers == expected_answers
    if draft:
        assert_same_drafts(drafts, expected_drafts, EXACT)
    modes = {step[0] for step in steps}
    assert modes - {"NONE"} == {name for name in ("FULL", "PIECEWISE") if name in mode}
    assert any(padded > real for _, real, padded, _ in steps) == (mode != "NONE")
    assert probe.pads_a_prompt_in_pieces(steps) == ("PIECEWISE" in mode)


@pytest.mark.parametrize(
    ("kind", "draft"),
    [*itertools.product(("qwen3", "qwen3_moe"), ("dflash", "dspark")), ("qwen3", "eagle3")],
)
def test_eager_drafts_equal_the_reference(checkpoints, eager_run, kind, draft):
    target = checkpoints.target(kind)
    _, drafts = eager_run(target, draft)
    reference = checkpoints.models[checkpoints.draft(draft, target)]
    assert worst_draft_error(reference, checkpoints.models[target], drafts) < tolerance(EXACT)
