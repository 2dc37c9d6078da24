"""Each family gives transformers' log-probabilities, or is refused by the setting's name."""

import pytest

from tests.support import families, probe
from tests.support.engine import EXACT, Engine
from tests.support.marks import nightly
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error
from vllm_ascend.models.families import FAMILIES

QUICK_CASES = ("qwen2", "phi3")
# The cases that run beside another draft than DFlash, or on several ranks.
DRAFT_AND_RANKS = {
    "qwen2-plain": ("eagle3", 2),
    "phi3-plain": ("dspark", 2),
    "mistral-full": ("eagle3", 1),
    "glm4-whole": ("dspark", 2),
}


def assert_as_transformers(checkpoints, target, prompts, **options):
    with Engine(target, **options) as engine:
        assert_greedy(checkpoints.models[target], prompts, engine.tokens(prompts), EXACT)


@pytest.mark.parametrize(
    "case", [case if case in QUICK_CASES else nightly(case) for case in families.SERVED]
)
def test_under_graphs_beside_a_draft(checkpoints, prompts, case):
    draft, ranks = DRAFT_AND_RANKS.get(case, ("dflash", 1))
    target = families.write(checkpoints, *families.SERVED[case])
    speculation = checkpoints.speculation(draft, target)
    draft_model = checkpoints.models[speculation["model"]]
    target_model = checkpoints.models[target]
    with Engine(target, speculative_config=speculation, tensor_parallel_size=ranks) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        assert_greedy(target_model, prompts[:4], engine.tokens(prompts[:4]), EXACT)
        assert worst_draft_error(draft_model, target_model, engine.drafts()) < tolerance(EXACT)
        assert "FULL" in {mode for mode, *_ in engine.on_workers(probe.take_steps)[0]}


@pytest.mark.nightly
@pytest.mark.parametrize("case", families.MORE_OPTIONS)
def test_options(checkpoints, prompts, case):
    target = families.write(checkpoints, *families.MORE_OPTIONS[case])
    assert_as_transformers(checkpoints, target, prompts[:4], enforce_eager=True)


@pytest.mark.nightly
def test_longrope_past_its_trained_length(checkpoints):
    target = families.write(checkpoints, "phi3", families.longrope(32))
    assert_as_transformers(checkpoints, target, random_prompts([40, 130]), enforce_eager=True)


@pytest.mark.nightly
@pytest.mark.parametrize("kind", families.REFUSED)
def test_the_refusals_advice(checkpoints, prompts, kind):
    target = families.write(checkpoints, kind, families.REFUSED[kind][0])
    assert_as_transformers(checkpoints, target, prompts[:4], model_impl="transformers")


@pytest.mark.nightly
def test_an_unlisted_family(checkpoints, prompts):
    assert "CohereForCausalLM" not in FAMILIES
    shape = dict(num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True)
    target = families.write(checkpoints, "cohere", shape)
    assert_as_transformers(checkpoints, target, prompts[:4])


def launches_in_a_layer(llm):
    """The names of what the second layer launches while it decodes one request."""
    from tests.support.engine import greedy
    from vllm_ascend.sim import trace

    def mark(model):
        for layer in model.model.layers[1:]:
            layer.register_forward_pre_hook(lambda *_: starts.append(len(events)))

    starts = []
    with trace.record() as events:
        llm.apply_model(mark)
        llm.generate({"prompt_token_ids": [1, 2, 3]}, greedy(3), use_tqdm=False)
    return [event.name for event in events[slice(*starts[-2:])] if event.kind == "launch"]


@pytest.mark.nightly
@pytest.mark.software_npu
@pytest.mark.parametrize("case", ["qwen2", "phi3"])
def test_a_layer_reaches_our_operators(checkpoints, case):
    with Engine(families.write(checkpoints, *families.SERVED[case]), enforce_eager=True) as engine:
        names = engine.call(launches_in_a_layer)
    assert names.count("add_rms_norm") == 2 and sum("rota" in name for name in names) == 1
