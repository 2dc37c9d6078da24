"""Each model finds its kinds of attention, and is refused in their words."""

import sys

import pytest
from vllm.config import ModelConfig
from vllm.config.utils import replace
from vllm.v1.kv_cache_interface import KVCacheLayout

from tests.support import deepseek_v4, hybrids, kimi, latent
from vllm_ascend.attention import kinds
from vllm_ascend.attention.deepseek_v4.kind import CompressedKind
from vllm_ascend.attention.dense.kind import DenseKind
from vllm_ascend.attention.latent.kind import LatentKind, SparseKind
from vllm_ascend.attention.recurrent.kind import GatedDeltaKind


@pytest.fixture(scope="module")
def folders(checkpoints, target):
    return {
        "qwen3": target,
        "qwen3_5": hybrids.write(checkpoints),
        "k3": kimi.write(checkpoints, "k3-text"),
        "v3": latent.write(checkpoints, "v3"),
        "v3.2": latent.write(checkpoints, "v3.2"),
        "v4": deepseek_v4.write(checkpoints),
    }


@pytest.mark.parametrize(
    ("case", "expected", "max_draft_tokens"),
    [
        ("qwen3", [DenseKind], None),
        ("qwen3_5", [GatedDeltaKind, DenseKind], None),
        ("k3", [GatedDeltaKind, LatentKind], 15),
        ("v3", [LatentKind], 15),
        ("v3.2", [SparseKind], None),
        ("v4", [CompressedKind], None),
    ],
)
def test_the_kinds_of_a_model(folders, case, expected, max_draft_tokens):
    model = ModelConfig(folders[case], dtype="bfloat16")
    assert [type(kind) for kind in kinds.kinds_of(model)] == expected
    assert type(kinds.cache_kind_of(model)) is expected[0]
    assert kinds.max_draft_tokens(model) == max_draft_tokens
    assert kinds.needs_own_draft(model) == (case == "v4")


def test_deepseek_v4_is_refused_on_the_transformers_backend(configure, folders):
    """vLLM does not count it as latent attention there."""
    with pytest.raises(ValueError, match="--model-impl transformers is not supported for DeepSeek"):
        configure(folders["v4"], model_impl="transformers")


def test_a_hybrid_is_not_told_to_install_flash_attention(configure, folders, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_npu_3", None)  # As if it were not installed.
    with pytest.raises(ValueError, match="needs the flash-attn-npu package"):
        configure(folders["qwen3"], attention_backend="FLASH_ATTN")
    with pytest.raises(ValueError, match="FLASH_ATTN for a hybrid model") as refusal:
        configure(folders["qwen3_5"], attention_backend="FLASH_ATTN")
    assert "Install it" not in str(refusal.value)


def test_a_drafts_own_cache_dtype_keeps_the_layout(configure, folders):
    """vLLM's copy for such a draft drops the layout, which the draft's layers read."""
    config = configure(folders["qwen3_5"])
    copied = replace(config, cache_config=replace(config.cache_config, cache_dtype="bfloat16"))
    assert copied.cache_config.get_resolved_kv_cache_layout() is KVCacheLayout.LBHNC
