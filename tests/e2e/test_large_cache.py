"""A card with more room than one layer's attention can address."""

import pytest

from tests.support import hybrids
from tests.support.engine import Engine, greedy
from tests.support.quantiles import assert_as_close_as_transformers


def attention_elements(worker):
    layers = worker.compilation_config.static_forward_context.values()
    return [layer.kv_cache.numel() for layer in layers if hasattr(layer, "impl")]


def hand_out_the_highest_blocks(llm):
    pool = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
    pool.get_new_blocks(pool.get_num_free_blocks() - 64)


@pytest.mark.nightly
@pytest.mark.software_npu
def test_a_hybrids_cache_ends_where_its_offsets_do(checkpoints, prompts):
    target = hybrids.write(checkpoints)
    with Engine(
        target,
        env={"VLLM_ASCEND_SIM_GIB": "11"},
        dtype="bfloat16",
        kv_cache_memory_bytes=None,
        language_model_only=True,
        enforce_eager=True,
    ) as engine:
        ((elements,),) = engine.on_workers(attention_elements)
        engine.call(hand_out_the_highest_blocks)
        answers = engine.tokens(prompts, greedy(36))
    assert 0.999 * 2**32 < elements <= 2**32
    assert_as_close_as_transformers(checkpoints.models[target], prompts, answers)
