"""What MiniMax-M3 cannot do is refused by name."""

import pytest

from tests.support import minimax_m3

TEXT_ONLY = dict(language_model_only=True, skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (dict(num_key_value_heads=4), {}, "--tensor-parallel-size of at least 4"),
        (dict(blocks=17), {}, "index_topk_blocks 17, and Ascend keeps 1 to 16"),
        (dict(sparse={"sparse_block_size": 64}), {}, "index_block_size 64"),
        (dict(sparse={"sparse_local_block": 2}), {}, "index_local_blocks 2"),
        ({}, dict(attention_backend="FLASH_ATTN"), "FLASH_ATTN is not supported for MiniMax-M3"),
        ({}, dict(kv_cache_dtype="int8"), "int8"),
    ],
)
def test_refusals(configure, tmp_path, text, options, words):
    with pytest.raises(ValueError, match=words):
        configure(minimax_m3.write_config(tmp_path, **text), **TEXT_ONLY | options)


def test_a_draft_that_fuses_its_context_in_another_way(configure, tmp_path):
    folder = minimax_m3.write_config(tmp_path)
    minimax_m3.write_draft_config(folder, dspark_hybrid_context_fusion=True)
    with pytest.raises(ValueError, match="has dspark_hybrid_context_fusion"):
        configure(folder, speculative_config={"method": "dspark"}, **TEXT_ONLY)
