"""Each refusal comes while the configuration is built, from folders that hold no weights."""

import pytest
from transformers import AutoConfig

from tests.support.checkpoints import edit_config


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"enable_lora": True, "lora_target_modules": ["o_proj", "lm_head"]}, "modules lm_head is"),
        ({"enable_hc_sp": True}, "--enable-hc-sp"),
        ({"tensor_parallel_size": 4, "decode_context_parallel_size": 2}, "context-parallel"),
        ({"quantization": "fp8"}, "quantization fp8"),
        ({"dtype": "float32"}, "--dtype float32"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"attention_backend": "FLASHINFER"}, "--attention-backend FLASHINFER"),
        ({"enable_sleep_mode": True}, "[Ss]leep mode"),
        ({"speculative_config": {"method": "suffix", "num_speculative_tokens": 2}}, "'suffix'"),
    ],
)
def test_settings(configure, deep_target, options, named):
    with pytest.raises(ValueError, match=named):
        configure(deep_target, **options)


def test_a_head_size(configure, target, tmp_path):
    with pytest.raises(ValueError, match="head size 512, and Ascend's attention takes only 64, 80"):
        configure(edit_config(target, tmp_path, head_dim=512))


def test_a_drafts_head_size(configure, checkpoints, target, tmp_path):
    draft = edit_config(checkpoints.draft("dflash", target), tmp_path, head_dim=32)
    with pytest.raises(ValueError, match="The draft .* head size 32"):
        configure(target, speculative_config=checkpoints.speculation("dflash", target, model=draft))


def test_a_quantized_checkpoint(configure, target, tmp_path):
    quantization = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    with pytest.raises(ValueError, match="quantization .*awq"):
        configure(edit_config(target, tmp_path, quantization_config=quantization))


def test_mamba(configure, tmp_path):
    AutoConfig.for_model("mamba", architectures=["MambaForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="uses no attention at all"):
        configure(str(tmp_path))


def test_an_environment_that_rules_out_graphs(configure, deep_target, monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    configure(deep_target, enforce_eager=True)
    with pytest.raises(ValueError, match="TASK_QUEUE_ENABLE=2 rules out graphs"):
        configure(deep_target)


def test_all_the_causes_at_once(configure, checkpoints, target, tmp_path):
    speculation = checkpoints.speculation("dflash", target, kv_cache_dtype="fp8")
    with pytest.raises(ValueError) as refusal:
        configure(
            edit_config(target, tmp_path, head_dim=512),
            speculative_config=speculation,
            dtype="float32",
            cpu_offload_gb=1,
            max_num_seqs=4100,
            max_model_len=12,
            additional_config={"eplb_config": {"dynamic_eplb": True}},
        )
    named = ["head size 512", "--dtype float32", "--cpu-offload-gb", "--max-num-seqs 4100"]
    named += ["--max-model-len 12", "--speculative-config.kv_cache_dtype fp8", "dynamic_eplb"]
    assert [name for name in named if name not in str(refusal.value)] == []


def test_a_configuration_without_architectures(configure, target, tmp_path):
    with pytest.raises(ValueError, match='no "architectures"') as refusal:
        configure(edit_config(target, tmp_path, architectures=None))
    assert "pooling" not in str(refusal.value).split("[type=")[0]


def test_routed_experts(configure, checkpoints):
    with pytest.raises(ValueError, match="--enable-return-routed-experts is not supported"):
        configure(checkpoints.target("qwen3_moe"), enable_return_routed_experts=True)
