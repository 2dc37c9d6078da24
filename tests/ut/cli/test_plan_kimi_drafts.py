"""Kimi's published drafts and towers through `plan`, with the flags of the official tutorials."""

import json

import pytest

from tests.support import four_bit, kimi, moonvit
from tests.support.planning import run_plan, write_config
from tests.ut.cli import test_plan_kimi, test_plan_latent

pytestmark = pytest.mark.nightly
WIDTH, VOCAB = 7168, 163840
YARN = dict(rope_type="yarn", rope_theta=5e4, factor=32.0, original_max_position_embeddings=32768)
COMMON = dict(hidden_size=WIDTH, vocab_size=VOCAB, num_attention_heads=64, dtype="bfloat16")
COMMON |= dict(intermediate_size=14336, max_position_embeddings=1048576, rms_norm_eps=1e-5)
LATENT = COMMON | dict(
    num_key_value_heads=64,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0),
)
EAGLE3 = LATENT | dict(architectures=["Eagle3DeepseekV2ForCausalLM"], model_type="kimi_k2")
EAGLE3 |= dict(num_hidden_layers=1, intermediate_size=18432, draft_vocab_size=VOCAB)
K3_DRAFTS = {
    "Inferact/Kimi-K3-DSpark": dict(
        LATENT,
        architectures=["K3DSparkModel"],
        model_type="k3_dspark",
        num_hidden_layers=5,
        target_layer_ids=[2, 23, 47, 71, 89],
        num_target_layers=5,
        target_num_hidden_layers=93,
        mask_token_id=163837,
        markov_rank=256,
        enable_confidence_head=True,
    ),
    "RadixArk/Kimi-K3-DSpark": dict(
        COMMON,
        architectures=["DSparkDraftModel"],
        model_type="qwen3",
        num_hidden_layers=5,
        num_key_value_heads=16,
        head_dim=64,
        block_size=7,
        markov_rank=256,
        num_target_layers=93,
        dflash_config=dict(target_layer_ids=[7, 23, 51, 67, 83], mask_token_id=163824),
        rope_parameters=dict(
            YARN, rope_theta=1e4, factor=16.0, original_max_position_embeddings=65536
        ),
    ),
    "lightseekorg/kimi-k3-eagle3-mla": dict(
        EAGLE3, mla_use_nope=True, eagle_config=dict(eagle_aux_hidden_state_layer_ids=[1, 45, 89])
    ),
    "lightseekorg/kimi-k3-dflash2": dict(
        LATENT,
        architectures=["DFlash2DraftModel"],
        model_type="qwen3",
        num_hidden_layers=6,
        layer_types=5 * ["sliding_attention"] + ["full_attention"],
        sliding_window=4096,
        use_sliding_window=True,
        is_causal=False,
        num_target_layers=93,
        dflash_config=dict(
            attention_mode="mla",
            block_size=8,
            conv_kernel_size=2,
            conv_group_size=16,
            selector_rank=256,
            selector_top_k=16,
            target_layer_ids=[19, 37, 54, 66, 78, 90],
            mask_token_id=163592,
        ),
    ),
}
FLAGS = ["--chip", "a3", "--enable-expert-parallel", "--mm-encoder-tp-mode", "data"]
FLAGS += ["--tokenizer-mode", "hf", "--compilation-config", '{"cudagraph_mode":"FULL_DECODE_ONLY"}']


def write_draft(folder, config):
    (folder / "draft").mkdir(exist_ok=True)
    (folder / "draft/config.json").write_text(json.dumps(config))
    return str(folder / "draft")


def plan(folder, draft, tokens, *flags):
    if draft:
        speculation = dict(model=write_draft(folder, draft), num_speculative_tokens=tokens)
        flags = (*flags, "--speculative-config", json.dumps(speculation))
    facts = run_plan(folder, *FLAGS, *flags)
    assert isinstance(facts, dict), facts
    print(facts["memory"], facts["limits"])
    return facts["memory"]["weights_gib"] + facts["memory"]["draft_gib"]


def test_k3_with_its_tower_and_each_draft(tmp_path):
    test_plan_kimi.describe(tmp_path, kimi.PUBLISHED_K3, "k3", kimi.RECIPE)
    moonvit.describe_published(tmp_path)
    flags = ["-tp", 16, "-dp", 4, "--max-model-len", 131072, "--max-num-seqs", 16]
    alone = plan(tmp_path, None, 0, *flags)
    for name, draft in K3_DRAFTS.items():
        mlps = draft["num_hidden_layers"] * 3 * WIDTH * draft["intermediate_size"] * 2 / 16
        assert mlps / 2**30 < plan(tmp_path, draft, 7, *flags) - alone < 2, name


def test_the_manuals_command_for_k3_under_context_parallelism(tmp_path):
    test_plan_kimi.describe(tmp_path, kimi.PUBLISHED_K3, "k3", kimi.RECIPE)
    moonvit.describe_published(tmp_path)
    name = "Inferact/Kimi-K3-DSpark"
    draft = write_draft(tmp_path, K3_DRAFTS[name])
    flags = [word.replace(name, draft) for word in test_plan_kimi.SHARDED_K3_FLAGS]
    facts = run_plan(tmp_path, "--chip", "a3", *flags, "--tokenizer-mode", "hf")
    assert isinstance(facts, dict), facts
    print(facts["memory"], facts["limits"])
    assert not facts["limits"]


def test_k25_with_its_tower_and_the_latent_eagle3(tmp_path):
    kind, options = test_plan_latent.MODELS["Kimi-K2-W8A8"]
    write_config(tmp_path, kind, **options, quantization_config=four_bit.w4a16_config())
    four_bit.write_kimi_k25_config(tmp_path)
    moonvit.describe_published(tmp_path)
    draft = EAGLE3 | dict(eagle_config=dict(eagle_aux_hidden_state_layer_ids=[1, 29, 57]))
    del draft["max_position_embeddings"]
    flags = ["-tp", 4, "-dp", 4, "--max-model-len", 32768, "--max-num-seqs", 64]
    plan(tmp_path, draft, 3, *flags, "--max-num-batched-tokens", 16384)
