"""What Qwen4 cannot do is refused by name."""

import pytest

from tests.support import quantised, qwen4
from tests.support.marks import nightly
from vllm_ascend.deployment import int8_cache
from vllm_ascend.deployment.settings import review

TEXT_ONLY = dict(language_model_only=True, skip_tokenizer_init=True)


def test_each_size_and_setting_is_named(configure, tmp_path):
    sizes = dict(head_dim=128, indexer_head_dim=256, indexer_compress_ratio=8)
    qwen4.write_config(tmp_path, ple_conv_kernel_size=3, **sizes)
    speculation = dict(method="ngram", num_speculative_tokens=14)
    options = dict(prefix_match_unit=2, speculative_config=speculation, kv_cache_dtype="int8")
    with pytest.raises(ValueError) as refusal:
        configure(str(tmp_path), **TEXT_ONLY | options)
    for words in (
        "head size 128 beside an indexer",
        "index heads of 256",
        "keys pooled by 8",
        "ple_conv_kernel_size 3",
        "--prefix-match-unit a multiple",
        "can take back 13 rejected tokens",
        "int8",
    ):
        assert words in str(refusal.value)


@pytest.mark.parametrize("model_type", ["qwen4_exp", nightly("qwen4_moe")])
def test_the_table_is_never_left_on_the_host(configure, tmp_path, model_type):
    qwen4.write_config(tmp_path)
    if model_type == "qwen4_moe":
        qwen4.name_as_qwen4(tmp_path)
    given = dict(cpu_offload=True, dp_shared_memory=True)
    config = configure(str(tmp_path), engram_config=given, data_parallel_size=2, **TEXT_ONLY)
    assert not config.engram_config.cpu_offload and not config.engram_config.dp_shared_memory
    assert any(note.startswith("--engram-config is ignored") for note in review.notes(config))


def test_a_c8_conversion_is_served_with_a_16_bit_cache(configure, checkpoints):
    folder = quantised.modelslim(checkpoints, qwen4.write(checkpoints), qwen4.RECIPE)
    qwen4.mark_as_c8(folder)
    notes = " ".join(int8_cache.notes(configure(folder, dtype="float16", **TEXT_ONLY)))
    assert "allows an int8 KV cache, but it stays in float16" in notes
