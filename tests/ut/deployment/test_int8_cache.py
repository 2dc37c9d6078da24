"""Who gets the int8 cache, how large it is, and what the others are told."""

import json

import pytest

from tests.support import deepseek_v4, latent, quantised
from tests.support.planning import run_plan
from tests.support.routed import speculation

INT8 = ["--kv-cache-dtype", "int8"]
BLOCKS = 10
INT8_ROW, BF16_ROW, INDEXER_KEY = 656, 1152, 256


def plan(model, *flags):
    sizes = "--max-model-len", 512, "--num-gpu-blocks-override", BLOCKS
    return run_plan(model, "--dtype", "bfloat16", "--skip-tokenizer-init", *sizes, *flags)


def bytes_per_token(facts):
    assert isinstance(facts, dict), facts
    return round(facts["memory"]["kv_cache_gib"] * 2**30) / (BLOCKS * 128)


def drafting(checkpoints, kind, target, **options):
    return "--speculative-config", json.dumps(speculation(checkpoints, kind, target)[0] | options)


def test_a_layer_that_shares_an_indexer_keeps_only_its_row(checkpoints):
    facts = plan(latent.write(checkpoints, "glm-5-shared"), *INT8)
    assert bytes_per_token(facts) == 3 * INT8_ROW + 2 * INDEXER_KEY
    assert "The indexers' keys stay in bfloat16." in " ".join(facts["notes"])


@pytest.mark.parametrize(
    ("own_dtype", "row"), [(None, INT8_ROW), ("int8", INT8_ROW), ("bfloat16", BF16_ROW)]
)
def test_mtp_follows_its_target_unless_told_otherwise(checkpoints, own_dtype, row):
    target = latent.write(checkpoints, "v3.2")
    facts = plan(target, *INT8, *drafting(checkpoints, "mtp", target, kv_cache_dtype=own_dtype))
    assert bytes_per_token(facts) == 3 * INT8_ROW + row + 4 * INDEXER_KEY


@pytest.mark.parametrize("kind", ["dflash", "dflash-window", "dspark", "eagle3"])
def test_another_draft_keeps_16_bits_and_no_page_is_padded(checkpoints, kind):
    target = latent.write(checkpoints, "v3.2")
    config, _ = speculation(checkpoints, kind, target)
    with open(f"{config['model']}/config.json") as file:
        sizes = json.load(file)
    sizes = sizes.get("transformer_layer_config", sizes)
    own = sizes["num_hidden_layers"] * 2 * sizes["num_key_value_heads"] * sizes["head_dim"] * 2
    facts = plan(target, *INT8, "--speculative-config", json.dumps(config))
    assert bytes_per_token(facts) == 3 * (INT8_ROW + INDEXER_KEY) + own
    assert "its own KV cache is not quantised" in " ".join(facts["notes"])


@pytest.mark.parametrize(
    ("case", "settings", "flags", "size", "note"),
    [
        ("v3.2", {"enable_sparse_sfa_c8": True}, [], INT8_ROW + INDEXER_KEY, "latents in int8"),
        ("v3.2", {"enable_sparse_c8": "true"}, [], INT8_ROW + INDEXER_KEY, "latents in int8"),
        ("v3.2", {"enable_sparse_sfa_c8": False}, [], BF16_ROW + INDEXER_KEY, "does nothing"),
        ("v3.2", {"enable_sparse_li_c8": True}, [], BF16_ROW + INDEXER_KEY, "keeps its keys"),
        ("v3", {"enable_sparse_sfa_c8": True}, [], BF16_ROW, "does nothing"),
        (
            "v3.2",
            {},
            [*INT8, "--attention_config.indexer_kv_dtype", "int8"],
            INT8_ROW + INDEXER_KEY,
            "indexer_kv_dtype is ignored",
        ),
    ],
)
def test_the_official_plugins_spellings(checkpoints, case, settings, flags, size, note):
    target = latent.write(checkpoints, case)
    facts = plan(target, "--additional-config", json.dumps(settings), *flags)
    assert bytes_per_token(facts) == 3 * size
    assert note in " ".join(facts["notes"])


def test_other_kinds_of_attention_are_refused(checkpoints, target):
    for model in (target, latent.write(checkpoints, "v3"), deepseek_v4.write(checkpoints)):
        assert "int8 is only for sparse latent attention" in plan(model, *INT8)


def test_what_cannot_go_with_it_is_refused(checkpoints):
    target = latent.write(checkpoints, "v3.2")
    only_for_mtp = "a draft's KV cache is int8 only for MTP"
    dflash = drafting(checkpoints, "dflash", target, kv_cache_dtype="int8")
    assert only_for_mtp in plan(target, *INT8, *dflash)
    mtp = drafting(checkpoints, "mtp", target, kv_cache_dtype="int8")
    assert only_for_mtp in plan(target, *mtp)
    skipping = "--kv-cache-dtype-skip-layers", 0
    assert "skip-layers is not supported" in plan(target, *INT8, *skipping)
    assert "skip-layers is ignored" in " ".join(plan(target, *skipping)["notes"])
    assert "float16 or int8" in plan(target, "--kv-cache-dtype", "fp8")


def test_a_c8_checkpoint_starts_without_the_flag_unless_it_saves_scales(checkpoints):
    folder = quantised.modelslim(checkpoints, latent.write(checkpoints, "glm-5"), latent.GLM_RECIPE)
    latent.mark_as_c8(folder)
    facts = plan(folder)
    assert bytes_per_token(facts) == 3 * (BF16_ROW + INDEXER_KEY)
    assert "they stay in bfloat16. --kv-cache-dtype int8 shrinks" in " ".join(facts["notes"])
    latent.add_to_description(folder, {"fa_quant_type": "FAKQuant"})
    assert "take the conversion without c8" in plan(folder, *INT8)


def test_it_is_advised_where_it_would_make_a_request_fit(checkpoints):
    target, length = latent.write(checkpoints, "v3.2"), 5120
    flags = [target, "--dtype", "bfloat16", "--max-model-len", length]
    # In graphs, the larger workspace would take more than so small a cache saves.
    flags += ["--gpu-memory-utilization", 1, "--enforce-eager"]
    memory = run_plan(*flags, "--card-gib", 8)["memory"]
    others_gib = 8 - memory["kv_cache_gib"]

    def with_room_for(row_bytes, *more):
        card_gib = others_gib + length * 3 * (row_bytes + INDEXER_KEY) / 2**30
        return run_plan(*flags, *more, "--card-gib", card_gib)

    assert "or --kv-cache-dtype int8" in with_room_for(1000)
    assert with_room_for(1000, *INT8)["memory"]["max_model_len"] == length
    assert "int8" not in with_room_for(400).partition(" Use ")[2]
