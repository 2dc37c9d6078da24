"""Qwen's gated delta layer: vLLM's weights and states, around three kernels of ours."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from typing_extensions import override
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from vllm_ascend.attention.recurrent import prefill
from vllm_ascend.attention.recurrent.backend import LONG
from vllm_ascend.attention.recurrent.base import RecurrentLayer, lay_out_taps
from vllm_ascend.attention.recurrent.kernels.convolution import convolve
from vllm_ascend.attention.recurrent.kernels.delta_rule import recurrent_delta_rule
from vllm_ascend.attention.recurrent.kernels.gated_norm import norm_and_gate


@QwenGatedDeltaNetAttention.register_oot
class AscendGatedDeltaNet(RecurrentLayer, QwenGatedDeltaNetAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.key_heads = self.num_k_heads // self.tp_size
        self.value_heads = len(self.A_log)
        self.max_num_seqs = self.vllm_config.scheduler_config.max_num_seqs
        lay_out_taps(self.conv1d.weight)

    def features(self) -> Iterator[str]:
        yield "gated delta nets"
        yield from super().features()
        if self.activation not in ("silu", "swish"):
            yield f"{self.activation} after a convolution"
        if self.beta_scale != 1:
            yield "linear_allow_neg_eigval"

    def workspace_bytes(self) -> int:
        return prefill.workspace_bytes(self.value_heads, self.head_v_dim)

    def row_width(self) -> int:
        """Values held at once for each row: projections, inputs, two outputs, and states."""
        values = self.value_heads * self.head_v_dim
        # A long prefill has its first state, its last, and one in fp32 in the operator's workspace.
        states = (1 + 1 + 2) * values * self.head_k_dim
        return 2 * len(self.conv1d.weight) + 3 * values + states // LONG

    @override
    def forward(self, hidden_states: Tensor) -> Tensor:
        qkvz = self.in_proj_qkvz(hidden_states)[0]
        ba = self.in_proj_ba(hidden_states)[0]
        output = qkvz.new_empty(len(qkvz), self.value_heads, self.head_v_dim)
        self._attend(qkvz, ba, output)
        return self.out_proj(output.flatten(1))[0]

    @eager_break_during_capture
    def _attend(self, qkvz: Tensor, ba: Tensor, output: Tensor) -> None:
        metadata, (conv_state, ssm_state) = self._step(qkvz)
        interleaved = self.gqa_interleaved_layout
        inputs = convolve(
            qkvz,
            ba,
            conv_weight=self.conv1d.weight[:, 0].T,
            a_log=self.A_log,
            dt_bias=self.dt_bias,
            conv_state=conv_state,
            steps=metadata.steps,
            block_table=metadata.block_table,
            interleaved=interleaved,
        )
        short_steps = metadata.steps
        if metadata.long_requests and prefill.has_operator(
            self.key_heads, self.value_heads, self.head_v_dim, qkvz.dtype
        ):
            prefill.prefill(inputs, ssm_state, metadata, output)
            short_steps = metadata.steps[: metadata.long_requests.start]
        if len(short_steps):
            recurrent_delta_rule(inputs, ssm_state, short_steps, metadata.block_table, output)

        # z ends each key head's part of an interleaved row, and otherwise the whole row.
        num_groups = self.key_heads if interleaved else 1
        z_size = output[0].numel() // num_groups
        z = qkvz.unflatten(1, (num_groups, -1))[..., -z_size:]
        if not interleaved:
            z = z.view_as(output)
        norm_and_gate(
            output,
            z,
            self.norm.weight,
            self.norm.eps,
            silu=self.norm.activation == "silu",
            steps=metadata.steps,
        )
