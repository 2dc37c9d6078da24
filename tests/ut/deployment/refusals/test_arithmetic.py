import pytest

from tests.support import families
from tests.support.checkpoints import edit_config


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind not in ("mistral", "glm4") else pytest.param(kind, marks=pytest.mark.nightly)
        for kind in families.REFUSED
    ],
)
def test_a_setting_that_vllm_would_misread(checkpoints, configure, kind):
    options, names = families.REFUSED[kind]
    with pytest.raises(ValueError, match="Add --model-impl transformers") as error:
        configure(families.write(checkpoints, kind, options), max_model_len=512)
    assert [name for name in names if name not in str(error.value)] == []


@pytest.mark.parametrize(
    "backend", ["vllm", pytest.param("transformers", marks=pytest.mark.nightly)]
)
def test_experts_with_another_activation(checkpoints, configure, backend):
    with pytest.raises(ValueError, match="hidden_act gelu, and vLLM would give its experts silu"):
        configure(families.write(checkpoints, "qwen3_moe", families.GELU), model_impl=backend)


def test_windows_that_no_request_can_fill(checkpoints, configure):
    target = families.write(checkpoints, "qwen3", families.MIXED | {"sliding_window": 64})
    assert configure(target, max_model_len=64).model_config.max_model_len == 64


@pytest.mark.parametrize(
    ("options", "reach"),
    [(families.DYNAMIC, 32768), (families.YARN, 512), (families.longrope(256), 256)],
    ids=["dynamic", "yarn", "longrope"],
)
def test_a_length_beyond_the_rotary_table(configure, target, tmp_path, options, reach):
    folder = edit_config(target, tmp_path, rope_parameters=options["rope_parameters"])
    with pytest.raises(ValueError, match=f"Add --max-model-len {reach}"):
        configure(folder)
    assert configure(folder, max_model_len=reach).model_config.max_model_len == reach
