"""The delta rule's work against that of vLLM's recurrent kernel, at Qwen3.5-27B's sizes."""

import torch
from vllm.third_party.flash_linear_attention.ops import fused_sigmoid_gating_delta_rule_update

from tools.kernel_check import work
from tools.kernel_check.hybrids import SIZE
from vllm_ascend.attention.recurrent.kernels.convolution import DeltaInputs
from vllm_ascend.attention.recurrent.kernels.delta_rule import recurrent_delta_rule
from vllm_ascend.attention.recurrent.kernels.steps import QUERY_LEN, new_steps

# One key head with its value heads: all sixteen do the same.
RATIO = 3
ROWS = (1, 4, 16)


def measure(rows: int) -> tuple[work.Work, work.Work]:
    """vLLM's and ours, for one request that verifies `rows` rows. They must agree on the states."""
    torch.manual_seed(0)
    query, key = torch.nn.functional.normalize(torch.randn(2, rows, 1, SIZE), dim=-1).bfloat16()
    value = torch.randn(rows, RATIO, SIZE).bfloat16()
    a, b = torch.randn(2, rows, RATIO).bfloat16()
    pages = torch.randn(rows + 1, RATIO, SIZE, SIZE)
    block_table = torch.arange(1, rows + 1).int()[None]

    def theirs() -> torch.Tensor:
        return fused_sigmoid_gating_delta_rule_update(
            A_log=torch.zeros(RATIO),
            a=a,
            b=b,
            dt_bias=torch.zeros(RATIO),
            q=query[None],
            k=key[None],
            v=value[None],
            initial_state=pages.clone(),
            cu_seqlens=torch.tensor([0, rows]).int(),
            ssm_state_indices=block_table,
            num_accepted_tokens=torch.ones(1).int(),
        )[1]

    def ours() -> torch.Tensor:
        log_decay = -torch.nn.functional.softplus(a.float())
        states = pages.clone()
        gates = torch.stack([log_decay, log_decay.exp(), b.float().sigmoid()])
        steps = new_steps(1, states.device)
        steps[0, QUERY_LEN.value] = rows  # Every row is scored, and it resumes from slot 0.
        recurrent_delta_rule(
            DeltaInputs(query, key, value, gates),
            states,
            steps,
            block_table,
            torch.empty_like(value),
        )
        return states

    their_work, expected = work.measure(theirs)
    our_work, states = work.measure(ours)
    torch.testing.assert_close(states, expected, rtol=0, atol=1e-3)
    return their_work, our_work


def compare() -> None:
    counts = ("elements", "vector ops", "bytes")
    print(f"\nThe delta rule, for each row and {RATIO} value heads: vLLM's kernel, ours, ratio.\n")
    print("Rows" + "".join(f"{name:>31}" for name in counts) + "  Of a read and a write a row")
    for rows in ROWS:
        theirs, ours = measure(rows)
        line = f"{rows:4}"
        for count in counts:
            ratio = ours.total(count) / theirs.total(count)
            line += f"{theirs.total(count) // rows:13,}{ours.total(count) // rows:12,}{ratio:6.2f}"
        read_and_write = 2 * rows * RATIO * SIZE * SIZE * torch.float32.itemsize
        print(f"{line}{ours.total('bytes') / read_and_write:8.3f}", flush=True)
