"""Our PyTorch code keeps to the dtypes for which CANN has kernels on the AI cores."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_ascend.kernels.runner import torch_ops
from vllm_ascend.quantization import w4a8, w4a16

FLOATS = {torch.float16, torch.bfloat16, torch.float32}
MASKS = {torch.bool, torch.int16, torch.int32, torch.int64}  # bool goes to a logical operator.
# On A2 and A3, by each operator's op_api in ops-math. The rest go to the AI CPU.
ON_AI_CORES = {
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], MASKS),
    **dict.fromkeys(["lshift", "rshift", "bitwise_left_shift", "bitwise_right_shift"], ()),
    "constant_pad_nd": FLOATS | {torch.bool, torch.int8, torch.int32},
    "masked_fill": FLOATS | {torch.bool, torch.int8, torch.int32},
    "topk": FLOATS,
}


class FirstOperands(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if (name := function.overloadpacket.__name__.strip("_")) in ON_AI_CORES:
            self.dtypes.add((name, args[0].dtype))
        return function(*args, **kwargs or {})


def ints(*shape, dtype=torch.int32):
    return torch.ones(shape, dtype=dtype, device="npu")


def compact_sampling_mask():
    torch_ops.compact_sampling_mask(
        logits=torch.zeros(3, 21, device="npu"),
        cu_num_logits=ints(3),
        num_sampled_tokens=ints(2),
        max_num_kept=4,
        rows_per_request=1,
    )


def fill_logprob_token_ids():
    """With the dtypes of vLLM's logprob.py."""
    torch_ops.fill_logprob_token_ids(
        out_token_ids_ptr=ints(2, 5, dtype=torch.int64),
        out_token_ids_stride=5,
        out_valid_mask_ptr=ints(2, 5, dtype=torch.bool),
        out_valid_mask_stride=5,
        sampled_token_ids_ptr=ints(2, dtype=torch.int64),
        topk_indices_ptr=ints(2, 3),
        topk_indices_stride=3,
        expanded_idx_mapping_ptr=ints(2, dtype=torch.int64),
        num_per_req_token_ids_ptr=ints(4),
        per_req_token_ids_ptr=ints(4, 2),
        per_req_token_ids_stride=2,
        NUM_TOPK=3,
        PADDED_COLS=4,
    )


def convert_w4a8():
    w4a8.convert(ints(2, 32, 64, dtype=torch.int8), torch.ones(2, 64, 1, device="npu"))


def convert_w4a16():
    w4a16.convert(ints(2, 64, 8), torch.ones(2, 64, 2, device="npu"))


@pytest.mark.parametrize(
    "call", [compact_sampling_mask, fill_logprob_token_ids, convert_w4a8, convert_w4a16]
)
def test_no_operator_falls_to_the_ai_cpu(call):
    with FirstOperands() as seen:
        call()
    assert seen.dtypes
    assert [(name, dtype) for name, dtype in seen.dtypes if dtype not in ON_AI_CORES[name]] == []
