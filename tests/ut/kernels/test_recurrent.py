"""The gated delta kernels against a plain loop, over random batches."""

import random

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule
from vllm.triton_utils import dispatcher

from vllm_ascend.attention.recurrent.kernels.convolution import DeltaInputs
from vllm_ascend.cli.check.probes.recurrent import DeltaLayer, Turn, delta_rule


@pytest.fixture(autouse=True)
def on_an_npu(device):
    if device != "npu":
        pytest.skip("the probes' layer is written for an NPU")


def random_turn(chance, request, slots):
    if chance.random() < 0.3:  # A prefill chunk, of which one row is scored.
        return Turn(request, chance.choice([1, 2, 3, slots, slots + 1, 20]))
    rows = chance.randint(1, slots)  # A verification, even of a request with no context yet.
    return Turn(request, rows, rows, chance.randint(1, rows))


@pytest.mark.parametrize(
    "shape",
    [
        dict(key_heads=3, ratio=3, size=16, slots=4),
        dict(key_heads=10, ratio=2, size=16, slots=18, interleaved=True),
        dict(key_heads=1, ratio=1, size=64, slots=1),
    ],
    ids=["Qwen3.5", "Qwen3-Next", "no drafts"],
)
def test_any_acceptance_padding_and_reuse_of_slots(shape):
    chance = random.Random(0)
    layer = DeltaLayer(**shape, dtype=torch.float32, requests=4)
    for _ in range(40):
        requests = chance.sample(range(4), chance.randint(1, 4))
        for request in requests:
            if chance.random() < 0.25:  # It has ended, and a new one takes its stale slots.
                layer.kept[request].clear()
        turns = [random_turn(chance, request, layer.slots) for request in requests]
        result, expected = layer.step(turns, padding=chance.choice([0, 0, 1, 3]))
        torch.testing.assert_close(result.cpu(), expected, rtol=1e-3, atol=1e-3)
    assert layer.states[0].isnan().all() and layer.history[0].isnan().all()  # The null block.


def test_a_long_prefill_is_shared_out_and_then_resumed():
    layer = DeltaLayer(key_heads=3, ratio=3, size=16, slots=4, dtype=torch.float32)
    for turns in [Turn(0, 5)], [Turn(1, 66), Turn(0, 600)], [Turn(0, 4, 4, 2), Turn(1, 1)]:
        result, expected = layer.step(turns)
        torch.testing.assert_close(result.cpu(), expected, rtol=1e-3, atol=1e-3)


def test_a_dummy_batch_leaves_the_null_block_alone():
    layer = DeltaLayer(key_heads=3, ratio=3, size=16, slots=4, dtype=torch.float32)
    layer.table.zero_()
    result, expected = layer.step([Turn(0, 4, 4), Turn(1, 9, 9)])
    torch.testing.assert_close(result.cpu(), expected, rtol=1e-3, atol=1e-3)
    assert layer.states.isnan().all() and layer.history.isnan().all()


def test_the_plain_loop_is_transformers():
    query, key, value = torch.nn.functional.normalize(torch.randn(3, 9, 2, 16), dim=-1)
    gates = torch.rand(3, 9, 2)
    state = torch.randn(2, 16, 16)
    gates[0] *= -1
    output, last = delta_rule(DeltaInputs(query, key, value, gates), state)
    expected = torch_recurrent_gated_delta_rule(
        query[None],
        key[None],
        value[None],
        g=gates[None, 0],
        beta=gates[None, 2],
        initial_state=state.mT[None],
        output_final_state=True,
    )
    torch.testing.assert_close((output[None], last.mT[None]), expected)


def test_state_columns_are_vllms(device):
    ours = "vllm.v1.worker.mamba_utils.preprocess_mamba_align_fused_kernel"
    slots = torch.randperm(300)[:280].where(torch.rand(280) > 0.1, -1)
    counts = [torch.randint(*span, (300,)).int() for span in [(-1, 3), (0, 400), (1, 5)]]
    starts = torch.randint(1, 40, (281,)).cumsum(0).int()
    results = []
    for kernel in dispatcher._registry[ours]:
        columns, computed, accepted = (each.to(device) for each in counts)
        sources, offsets = torch.zeros(2, 300, dtype=torch.int32, device=device)
        kernel[(2,)](
            idx_mapping_ptr=slots.to(device),
            state_idx_ptr=columns,
            num_computed_tokens_ptr=computed,
            query_start_loc_ptr=starts.to(device),
            num_accepted_tokens_ptr=accepted,
            src_col_ptr=sources,
            src_off_ptr=offsets,
            num_reqs=280,
            BLOCK_SIZE=256,
            MAMBA_BLOCK_SIZE=128,
        )
        results.append([each.cpu() for each in (columns, accepted, sources, offsets)])
    torch.testing.assert_close(*results)
