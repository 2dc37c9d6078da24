"""What Qwen4 cannot do is refused by name."""

import json

import pytest

from tests.support import qwen4
from tests.support.marks import nightly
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
        names = dict(model_type=model_type, architectures=["Qwen4MoeForConditionalGeneration"])
        path = tmp_path / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | names))
    given = dict(cpu_offload=True, dp_shared_memory=True)
    config = configure(str(tmp_path), engram_config=given, data_parallel_size=2, **TEXT_ONLY)
    assert not config.engram_config.cpu_offload and not config.engram_config.dp_shared_memory
    assert any(note.startswith("--engram-config is ignored") for note in review.notes(config))
