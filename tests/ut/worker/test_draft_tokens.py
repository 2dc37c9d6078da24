import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend import patches
from vllm_ascend.worker.draft_tokens import DraftTokens, without_clearing_drafts


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def draft_tokens():
    return torch.full((256, 3), 7, device="npu").as_subclass(DraftTokens)


def test_a_large_batch_is_stored_without_the_operator_of_the_ai_cpu():
    stored, expected = draft_tokens(), torch.full((256, 3), 7)
    slots = torch.randperm(256, generator=torch.Generator().manual_seed(0))[:200]
    tokens = torch.arange(600).view(200, 3)
    expected[slots] = tokens
    slots, tokens = slots.to("npu"), tokens.to("npu")
    with Operators() as seen:
        stored[slots] = tokens
    assert seen.names == ["index_copy_"]
    assert stored.tolist() == expected.tolist()
    assert type(stored[slots]) is torch.Tensor


@pytest.mark.parametrize("slots", [[5], [9, 2, 4], list(range(0, 200, 2))])
def test_any_number_of_rows_is_filled_in_a_few_launches(slots):
    stored = draft_tokens()
    with Operators() as seen:
        stored.fill_rows(slots, -1)
    assert seen.names.count("fill_") <= 3
    assert stored.tolist() == [[-1 if slot in slots else 7] * 3 for slot in range(256)]


def test_vllm_clears_each_new_slot_unless_it_is_told_not_to():
    patches.apply("no_uva")
    states = RequestState(2, 16, 16, 3, vocab_size=10, device=torch.device("npu"))
    states.draft_tokens.fill_(7)
    request = dict(prompt_len=1, all_token_ids=[1], num_computed_tokens=0, max_tokens=1)
    with without_clearing_drafts(states):
        states.add_request("kept", **request)
    states.add_request("cleared", **request)
    rows = states.draft_tokens.tolist()
    assert rows[states.req_id_to_index["kept"]] == [7] * 3
    assert rows[states.req_id_to_index["cleared"]] == [0] * 3
