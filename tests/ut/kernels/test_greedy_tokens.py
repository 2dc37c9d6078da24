import pytest
import torch

from vllm_ascend.kernels.runner.greedy_tokens import greedy_tokens


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("vocab", [64, 320, 32_000])
def test_the_first_likeliest_token_that_is_a_number(device, dtype, vocab):
    logits = torch.randn(7, 2, vocab).to(dtype)
    rows = logits[:, 1]  # Strided, as a position of DSpark's block is.
    rows[1] = -rows[1].abs()
    rows[2, [9, vocab - 1]] = 50
    rows[3, -1] = 50
    rows[4], rows[5], rows[6, [5, -1]] = -torch.inf, torch.nan, torch.nan
    rows[6, 7] = 50
    tokens = greedy_tokens(logits.to(device)[:, 1]).cpu()
    assert tokens.tolist() == rows.where(rows == rows, -torch.inf).argmax(-1).tolist()
