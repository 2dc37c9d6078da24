"""The kernels that lay out a step: cache slots, a draft's rows and n-gram matches."""

from types import SimpleNamespace

import torch
from torch import int32
from vllm.v1.worker.gpu import block_table
from vllm.v1.worker.gpu.input_batch import InputBuffers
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
    table, result, yes = npu(TABLE), npu([[7] * 2000]), npu([True])
    block_table._compute_slot_mappings_kernel[1, len(SPANS) + 1](
        2000, npu([0, 1, 2]), npu(STARTS, int32), npu(POSITIONS),
        npu([table.data_ptr()], torch.uint64), npu([8]), npu([BLOCK_SIZE], int32), yes, yes,
        result, 2000, 0, CP_SIZE=1, CP_INTERLEAVE=1, PAD_ID=-1, TRITON_BLOCK_SIZE=1024,
    )  # fmt: skip
    expected = [slot for request, span in enumerate(SPANS) for slot in slots(request, span)]
    yield result[0], expected + [-1] * (2000 - len(expected))


@probe("Kernel: a DFlash draft's rows")
def draft_inputs() -> Pairs:
    rejected, anchors, mask, rows = [2, 0, 4], [11, 22, 33], 9, 5
    batch = SimpleNamespace(
        num_reqs=3,
        num_scheduled_tokens=torch.tensor(STARTS).diff().numpy(),
        positions=npu(POSITIONS),
        query_start_loc=npu(STARTS, int32),
        idx_mapping=npu([0, 1, 2]),
    )
    buffers = InputBuffers(3, 512, torch.device("npu"))
    outputs = [npu([7] * size) for size in (512, 512, 512, 12, 12, 12)]
    sampling = [npu([0.0] * 3), npu([0] * 3)]
    speculator.prepare_dflash_inputs(
        buffers, *outputs, *sampling, batch, npu([1] * 3, int32), npu(rejected, int32),
        npu(anchors), npu([[0] * 3], int32), *sampling, npu(TABLE), BLOCK_SIZE, BLOCK_SIZE,
        0, 1, 1, mask, rows, rows - 1, 3, 512, 1024,
    )  # fmt: skip
    query_slots, _, context_slots, sample_rows, *_ = outputs
    for request, span in enumerate(SPANS):
        kept = span[: len(span) - rejected[request]]
        block = range(kept.stop, kept.stop + rows)
        mine = slice(request * rows, (request + 1) * rows)
        context = context_slots[STARTS[request] : STARTS[request + 1]]
        yield context, slots(request, kept) + [-1] * rejected[request]
        yield query_slots[mine], slots(request, block)
        yield buffers.input_ids[mine], [anchors[request]] + [mask] * (rows - 1)
        yield buffers.positions[mine], list(block)
        yield buffers.seq_lens[request], block.stop
    yield sample_rows, [row for row in range(3 * rows) if row % rows]


@probe("Kernel: n-gram matches")
def ngram_scan() -> Pairs:
    history, scores = torch.arange(100, dtype=int32), npu([[7] * 4])
    history[40:43], history[70:72] = history[97:], history[98:]
    ngram._ngram_scan_kernel[1, 4](
        npu(history), 100, npu([0]), npu([100], int32), npu([1], int32), scores, 4, 100, 2, 4, 4, 32
    )
    # Each tile of 32 scores its best match by length, then by start.
    yield scores[0], [0, 3 * 101 + 41, 2 * 101 + 71, 0]
