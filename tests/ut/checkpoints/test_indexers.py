"""The ways in which a configuration says that layers share an indexer."""

import pytest
from transformers import AutoConfig
from vllm.config import ModelConfig

from tests.support import latent
from tests.support.checkpoints import edit_config
from vllm_ascend.checkpoints.indexers import sharing_layers

EIGHT_LAYERS = dict(num_hidden_layers=8, indexer_types=None, mlp_layer_types=None, layer_types=None)
KINDS = {"F": "full", "S": "shared"}
GLM_5_2 = dict(
    index_topk_freq=4, index_skip_topk_offset=3, indexer_types=[*map(KINDS.get, "FFFSSSFS")]
)


@pytest.fixture
def write(checkpoints, tmp_path):
    source = latent.write(checkpoints, "glm-5")
    return lambda saved: edit_config(source, tmp_path, **EIGHT_LAYERS | saved)


@pytest.mark.parametrize(
    "saved",
    [
        {},
        GLM_5_2,
        dict(index_topk_freq=3),
        dict(index_topk_freq=3, index_skip_topk_offset=1),
        dict(index_topk_pattern="FSSFSFFS", index_topk_freq=2),
        dict(index_topk_pattern=[*map(KINDS.get, "FSSFSFFS")]),
        dict(indexer_types=[*map(KINDS.get, "FSSFSFFS")]),
        dict(indexer_types=[*map(KINDS.get, "FSSFSFFS")], index_topk_freq=2),
    ],
)
def test_a_saved_configuration_means_what_it_does_to_transformers(write, saved):
    kinds = AutoConfig.from_pretrained(folder := write(saved)).indexer_types
    expected = {layer for layer, kind in enumerate(kinds) if kind == "shared"}
    assert sharing_layers(ModelConfig(folder)) == expected


@pytest.mark.parametrize(
    ("saved", "overrides", "expected"),
    [
        ({}, dict(use_index_cache=True, index_topk_freq=4), {2, 3, 4, 6, 7}),
        ({}, dict(use_index_cache=True, index_topk_pattern="FFS"), {2}),
        ({}, dict(use_index_cache=False, index_topk_freq=4), set()),
        (GLM_5_2, dict(index_topk_freq=1), {3, 4, 5, 7}),
        (GLM_5_2, dict(index_topk_pattern="FS"), {1, 3, 4, 5, 7}),
        (GLM_5_2, dict(use_index_cache=False), {3, 4, 5, 7}),
    ],
)
def test_an_override_adds_layers(write, saved, overrides, expected):
    assert sharing_layers(ModelConfig(write(saved), hf_overrides=overrides)) == expected


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (dict(index_topk_pattern="SF"), "The first layer .* none precedes it"),
        (dict(index_topk_freq=2, index_skip_topk_offset=0), "The first layer"),
        (dict(index_topk_pattern="Fs"), "index_topk_pattern holds 's'"),
        (dict(index_topk_freq=0), "index_topk_freq is 0"),
    ],
)
def test_a_schedule_that_cannot_run(write, overrides, cause):
    with pytest.raises(ValueError, match=cause):
        sharing_layers(ModelConfig(write({}), hf_overrides=overrides))
