"""The patches for flags. Each test shows upstream's fault, and fails once its patch can go."""

import copy
import inspect

import pytest
from transformers import AutoConfig
from vllm.config import CompilationConfig, ModelConfig, VllmConfig

from tests.support import hybrids
from tests.support.checkpoints import edit_config
from vllm_ascend.patches import given_settings, rope_overrides, state_blocks, yarn_length

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def test_given_settings():
    """vLLM changes settings by model before it asks the platform, and marks no copy otherwise."""
    source = inspect.getsource(given_settings.post_init)
    before = source[: source.index("current_platform.apply_config_platform_defaults")]
    assert "self.try_verify_and_update_config()" in before
    assert "self.instance_id = " in before and not VllmConfig.instance_id


def test_state_blocks():
    source = inspect.getsource(state_blocks.resolve_mode)
    assert "max_num_reqs > kv_cache_config.num_blocks" in source
    assert source.count("max_num_reqs") == 4  # The parameter, and that check alone.
    assert hasattr(CompilationConfig, state_blocks.resolve_mode.__name__)


def test_rope_overrides(checkpoints, target):
    dense, hybrid = map(AutoConfig.from_pretrained, (target, hybrids.write(checkpoints)))
    for config in dense, hybrid:
        rope_overrides.apply_overrides(config, {"rope_parameters": dict(YARN)})
    assert not dense.rope_parameters.get("rope_theta")
    assert hybrid.text_config.rope_parameters["rope_type"] == "default"


@pytest.mark.parametrize(
    ("overrides", "base"),
    [
        ({"rope_parameters": YARN}, None),
        ({"rope_scaling": YARN}, None),
        ({"rope_parameters": YARN | {"rope_theta": 5e5}}, 5e5),
    ],
)
def test_an_override_changes_only_the_scaling(checkpoints, target, overrides, base):
    for folder in target, hybrids.write(checkpoints):
        saved = ModelConfig(folder).hf_text_config.rope_parameters
        model = ModelConfig(folder, hf_overrides=copy.deepcopy(overrides))
        expected = saved | YARN | {"rope_theta": base or saved["rope_theta"]}
        assert model.hf_text_config.rope_parameters == expected


def test_a_base_beside_the_older_spelling(target):
    model = ModelConfig(target, hf_overrides={"rope_theta": 5e5, "rope_scaling": dict(YARN)})
    assert model.hf_text_config.rope_parameters == YARN | {"rope_theta": 5e5}


def test_the_older_key_for_the_type(target):
    scaling = {"type" if key == "rope_type" else key: value for key, value in YARN.items()}
    saved = ModelConfig(target).hf_text_config.rope_parameters
    model = ModelConfig(target, hf_overrides={"rope_scaling": scaling})
    assert model.hf_text_config.rope_parameters == saved | YARN | {"type": "yarn"}


def test_a_base_alone_keeps_the_scaling(target, tmp_path):
    folder = edit_config(target, tmp_path, rope_parameters=YARN | {"rope_theta": 1e6})
    model = ModelConfig(folder, hf_overrides={"rope_parameters": {"rope_theta": 5e6}})
    assert model.hf_text_config.rope_parameters == YARN | {"rope_theta": 5e6}


@pytest.mark.parametrize("spelling", rope_overrides.SPELLINGS)
def test_an_override_reaches_the_mtp_layer(checkpoints, configure, spelling):
    config = configure(
        hybrids.write(checkpoints),
        hf_overrides={spelling: dict(YARN)},
        speculative_config={"method": "mtp", "num_speculative_tokens": 1},
    )
    ours = config.speculative_config.draft_model_config.hf_text_config.rope_parameters
    assert ours == config.model_config.hf_text_config.rope_parameters
    assert ours["rope_type"] == "yarn"


def test_yarn_length(target, tmp_path):
    folder = edit_config(target, tmp_path, rope_parameters=YARN | {"rope_theta": 1e6})
    model = ModelConfig(folder)
    assert model.max_model_len == 32768
    with pytest.raises(ValueError, match="VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        yarn_length.verify_length(model, 131072)
    assert ModelConfig(folder, max_model_len=131072).max_model_len == 131072
    with pytest.raises(ValueError, match="Use at most 131072, or a larger factor"):
        ModelConfig(folder, max_model_len=131073)
