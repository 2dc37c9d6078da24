"""What CANN's attention would get silently wrong is kept from it."""

import pytest

from tests.support.planning import run_plan, write_config

# One full layer in four, as in Qwen3.5-0.8B, so that each takes a large share of a card.
HYBRID = dict(
    num_hidden_layers=8,
    hidden_size=256,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=256,
    num_experts=8,
    num_experts_per_tok=2,
    vocab_size=1024,
)
DENSE = dict(num_hidden_layers=2, hidden_size=256, intermediate_size=256, vocab_size=1024)
LIMIT = {"qwen3_next": 2 * 8 << 30, "qwen3": 2 * 16 << 30}  # For two layers of attention.


@pytest.mark.parametrize(("kind", "sizes"), [("qwen3_next", HYBRID), ("qwen3", DENSE)])
def test_a_cache_stays_within_32_bit_offsets(tmp_path, kind, sizes):
    write_config(tmp_path, kind, **sizes)
    gib = run_plan(tmp_path, "--card-gib", 61)["memory"]["kv_cache_gib"]
    cache = round(gib * 2**30)
    assert 0.999 * LIMIT[kind] < cache <= LIMIT[kind]

    refusal = run_plan(tmp_path, "--card-gib", 61, "--kv-cache-memory-bytes", 40 << 30)
    assert "attention can address only" in refusal and refusal.endswith(f"at most {cache}.")
    facts = run_plan(tmp_path, "--card-gib", 61, "--kv-cache-memory-bytes", cache)
    assert facts["memory"]["kv_cache_gib"] == gib


def test_heads_that_flash_decoding_tiles_wrongly_are_refused(tmp_path):
    write_config(tmp_path, "qwen3", num_attention_heads=18, num_key_value_heads=2, **DENSE)
    assert "9 query heads for each key-value head" in run_plan(tmp_path)


def test_a_window_takes_those_heads(tmp_path):
    heads = dict(num_attention_heads=18, num_key_value_heads=2, head_dim=128)
    write_config(tmp_path, "mistral", sliding_window=4096, **heads, **DENSE)
    assert run_plan(tmp_path)["requests_with_graphs"] == 256
