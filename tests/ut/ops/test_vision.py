"""The probes hold the tower's operators to PyTorch's. These show how its attention is called."""

import pytest
import torch
import torch_npu

from vllm_ascend.cli.check import probes
from vllm_ascend.ops import vision
from vllm_ascend.sim import trace

pytestmark = pytest.mark.software_npu


def test_many_patches_take_a_few_heads_at_a_time(monkeypatch):
    monkeypatch.setattr(vision, "CALL_SIZE", 5 * 436)
    with trace.record() as events:
        assert probes.run("Tower: attention, head size 72").status == "ok"
    assert [event.name for event in events].count("fused_infer_attention_score") == 4


@pytest.mark.parametrize(
    ("size", "kv_lengths", "rule"),
    [(72, [4, 12], "head size is 64, 128 or 192"), (128, [4, 8], "the last KV length")],
)
def test_attention_without_pages_keeps_the_vendors_rules(size, kv_lengths, rule):
    x = torch.zeros(12, 2, size, dtype=torch.bfloat16, device="npu")
    lengths = dict(actual_seq_lengths=[4, 12], actual_seq_lengths_kv=kv_lengths)
    with pytest.raises(RuntimeError, match=rule):
        torch_npu.npu_fused_infer_attention_score(
            x, x, x, num_heads=2, num_key_value_heads=2, input_layout="TND", **lengths
        )
