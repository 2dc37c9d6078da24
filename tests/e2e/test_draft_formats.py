"""Each trainer's drafts, named by their folder alone, against that trainer's arithmetic."""

import copy
from functools import partial

import pytest
import torch

from tests.support import probe, trainers
from tests.support.checkpoints import WINDOW, tie_to_target
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import BlockDraft, assert_greedy, tolerance, worst_draft_error

DEEP = {"num_hidden_layers": 9}
HALF = {"dtype": "float16"}
nightly = partial(pytest.param, marks=pytest.mark.nightly)


def serve(target, folder, speculation=None, **options):
    draft = {"model": str(folder), "draft_sample_method": "probabilistic"} | (speculation or {})
    if "LlamaForCausalLMEagle3" in (folder / "config.json").read_text():
        draft["num_speculative_tokens"] = 3  # These state no K.
    return Engine(target, speculative_config=draft, **{"max_num_seqs": 3} | options)


def assert_drafts_as(reference, target, engine, prompts, exact=EXACT):
    prompts = prompts[1:4]
    assert_greedy(target, prompts, engine.tokens(prompts, greedy(10)), exact)
    drafts = engine.drafts()
    assert {len(tokens) for tokens, _ in drafts.values()} == {3}
    assert worst_draft_error(reference, target, drafts) < tolerance(exact)


SCALED = dict(input_embedding_scale=2.0, output_multiplier=0.5, final_logit_softcapping=8.0)
ALL_WINDOWED = dict(
    layer_types=["sliding_attention"] * 2, use_sliding_window=True, sliding_window=WINDOW
)
CASES = {
    # The target's window must not reach the draft's full layers.
    "zlab-last-layer-first": (
        partial(trainers.zlab, layer_ids=(2, 0, 0), **SCALED),
        {"kind": "mistral", "sliding_window": WINDOW},
        {},
    ),
    "two-windows-and-two-pages": (
        partial(trainers.zlab, **ALL_WINDOWED, num_key_value_heads=4),
        {"kind": "mistral", "sliding_window": 130},
        {},
    ),
    "specforge-dspark-bf16": (
        partial(trainers.specforge_dspark, head="gated", overflow=True),
        {},
        HALF,
    ),
}
SLOW_CASES = {
    "deepspec-dflash": (trainers.deepspec_block, {}, {}),
    "specforge-dspark-early": (
        partial(trainers.specforge_dspark, head="rnn", prefix="logit_head."),
        {},
        {},
    ),
    "specforge-eagle3": (trainers.specforge_eagle3, DEEP, {}),
    "deepspec-dspark": (partial(trainers.deepspec_block, head="vanilla"), {}, {}),
    "deepspec-eagle3": (trainers.deepspec_eagle3, DEEP, {}),
    "nvidia-eagle3-bf16": (partial(trainers.nvidia_eagle3, overflow=True), DEEP, HALF),
    "speculators-eagle3": (trainers.speculators_eagle3, DEEP, {}),
    "speculators-dflash-last-layer": (
        partial(trainers.speculators_block, method="dflash", states=(3, 1)),
        {},
        {},
    ),
    "speculators-dspark-gated": (
        partial(trainers.speculators_block, method="dspark", markov_head_type="gated"),
        {},
        {},
    ),
    "dspark-on-one-of-two-ranks": (
        partial(trainers.specforge_dspark, head="gated"),
        {},
        {"tensor_parallel_size": 2, "speculation": {"draft_tensor_parallel_size": 1}},
    ),
}


@pytest.mark.parametrize(
    ("write", "shape", "options"),
    [pytest.param(*case, id=name) for name, case in CASES.items()]
    + [nightly(*case, id=name) for name, case in SLOW_CASES.items()],
)
def test_logits_equal_the_trainers(checkpoints, prompts, tmp_path, write, shape, options):
    folder = checkpoints.target(**shape)
    target = checkpoints.models[folder]
    reference = write(tmp_path, target)
    with serve(folder, tmp_path, **options) as engine:
        engine.watch()
        assert_drafts_as(reference, target, engine, prompts, EXACT and "dtype" not in options)


@pytest.mark.parametrize(
    ("write", "shape"),
    [(partial(trainers.nvidia_dspark, head="rnn"), {}), (trainers.nvidia_eagle3, DEEP)],
    ids=["nvidia-dspark", "nvidia-eagle3"],
)
def test_a_draft_follows_a_reloaded_target(checkpoints, prompts, tmp_path, write, shape):
    first, second = checkpoints.target(**shape), checkpoints.target(seed=2, **shape)
    reference = write(tmp_path, checkpoints.models[first])
    with serve(first, tmp_path, enable_prefix_caching=False) as engine:
        engine.watch()
        assert_drafts_as(reference, checkpoints.models[first], engine, prompts)
        engine.call(
            lambda llm: llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
        )
        if isinstance(reference, torch.nn.Module):  # It holds copies of what the draft shares.
            reference = tie_to_target(copy.deepcopy(reference), checkpoints.models[second])
        assert_drafts_as(reference, checkpoints.models[second], engine, prompts)


@pytest.mark.parametrize(
    ("write", "shape"),
    [nightly(trainers.zlab, {}), nightly(trainers.nvidia_eagle3, DEEP)],
    ids=["dflash", "eagle3"],
)
def test_an_eager_draft_beside_the_targets_graphs(checkpoints, prompts, tmp_path, write, shape):
    folder = checkpoints.target(**shape)
    reference = write(tmp_path, checkpoints.models[folder])
    # One graph, so that every batch is padded.
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [4]}
    options = dict(max_num_seqs=4, compilation_config=graphs)
    with serve(folder, tmp_path, {"enforce_eager": True}, **options) as engine:
        engine.watch()
        assert_drafts_as(reference, checkpoints.models[folder], engine, prompts)
        ((captured, planned),) = engine.on_workers(probe.captured_and_planned)
    assert captured == planned == ([16], [])


@pytest.mark.nightly
def test_a_gated_head_under_top_k_and_adaptive_verification(checkpoints, prompts, tmp_path):
    folder = checkpoints.target()
    target = checkpoints.models[folder]
    reference = trainers.nvidia_dspark(tmp_path, target, head="gated")
    options = {"dspark_draft_topk": 8, "enable_adaptive_verification": True}
    with serve(folder, tmp_path, options) as engine:
        engine.watch()
        engine.tokens(prompts[:1], greedy(6))
        context, (tokens, logits) = engine.drafts().popitem()
        (confidence,) = engine.on_workers(
            lambda worker: worker.model_runner.speculator.draft_token_confidence_probs[0].cpu()
        )
    context, logits, model = list(context), torch.tensor(logits), reference.backbone
    kept, close = logits.isfinite(), partial(torch.testing.assert_close, rtol=0)
    assert kept.sum(-1).tolist() == [8] * 3
    close(logits[kept], reference(target, context, tokens)[kept], atol=tolerance(EXACT))
    previous = model.markov_head.prev_embeddings(torch.tensor([context[-1], *tokens[:-1]]))
    features = torch.cat([reference.hidden(target, context, 3)[0], previous], -1)
    close(confidence, model.confidence_head(features).sigmoid(), atol=tolerance(EXACT) / 10)


@pytest.mark.nightly
@pytest.mark.parametrize("trainer", ["zlab", "speculators"])
def test_dflash2(checkpoints, prompts, tmp_path, trainer):
    """z-lab's model judges both, since speculators' has only a training pass."""
    folder = checkpoints.target()
    target = checkpoints.models[folder]
    sizes = dict(conv_kernel_size=2, conv_group_size=16, selector_rank=16, selector_top_k=4)
    model = trainers.zlab(tmp_path / "zlab", target, architecture="DFlash2DraftModel", **sizes)
    if trainer == "speculators":
        theirs = trainers.speculators_block(tmp_path / trainer, target, "dflash2", **sizes)
        for name, weight in model.named_parameters():
            weight.copy_(theirs.get_parameter(name.replace("codebook.weight", "codebook")))
    with serve(folder, tmp_path / trainer, {"draft_sample_method": "greedy"}) as engine:
        engine.watch()
        engine.tokens(prompts[1:4], greedy(10))
        drafts = engine.drafts()
    same = []
    for context, (tokens, _) in drafts.items():
        hidden = BlockDraft(model, [0, 1]).hidden(target, list(context), 3)
        expected, *_ = model.propose(hidden, torch.tensor(context[-1:]), target.lm_head, 0)
        same.append(tokens == expected[0].tolist())
    assert same and sum(same) >= len(same) * (1 if EXACT else 0.8)
