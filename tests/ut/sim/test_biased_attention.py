"""Fused attention with a bias, and its log-sum-exp."""

import pytest
import torch
import torch_npu

HEADS, HEAD_SIZE, ROWS, KEYS = 4, 64, 3, 256


def npu(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to("npu", dtype)


def arguments(**changes):
    return {
        "query": npu(2, ROWS, HEADS, HEAD_SIZE) / 8,
        "key": npu(4, 128, 2 * HEAD_SIZE),
        "value": npu(4, 128, 2 * HEAD_SIZE),
        "pse_shift": npu(2, HEADS, ROWS, KEYS),
        "block_table": torch.tensor([[0, 1], [2, 3]], dtype=torch.int32, device="npu"),
        "actual_seq_lengths_kv": [KEYS, KEYS],
        "num_heads": HEADS,
        "num_key_value_heads": 2,
        "input_layout": "BSND",
        "block_size": 128,
        "softmax_lse_flag": True,
    } | changes


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_the_output_and_its_log_sum_exp(layout):
    given = arguments()
    query = given["query"].cpu().float().transpose(1, 2)
    key, value = (
        given[name].cpu().float().view(2, KEYS, 2, -1).repeat_interleave(2, dim=2).transpose(1, 2)
        for name in ("key", "value")
    )
    scores = query @ key.mT
    if layout == "BSND":
        scores += given["pse_shift"].cpu()
    else:
        rows = given["query"].flatten(0, 1)
        given.update(query=rows, input_layout="TND", pse_shift=None, actual_seq_lengths=[3, 6])
    output, lse = torch_npu.npu_fused_infer_attention_score(**given)

    expected = (scores.softmax(-1) @ value).transpose(1, 2)
    expected_lse = scores.logsumexp(-1, keepdim=True)
    if layout == "TND":
        expected, expected_lse = expected.flatten(0, 1), expected_lse.transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(output.cpu().float(), expected, atol=0.01, rtol=0)
    torch.testing.assert_close(lse.cpu(), expected_lse)


@pytest.mark.parametrize(
    ("rule", "changes"),
    [
        ("query's dtype", lambda: dict(pse_shift=npu(2, HEADS, ROWS, KEYS, dtype=torch.float16))),
        ("covers every key", lambda: dict(pse_shift=npu(2, HEADS, ROWS, KEYS - 16))),
        (r"\(B, N, S, keys\)", lambda: dict(pse_shift=npu(1, HEADS, ROWS, KEYS))),
        ("no mask", lambda: dict(atten_mask=npu(2048, 2048) > 0)),
        ("scaled beforehand", lambda: dict(scale=0.125)),
        ("TND takes no pse_shift", lambda: dict(input_layout="TND")),
    ],
)
def test_each_rule_of_a_bias(rule, changes):
    with pytest.raises(RuntimeError, match=rule):
        torch_npu.npu_fused_infer_attention_score(**arguments(**changes()))[0].cpu()


def test_an_infinite_bias_spoils_its_row():
    given = arguments()
    given["pse_shift"][1, 2, 0, 5:6].fill_(-torch.inf)
    output, _ = torch_npu.npu_fused_infer_attention_score(**given)
    assert output.cpu().isnan().all(-1).nonzero().tolist() == [[1, 0, 2]]
