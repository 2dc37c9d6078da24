"""An MTP layer runs with what its checkpoint holds: rotated, with its own head, or reloaded."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import deepseek_v4, hybrids, latent, probe, quantised, routed
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error

NIGHTLY = pytest.mark.nightly
PROMPTS = random_prompts([5, 30], seed=4)
MTP = "model.layers.3."


def start(target, speculation, graphs="NONE", env=None, **options):
    sizes = {"cudagraph_mode": graphs, "decode_cudagraph_capture_request_sizes": [2]}
    if "PIECEWISE" in graphs:
        sizes["prefill_cudagraph_capture_token_sizes"] = [48]
    options |= dict(max_num_seqs=2, max_num_batched_tokens=256, compilation_config=sizes)
    return Engine(target, env, speculative_config=speculation, **options)


def assert_equal_to(engine, model, draft):
    engine.drafts()
    assert_greedy(model, PROMPTS, engine.tokens(PROMPTS, greedy(6)), EXACT)
    assert worst_draft_error(draft, model, engine.drafts()) < 2 * tolerance(EXACT)


def reload(engine, folder):
    engine.on_workers(lambda worker: worker.reload_weights(weights_path=folder))


def copy_of(checkpoints, source):
    """Returns a new folder, and the tensors that are yet to be saved in it."""
    folder = checkpoints.root / f"edited-{len(checkpoints.models)}"
    shutil.copytree(source, folder)
    checkpoints.models[str(folder)] = checkpoints.models[source]
    return str(folder), load_file(f"{source}/model.safetensors")


@torch.no_grad()
def with_another_mtp_layer(checkpoints, source):
    """Every seed's checkpoint has the same one."""
    folder, saved = copy_of(checkpoints, source)
    reference = copy.deepcopy(checkpoints.models[source, "mtp"])
    (layer,) = reference.args[0].layers
    for name, module in (("eh_proj", layer.eh_proj), ("shared_head.norm", layer.post_norm)):
        saved[f"{MTP}{name}.weight"] = module.weight.copy_(module.weight.roll(1, 0)).clone()
    save_file(saved, f"{folder}/model.safetensors")
    checkpoints.models[folder, "mtp"] = reference
    return folder


def tables_of_the_drafts_own(worker):
    runner = worker.model_runner
    own = set(runner.get_draft_model().parameters()) - set(runner.get_model().parameters())
    return sum(weight.shape == runner.get_model().lm_head.weight.shape for weight in own)


@pytest.fixture(scope="module")
def glm(checkpoints):
    target = routed.write(checkpoints, "glm")
    speculation, _ = routed.speculation(checkpoints, "mtp", target)
    with start(target, speculation, "FULL_AND_PIECEWISE") as engine:
        engine.watch()
        yield engine, target


def test_copies_of_the_targets_embedding_and_head_take_no_memory(glm):
    engine, _ = glm
    assert engine.on_workers(tables_of_the_drafts_own) == [0]


def test_a_prompt_of_one_token_has_no_log_probabilities_of_placeholders(checkpoints, glm):
    engine, target = glm
    prompts, params = [PROMPTS[0], [7]], greedy(8, prompt_logprobs=1)

    def beside_a_running_request(llm):
        core, done = llm.llm_engine, {}
        for name, prompt in enumerate(prompts):
            core.add_request(str(name), {"prompt_token_ids": prompt}, params)
            core.step()
        while core.has_unfinished_requests():
            done |= {output.request_id: output for output in core.step() if output.finished}
        return done["0"], done["1"]

    engine.on_workers(probe.watch_dispatch)
    running, joined = engine.call(beside_a_running_request)
    assert engine.on_workers(probe.take_steps)[0][1][3] == [4, 4]  # So it was padded.
    assert joined.prompt_logprobs == [None]
    logits = checkpoints.models[target](torch.tensor([prompts[0]])).logits[0]
    scores = zip(prompts[0][1:], running.prompt_logprobs[1:], logits[:-1], strict=True)
    for token, found, row in scores:
        expected = row.log_softmax(-1)[token].item()
        assert found[token].logprob == pytest.approx(expected, abs=tolerance(EXACT))


def test_a_reload_reaches_the_mtp_layer(checkpoints, glm):
    engine, target = glm
    second = with_another_mtp_layer(checkpoints, routed.write(checkpoints, "glm", seed=2))
    for folder in (second, target):
        reload(engine, folder)
        assert_equal_to(engine, checkpoints.models[folder], checkpoints.models[folder, "mtp"])


@NIGHTLY
def test_a_layerwise_reload_reaches_the_mtp_layer(checkpoints):
    first = latent.write(checkpoints, "v3")
    second = with_another_mtp_layer(checkpoints, latent.write(checkpoints, "v3", seed=2))
    speculation, _ = routed.speculation(checkpoints, "mtp", first)
    with start(
        first, speculation, "FULL_AND_PIECEWISE", {"VLLM_RELOAD_MODE": "layerwise"}
    ) as engine:
        engine.watch()
        reload(engine, second)
        assert_equal_to(engine, checkpoints.models[second], checkpoints.models[second, "mtp"])


# How to write a family, and its MTP layer's embedding, head, and the matrix that reads the first.
AFTER_THE_LAYERS = f"{MTP}embed_tokens", f"{MTP}shared_head.head", f"{MTP}eh_proj"
QWENS = "mtp.embed_tokens", "mtp.lm_head", "mtp.fc"
FAMILIES = {
    "glm": (routed.write, AFTER_THE_LAYERS),
    "v3": (latent.write, AFTER_THE_LAYERS),
    "glm-flash": (latent.write, AFTER_THE_LAYERS),
    "qwen3_5": (hybrids.write, QWENS),
    "qwen3_next": (hybrids.write, QWENS),
    "v4": (
        lambda checkpoints, _: deepseek_v4.write(checkpoints),
        ("mtp.0.emb.tok_emb", "mtp.0.head", "mtp.0.e_proj"),
    ),
}


def with_its_own_embedding_and_head(checkpoints, source, names):
    """The layer undoes the embedding's change of sign. The head doubles the logits."""
    folder, saved = copy_of(checkpoints, source)
    embedding, head, reader = (f"{name}.weight" for name in names)
    model = checkpoints.models[source]
    own = {embedding: -model.get_input_embeddings().weight, head: 2 * model.lm_head.weight}
    saved[reader] = saved[reader].clone()
    saved[reader][:, : len(saved[reader])] *= -1
    save_file({k: v for k, v in saved.items() if k not in own}, f"{folder}/model.safetensors")
    save_file(own, f"{folder}/first.safetensors")  # So that the target's come later.
    return folder


@pytest.mark.parametrize(
    "family", [name if name == "glm" else pytest.param(name, marks=NIGHTLY) for name in FAMILIES]
)
def test_an_mtp_layer_uses_its_own_embedding_and_head(checkpoints, family):
    write, names = FAMILIES[family]
    source = write(checkpoints, family)
    speculation, reference = routed.speculation(checkpoints, "mtp", source, tokens=2)
    with start(with_its_own_embedding_and_head(checkpoints, source, names), speculation) as engine:
        engine.watch()
        assert_equal_to(engine, checkpoints.models[source], lambda *args: 2 * reference(*args))


@pytest.mark.parametrize(
    ("graphs", "options"),
    [
        ("FULL_DECODE_ONLY", {}),
        pytest.param("FULL_AND_PIECEWISE", {"tensor_parallel_size": 2}, marks=NIGHTLY),
    ],
)
def test_a_rotated_glm_5_drafts_as_the_original_in_every_pass(checkpoints, graphs, options):
    first = latent.write(checkpoints, "glm-5")
    second = with_another_mtp_layer(checkpoints, latent.write(checkpoints, "glm-5", seed=2))
    speculation, reference = routed.speculation(checkpoints, "mtp", first)
    with start(quantised.rotated(checkpoints, first), speculation, graphs, **options) as engine:
        engine.watch()
        assert_equal_to(engine, checkpoints.models[first], reference)
        reload(engine, quantised.rotated(checkpoints, second))
        assert_equal_to(engine, checkpoints.models[second], checkpoints.models[second, "mtp"])


def test_a_rotated_glm_5_gives_dflash_its_final_norm(checkpoints):
    source = latent.write(checkpoints, "glm-5")
    speculation, reference = routed.speculation(checkpoints, "dflash", source)
    with start(quantised.rotated(checkpoints, source), speculation) as engine:
        engine.watch()
        assert_equal_to(engine, checkpoints.models[source], reference)


@NIGHTLY
def test_a_rotated_glm_4_5_drafts_with_its_mtp_layers_head(checkpoints):
    """Its conversion has lost the final norm's weight, so the reference goes without too."""
    source = routed.write(checkpoints, "glm")
    speculation, reference = routed.speculation(checkpoints, "mtp", source, tokens=1)
    unweighted = copy.deepcopy(checkpoints.models[source])
    unweighted.model.norm.weight.fill_(1)
    with start(quantised.rotated(checkpoints, source), speculation) as engine:
        engine.watch()
        assert_equal_to(
            engine, checkpoints.models[source], lambda _, *args: reference(unweighted, *args)
        )
