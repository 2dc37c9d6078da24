"""What Inkling cannot do is refused by name."""

import pytest

from tests.support import inkling
from vllm_ascend.cli.tune.search import usual_tokens
from vllm_ascend.spec_decode.configs import AscendMtpConfig, AscendMultiModuleMtpConfig

TEXT_ONLY = dict(language_model_only=True, skip_tokenizer_init=True)
MTP = dict(method="mtp")


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ({}, dict(language_model_only=False), "multimodal inputs.*--language-model-only"),
        (dict(swa_num_key_value_heads=4), {}, "as the larger Inkling does"),
        (dict(rel_extent=2048), {}, "a bias over 2048 tokens"),
        (dict(q_bias=True), {}, "q_bias True"),
        (dict(sconv_kernel_size=3), {}, "conv_kernel_size 3"),
        ({}, dict(tensor_parallel_size=4), "cannot share out the model's 2 key-value heads"),
        ({}, dict(prefix_match_unit=64), "--prefix-match-unit is not supported"),
        ({}, dict(disable_hybrid_kv_cache_manager=True), "--disable-hybrid-kv-cache-manager"),
        ({}, dict(compilation_config={"cudagraph_mode": "FULL"}), "cudagraph_mode FULL"),
        ({}, dict(attention_backend="FLASH_ATTN"), "FLASH_ATTN is not supported for Inkling"),
        ({}, dict(speculative_config=MTP | {"num_speculative_tokens": 16}), "at most 8"),
        (
            {},
            dict(speculative_config=dict(method="ngram", num_speculative_tokens=32)),
            "can take back 31 rejected tokens",
        ),
    ],
)
def test_refusals(configure, tmp_path, text, options, words):
    with pytest.raises(ValueError, match=words):
        configure(inkling.write_config(tmp_path, **text), **TEXT_ONLY | options)


def test_vllm_itself_refuses_a_pipeline(configure, tmp_path):
    with pytest.raises(NotImplementedError, match="Pipeline parallelism is not supported"):
        configure(inkling.write_config(tmp_path), pipeline_parallel_size=2, **TEXT_ONLY)


def test_a_draft_that_reads_layers_states_is_refused(configure, checkpoints, target, tmp_path):
    speculation = checkpoints.speculation("dflash", target)
    with pytest.raises(ValueError, match="does not give its layers' states.*mtp or ngram"):
        configure(inkling.write_config(tmp_path), speculative_config=speculation, **TEXT_ONLY)


@pytest.mark.parametrize(
    ("given", "num_tokens", "config_class"),
    [({}, 8, AscendMultiModuleMtpConfig), ({"num_speculative_tokens": 1}, 1, AscendMtpConfig)],
)
def test_k_is_the_number_of_modules(configure, tmp_path, given, num_tokens, config_class):
    config = configure(inkling.write_config(tmp_path), speculative_config=MTP | given, **TEXT_ONLY)
    assert type(config.speculative_config.speculator_config) is config_class
    assert config.num_speculative_tokens == config.num_prefill_lookahead_tokens == num_tokens
    assert usual_tokens(config.speculative_config, given=None) == [8, 4, 2, 1]
