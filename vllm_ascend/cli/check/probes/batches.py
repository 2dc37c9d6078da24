"""The kernels that lay out a step: cache slots, a draft's rows and n-gram matches."""

from types import SimpleNamespace
from typing import cast

import torch
from torch import int32
from vllm.v1.worker.gpu import block_table
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.spec_decode.dflash import speculator
from vllm.v1.worker.gpu.spec_decode.ngram import speculator as ngram

from vllm_ascend.cli.check.probes.base import Pairs, npu, probe
from vllm_ascend.device.chips import BLOCK_SIZE

SPANS = [range(126, 131), range(0, 300), range(700, 705)]  # Each request's positions.
STARTS = [0, 5, 305, 310]
POSITIONS = [position for span in SPANS for position in span]
# Slots reach past 2**24, where the card's vector division stops being exact.
TABLE = (140_000 + 7 * torch.arange(24)).view(3, 8).int()


def slots(request: int, positions: range) -> list[int]:
    row = TABLE[request].tolist()
    return [row[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in positions]


@probe("Kernel: cache slots")
def slot_mapping() -> Pairs:
    table = npu(TABLE)
    result = npu([[7] * 2000])
    block_table._compute_slot_mappings_kernel[1, len(SPANS) + 1](
        2000,  # max_num_tokens
        npu([0, 1, 2]),  # idx_mapping
        npu(STARTS, int32),
        npu(POSITIONS),
        npu([table.data_ptr()], torch.uint64),
        npu([8]),  # block_table_strides
        npu([BLOCK_SIZE], int32),
        npu([True]),  # slot_mapping_enabled
        npu([True]),  # dcp_sharded
        result,
        2000,  # slot_mappings_stride
        0,  # cp_rank
        CP_SIZE=1,
        CP_INTERLEAVE=1,
        PAD_ID=-1,
        TRITON_BLOCK_SIZE=1024,
    )
    expected = [slot for request, span in enumerate(SPANS) for slot in slots(request, span)]
    yield result[0], expected + [-1] * (2000 - len(expected))


@probe("Kernel: a DFlash draft's rows")
def draft_inputs() -> Pairs:
    rejected = [2, 0, 4]
    anchors = [11, 22, 33]
    mask_token = 9
    rows = 5
    batch = SimpleNamespace(
        num_reqs=3,
        num_scheduled_tokens=torch.tensor(STARTS).diff().numpy(),
        positions=npu(POSITIONS),
        query_start_loc=npu(STARTS, int32),
        idx_mapping=npu([0, 1, 2]),
    )
    buffers = InputBuffers(3, 512, torch.device("npu"))
    query_slots, context_positions, context_slots = (npu([7] * 512) for _ in range(3))
    sample_rows, sample_positions, sample_requests = (npu([7] * 12) for _ in range(3))
    temperature = npu([0.0] * 3)
    seeds = npu([0] * 3)
    speculator.prepare_dflash_inputs(
        input_buffers=buffers,
        query_slot_mapping=query_slots,
        context_positions=context_positions,
        context_slot_mapping=context_slots,
        sample_indices=sample_rows,
        sample_pos=sample_positions,
        sample_idx_mapping=sample_requests,
        temperature=temperature,
        seeds=seeds,
        input_batch=cast(InputBatch, batch),
        num_sampled=npu([1] * 3, int32),
        num_rejected=npu(rejected, int32),
        last_sampled=npu(anchors),
        next_prefill_tokens=npu([[0] * 3], int32),
        input_temperature=temperature,
        input_seeds=seeds,
        block_table=npu(TABLE),
        block_size=BLOCK_SIZE,
        block_stride=BLOCK_SIZE,
        cp_rank=0,
        cp_size=1,
        cp_interleave=1,
        parallel_drafting_token_id=mask_token,
        num_query_per_req=rows,
        num_speculative_steps=rows - 1,
        max_num_reqs=3,
        max_num_tokens=512,
        max_model_len=1024,
    )
    for request, span in enumerate(SPANS):
        kept = span[: len(span) - rejected[request]]
        block = range(kept.stop, kept.stop + rows)
        mine = slice(request * rows, (request + 1) * rows)
        context = context_slots[STARTS[request] : STARTS[request + 1]]
        yield context, slots(request, kept) + [-1] * rejected[request]
        yield query_slots[mine], slots(request, block)
        yield buffers.input_ids[mine], [anchors[request]] + [mask_token] * (rows - 1)
        yield buffers.positions[mine], list(block)
        yield buffers.seq_lens[request], block.stop
    yield sample_rows, [row for row in range(3 * rows) if row % rows]


@probe("Kernel: n-gram matches")
def ngram_scan() -> Pairs:
    history = torch.arange(100, dtype=int32)
    scores = npu([[7] * 4])
    history[40:43] = history[97:]
    history[70:72] = history[98:]
    ngram._ngram_scan_kernel[1, 4](
        npu(history),
        100,  # token_ids_stride
        npu([0]),  # idx_mapping
        npu([100], int32),  # total_len
        npu([1], int32),  # num_sampled
        scores,
        4,  # scratch_stride
        100,  # max_model_len
        2,  # MIN_N
        4,  # MAX_N
        4,  # MAX_N_PO2
        32,  # BLOCK_L
    )
    # Each tile of 32 scores its best match by length, then by start.
    yield scores[0], [0, 3 * 101 + 41, 2 * 101 + 71, 0]
