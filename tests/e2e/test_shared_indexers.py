"""Layers, and MTP's later passes, that attend to the keys which an earlier indexer chose."""

import copy
import json
import shutil

import pytest

from tests.e2e.test_mtp_checkpoints import start
from tests.support import latent, routed
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error

PROMPTS = random_prompts([latent.TOP_K - 3, 70], seed=5)


def keeping_the_first_choice(reference):
    """MTP's rows after the anchor's attend to the keys that were chosen for the anchor's."""
    indexer = reference.args[0].layers[0].mtp_block.self_attn.indexer

    def logits(target, context, drafted):
        anchor = len(context) - 2

        def repeat(module, inputs, chosen):
            chosen[:, anchor + 1 :] = chosen[:, anchor, None]

        with indexer.register_forward_hook(repeat):
            return reference(target, context, drafted)

    return logits


@pytest.mark.parametrize(
    ("graphs", "last_layer_shares"),
    [
        ("FULL_AND_PIECEWISE", False),
        pytest.param("FULL_AND_PIECEWISE", True, marks=pytest.mark.nightly),
    ],
)
def test_mtp_shares_its_first_passes_choice(checkpoints, graphs, last_layer_shares):
    target = latent.write(checkpoints, "glm-5")
    speculation, reference = routed.speculation(checkpoints, "mtp", target)
    speculation["index_share_for_mtp_iteration"] = True
    model, overrides = checkpoints.models[target], {}
    if last_layer_shares:
        model, overrides = without_its_last_indexer(model), {"index_topk_freq": 2}
    with start(target, speculation, graphs, hf_overrides=overrides) as engine:
        engine.watch()
        answers, drafts = engine.tokens(PROMPTS, greedy(8)), engine.drafts()
    assert_greedy(model, PROMPTS, answers, EXACT)
    assert worst_draft_error(keeping_the_first_choice(reference), model, drafts) < tolerance(EXACT)
    assert worst_draft_error(reference, model, drafts) > tolerance(exact=True)


def without_its_last_indexer(model):
    model = copy.deepcopy(model)
    model.model.layers[-1].self_attn.indexer = None
    return model


def test_an_override_leaves_saved_indexers_unused(checkpoints):
    target = latent.write(checkpoints, "glm-5")
    with start(
        target, None, hf_overrides={"use_index_cache": True, "index_topk_freq": 2}
    ) as engine:
        answers = engine.tokens(PROMPTS, greedy(4))
    assert_greedy(without_its_last_indexer(checkpoints.models[target]), PROMPTS, answers, EXACT)
    with pytest.raises(AssertionError):
        assert_greedy(checkpoints.models[target], PROMPTS, answers, exact=True)


@pytest.mark.nightly
def test_indexer_types_alone_say_which_layers_share(checkpoints, tmp_path):
    source = latent.write(checkpoints, "glm-5-shared")
    path = shutil.copytree(source, tmp_path / "model") / "config.json"
    config = json.loads(path.read_text())
    del config["index_topk_pattern"]
    assert config["indexer_types"] == ["full", "shared", "full"]
    path.write_text(json.dumps(config))
    with start(str(path.parent), None) as engine:
        assert_greedy(checkpoints.models[source], PROMPTS, engine.tokens(PROMPTS, greedy(4)), EXACT)


@pytest.mark.nightly
def test_a_choice_goes_from_stage_to_stage(checkpoints):
    """Of three stages, the second only passes it on. A dummy step must not use an old one."""
    target = latent.write(checkpoints, "glm-5", index_topk_pattern="FSS")
    options = latent.few_graphs("FULL_AND_PIECEWISE") | dict(pipeline_parallel_size=3)
    speculation = dict(method="mtp", num_speculative_tokens=2)
    with Engine(target, speculative_config=speculation, **options) as engine:
        routed.assert_serves(checkpoints, engine, target, draft=None)
        engine.on_workers(lambda worker: worker.execute_dummy_batch())
        assert engine.counter("vllm:spec_decode_num_accepted_tokens") > 0
