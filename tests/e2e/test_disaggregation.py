"""A prefill and a decode server against one engine, for each kind of cache and of draft."""

import pytest
import torch

from tests.support import (
    deepseek_v4,
    glm5_next,
    hybrids,
    inkling,
    int8_cache,
    kimi,
    latent,
    latent_drafts,
    lookup,
    media,
    minimax_m3,
    noise,
    probe,
    qwen4,
)
from tests.support.disaggregation import (
    NO_VERIFYING,
    ONLY_CONTEXT,
    SMALL,
    answers_in,
    ask,
    assert_as_one_engine,
    needs_mooncake,  # noqa: F401
    pair,
    prefill_on,
    run_alone,
)
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import assert_greedy, random_prompts

pytestmark = pytest.mark.usefixtures("needs_mooncake")
nightly = pytest.mark.nightly
# The last token starts a block, ends one, or follows a window that has just left one behind. The
# longest passes the token budget.
PROMPTS = random_prompts([129, 128, 143, 144, 2, 300, 39], seed=3)
PARAMS = greedy(10)
TP2 = dict(tensor_parallel_size=2)
PP2 = dict(pipeline_parallel_size=2)
DP2 = dict(data_parallel_size=2)
EP2 = DP2 | dict(enable_expert_parallel=True)

TARGETS = {
    "qwen3": lambda checkpoints, draft: checkpoints.target("qwen3"),
    "moe": lambda checkpoints, draft: checkpoints.target("qwen3_moe"),
    "v3": lambda checkpoints, draft: latent.write(checkpoints, "v3"),
    "v3.2": lambda checkpoints, draft: latent.write(checkpoints, "v3.2"),
    "glm-5-shared": lambda checkpoints, draft: latent.write(checkpoints, "glm-5-shared"),
    "glm-5.3-flash": lambda checkpoints, draft: glm5_next.write(checkpoints),
    "hybrid": lambda checkpoints, draft: hybrids.write(checkpoints),
    "inkling": lambda checkpoints, draft: inkling.write(checkpoints),
    "m3": lambda checkpoints, draft: minimax_m3.write(checkpoints, blocks=2),
    "k3": lambda checkpoints, draft: kimi.write(checkpoints),
    "qwen4": lambda checkpoints, draft: qwen4.write(checkpoints),
    "v4": lambda checkpoints, draft: deepseek_v4.write(checkpoints, draft),
}


def speculation_for(checkpoints, family, draft, target):
    if draft == "mtp" or family in ("v4", "m3"):
        return deepseek_v4.speculation(draft)
    if draft and draft.startswith("latent-"):
        return latent_drafts.speculation(checkpoints, draft.removeprefix("latent-"), target)[0]
    return checkpoints.speculation(draft, target) if draft else None


def case(family, draft, prefill=None, decode=None, drafting=None, marks=nightly, **both):
    """`drafting` changes the prefill server's speculative_config."""
    prefill, decode, drafting = prefill or {}, decode or {}, drafting or {}
    words = [family, str(draft), *both, *drafting]
    for side, options in (("P", prefill), ("D", decode)):
        words += [f"{side}.{key.partition('_')[0]}" for key in options]
    arguments = (family, draft, both, prefill, decode, drafting)
    return pytest.param(*arguments, marks=marks, id="-".join(words))


@pytest.mark.parametrize(
    ("family", "draft", "both", "prefill", "decode", "drafting"),
    [
        case("hybrid", "mtp", drafting=dict(num_speculative_tokens=1), marks=()),
        case("v4", "dspark"),
        case("v3.2", "mtp", prefill=TP2),
        case("qwen3", None),
        case("qwen3", "dflash-window", drafting=ONLY_CONTEXT),
        case("qwen3", "dflash", prefill=PP2),
        case("qwen3", "dflash2", prefill=dict(tensor_parallel_size=4), decode=TP2),
        case("qwen3", "eagle3", prefill=DP2, drafting=NO_VERIFYING),
        case("qwen3", "ngram", prefill=PP2, decode=PP2),
        case("moe", "dspark", prefill=EP2, decode=EP2, drafting=ONLY_CONTEXT),
        case("v3", "mtp", prefill=PP2, decode=TP2),
        case("v3", "dflash", drafting=NO_VERIFYING),
        case("glm-5-shared", "eagle3", kv_cache_dtype="int8"),
        case("glm-5.3-flash", "mtp", language_model_only=True),
        case("glm-5.3-flash", "mtp", TP2, TP2, language_model_only=True, kv_cache_dtype="int8"),
        case("hybrid", "dflash-window", drafting=NO_VERIFYING),
        case("hybrid", "mtp", prefill=PP2, decode=dict(enable_prefix_caching=False)),
        case("k3", "dflash", drafting=dict(num_speculative_tokens=1), **kimi.ENGINE_OPTIONS),
        case("k3", "latent-dspark", **kimi.ENGINE_OPTIONS),
        # The prefill server holds every prompt at once, in five groups of blocks.
        case("qwen4", "mtp", language_model_only=True, kv_cache_memory_bytes=128 << 20),
        case("m3", "dspark", language_model_only=True),
        case("inkling", "mtp", language_model_only=True),
        case("v4", "mtp", prefill=TP2, drafting=NO_VERIFYING),
        case("v4", "dspark", drafting=ONLY_CONTEXT),
    ],
)
def test_a_pair_equals_one_engine(checkpoints, family, draft, both, prefill, decode, drafting):
    target = TARGETS[family](checkpoints, draft)
    speculation = speculation_for(checkpoints, family, draft, target)
    both = both | dict(speculative_config=speculation)
    if drafting:
        prefill = prefill | dict(speculative_config=speculation | drafting)
        with Engine(target, **SMALL | both, enforce_eager=True) as engine:
            expected = run_alone(engine, PROMPTS, PARAMS)
    ranks = {}
    if "data_parallel_size" in prefill:
        ranks["prefill_ranks"] = [0, 1, 1, 0, 1, 0, 1]
    if "data_parallel_size" in decode:
        ranks["decode_ranks"] = [0, 0, 1, 1, 0, 1, 1]
    with pair(target, prefill, decode, **both) as servers:
        if not drafting:
            expected = run_alone(servers.prefill, PROMPTS, PARAMS)
        # These kinds keep their lengths on the device, unless a dense draft is beside them.
        reads = 0 if draft is None or family in ("v4", "v3.2", "qwen4", "glm-5.3-flash") else 1
        # KDA's last bits depend on the batch, and decide where a value is between two int8 codes.
        has_ties = "kv_cache_dtype" in both and family == "glm-5.3-flash"
        if has_ties and EXACT:
            for engine in (servers.prefill, servers.decode):
                engine.on_workers(int8_cache.watch_rows)
        exact = EXACT and not has_ties
        answers = assert_as_one_engine(servers, PROMPTS, PARAMS, expected, reads, exact, **ranks)
        if has_ties and EXACT:
            rows = int8_cache.rows_of(servers.prefill) + int8_cache.rows_of(servers.decode)
            rounded = int8_cache.with_the_engines_ties(checkpoints.models[target], rows)
            assert_greedy(rounded, PROMPTS, answers, exact=True)
        # Both servers then have a prefix of the first two. The third is a single token.
        longer = [PROMPTS[5] + answers[5][:3], PROMPTS[5][:257], PROMPTS[0][:1]]
        servers.tokens([PROMPTS[5]], PARAMS)
        later = servers.tokens(longer, PARAMS)
        for engine in (servers.prefill, servers.decode):
            for captured, planned in engine.on_workers(probe.captured_and_planned):
                assert captured == planned
    if "kv_cache_dtype" not in both:
        assert_greedy(checkpoints.models[target], PROMPTS + longer, answers + later, EXACT)


@nightly
@pytest.mark.parametrize("family", ["v3.2", "v4"])
def test_w8a8_in_bf16(checkpoints, family):
    """Roundings differ from one engine's, so the pair is held to the bound that one engine is."""
    source = TARGETS[family](checkpoints, "mtp")
    if family == "v4":
        target = deepseek_v4.write_w8a8(checkpoints, source, "mtp")
    else:
        draft = latent.Mtp(checkpoints, source)
        target = noise.write_w8a8(checkpoints, source, draft, latent.RECIPE, torch.bfloat16)
    options = dict(dtype="bfloat16", speculative_config=deepseek_v4.speculation("mtp"))
    judge = noise.Judge(checkpoints.models[target], torch.bfloat16)
    # V3.2's indexer keeps every key of the short ones, so that no swapped key adds to the noise.
    prompts = random_prompts(range(50, 120, 10) if family == "v4" else [*range(4, 15)])
    with pair(target, **options) as servers:
        servers.decode.watch()
        answers = servers.tokens(prompts, PARAMS)
        excess = judge.logprob_excess(prompts, answers), judge.draft_excess(servers.decode.drafts())
    print("Excess of log-probabilities and draft logits:", excess)
    assert max(excess) <= noise.MOST_EXCESS


@nightly
def test_lookup_finds_a_prompt_that_another_server_has_read(checkpoints):
    target = checkpoints.target("qwen3")
    speculation = lookup.with_lookup(checkpoints.speculation("dflash", target), 5)
    prompts = [prompt + [0, 65, 66, 0, 0, 65, 65] * 3 for prompt in PROMPTS[:3]]
    prefill = dict(speculative_config=speculation | ONLY_CONTEXT)
    with pair(target, prefill, speculative_config=speculation) as servers:
        servers.decode.on_workers(lookup.watch)
        answers = servers.tokens(prompts, PARAMS)
        assert lookup.checked_proposals(servers.decode)
    assert_greedy(checkpoints.models[target], prompts, answers, EXACT)


@nightly
def test_images_whether_or_not_the_decode_server_gets_them(checkpoints):
    target = media.write(checkpoints)
    scene = media.Scene(checkpoints, target, f"A{media.IMAGE}b", [media.picture(128, 96)])
    speculation = checkpoints.speculation("dflash", target)
    with pair(target, speculative_config=speculation) as servers:
        expected = run_alone(servers.prefill, [scene.request], PARAMS)
        answers = assert_as_one_engine(servers, [scene.request], PARAMS, expected)
        (transfer,) = prefill_on(servers.prefill, [scene.request])
        assert transfer["mrope_position_delta"] < 0
        answers += answers_in(ask(servers.decode, [scene.prompt], PARAMS, [transfer]))
    assert_greedy(scene, [scene.prompt] * 2, answers, EXACT)
