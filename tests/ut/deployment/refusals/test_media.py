import json
from pathlib import Path

import pytest
from transformers import AutoConfig

from tests.support import media
from tests.support.checkpoints import edit_config


@pytest.fixture(scope="module")
def seeing(checkpoints):
    return media.write(checkpoints)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("--video-pruning-rate", dict(video_pruning_rate=0.5)),
        ("--mm-encoder-only", dict(mm_encoder_only=True)),
        ("--mm-encoder-attn-backend", dict(mm_encoder_attn_backend="TORCH_SDPA")),
        ("cudagraph_mm_encoder", dict(compilation_config=dict(cudagraph_mm_encoder=True))),
    ],
)
def test_settings(configure, seeing, name, options):
    with pytest.raises(ValueError, match=f"{name} is not supported on Ascend"):
        configure(seeing, **options)


def test_axes_that_vllm_would_read_otherwise_than_transformers(configure, seeing, tmp_path):
    text = json.loads(Path(seeing, "config.json").read_text())["text_config"]
    del text["rope_parameters"]["mrope_interleaved"]
    folder = edit_config(seeing, tmp_path, text_config=text)
    with pytest.raises(ValueError, match="does not set mrope_interleaved"):
        configure(folder)
    configure(folder, language_model_only=True)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("qwen3_vl_moe", dict(hidden_act="gelu"), "would give its experts silu"),
        (
            "qwen3_vl",
            dict(rope_parameters=media.MROPE | dict(partial_rotary_factor=0.5)),
            "sets partial_rotary_factor.*not supported on Ascend",
        ),
    ],
)
def test_text_settings_that_vllm_would_misread(
    checkpoints, configure, tmp_path, kind, changes, words
):
    source = media.write(checkpoints, kind)
    text = json.loads(Path(source, "config.json").read_text())["text_config"]
    with pytest.raises(ValueError, match=words):
        configure(
            edit_config(source, tmp_path, text_config=text | changes), language_model_only=True
        )


def test_another_family_is_refused_by_name_unless_it_takes_only_text(configure, tmp_path):
    name = "Qwen2_5_VLForConditionalGeneration"
    AutoConfig.for_model("qwen2_5_vl", architectures=[name]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{name}.*only for .*Qwen3-VL.*Add --language-model-only"):
        configure(str(tmp_path))
    configure(str(tmp_path), language_model_only=True)
