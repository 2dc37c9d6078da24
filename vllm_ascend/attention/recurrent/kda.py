"""KDA: the gated delta rule, with a decay for each channel of the key."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from typing_extensions import override
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.distributed import divide
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import a_log_weight_loader
from vllm.model_executor.layers.mamba.mamba_utils import (
    MambaStateDtypeCalculator,
    MambaStateShapeCalculator,
)
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from vllm_ascend.attention.recurrent.backend import LONG
from vllm_ascend.attention.recurrent.base import RecurrentLayer, lay_out_taps
from vllm_ascend.attention.recurrent.kernels.channel_gates import KdaInputs, channel_gates
from vllm_ascend.attention.recurrent.kernels.chunks import CHUNK, chunked_kda, scratch_bytes
from vllm_ascend.attention.recurrent.kernels.convolution import convolve_qkv
from vllm_ascend.attention.recurrent.kernels.delta_rule import recurrent_delta_rule
from vllm_ascend.attention.recurrent.kernels.gated_norm import norm_and_gate
from vllm_ascend.checkpoints import Weights

# Every rank needs all the outputs of these.
REPLICATED = ("f_a_proj", "g_a_proj")


class KdaShape(NamedTuple):
    num_heads: int
    head_dim: int
    conv_kernel_size: int
    # Whether one matrix gives the output's gate, and not two with a head's width between them.
    has_full_rank_gate: bool
    # Of the decay's log, which is then a scaled sigmoid and not a softplus.
    decay_lower_bound: float | None


class KdaLayer(RecurrentLayer):
    """A model passes its checkpoint through `load_merged` before its own loader sees it.

    vLLM's KDA layers would not do as a base. They promise to save states in mid-prefill, and they
    merge Q, K and V with the gates, which quantised checkpoints leave as floats.
    """

    def __init__(
        self, config: PreTrainedConfig, vllm_config: VllmConfig, prefix: str, shape: KdaShape
    ) -> None:
        super().__init__(config, vllm_config, prefix)
        self.shape = shape
        self.head_k_dim = self.head_v_dim = shape.head_dim
        self.conv_kernel_size = shape.conv_kernel_size
        self.max_num_seqs = vllm_config.scheduler_config.max_num_seqs
        self.max_num_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self.num_local_heads = divide(shape.num_heads, self.tp_size)
        width = shape.num_heads * shape.head_dim
        output_gate = "g_proj" if shape.has_full_rank_gate else "g_a_proj"
        self.merged_parts = {
            "in_proj_qkv": ["q_proj", "k_proj", "v_proj"],
            "in_proj_gates": [output_gate, "f_a_proj", "b_proj"],
            "conv1d": ["q_conv1d", "k_conv1d", "v_conv1d"],
        }
        if self.quant_config is not None:
            mapping = self.quant_config.packed_modules_mapping
            self.quant_config.packed_modules_mapping = mapping | self.merged_parts

        replicated_width = shape.head_dim * self.tp_size
        gate_width = width if shape.has_full_rank_gate else replicated_width
        self.in_proj_qkv = self._merged("in_proj_qkv", [width] * 3)
        self.in_proj_gates = self._merged(
            "in_proj_gates", [gate_width, replicated_width, shape.num_heads]
        )
        self.f_b_proj = self._from_low_rank("f_b_proj")
        self.g_b_proj = None if shape.has_full_rank_gate else self._from_low_rank("g_b_proj")
        self.conv1d = MergedColumnParallelLinear(
            shape.conv_kernel_size,
            [width] * 3,
            bias=False,
            params_dtype=torch.float32,
            prefix=f"{prefix}.conv1d",
        )
        self.conv1d.weight.data = self.conv1d.weight.data.unsqueeze(1)
        lay_out_taps(self.conv1d.weight)
        self.dt_bias = nn.Parameter(torch.empty(width // self.tp_size, dtype=torch.float32))
        set_weight_attrs(self.dt_bias, {"weight_loader": sharded_weight_loader(0)})
        # This loader takes the first entries of a vector that was saved with padding.
        self.A_log = nn.Parameter(torch.empty(self.num_local_heads, dtype=torch.float32))
        set_weight_attrs(self.A_log, {"weight_loader": a_log_weight_loader(0)})
        self.o_norm = RMSNorm(shape.head_dim, eps=self.layer_norm_epsilon)
        self.o_proj = RowParallelLinear(
            width,
            self.hidden_size,
            bias=False,
            quant_config=self.quant_config,
            prefix=f"{prefix}.o_proj",
        )
        vllm_config.compilation_config.static_forward_context[prefix] = self

    def _merged(self, name: str, sizes: list[int]) -> MergedColumnParallelLinear:
        return MergedColumnParallelLinear(
            self.hidden_size,
            sizes,
            bias=False,
            quant_config=self.quant_config,
            prefix=f"{self.prefix}.{name}",
        )

    def _from_low_rank(self, name: str) -> ColumnParallelLinear:
        return ColumnParallelLinear(
            self.shape.head_dim,
            self.shape.num_heads * self.shape.head_dim,
            bias=False,
            quant_config=self.quant_config,
            prefix=f"{self.prefix}.{name}",
        )

    def features(self) -> Iterator[str]:
        yield "KDA"
        yield from super().features()

    def row_width(self) -> int:
        """Projections, their convolution, the gates, the decay in fp32, output and chunks."""
        width = self.num_local_heads * self.shape.head_dim
        return (3 + 3 + 2 + 2 + 1) * width + self._chunk_row_bytes() // 2

    def workspace_bytes(self) -> int:
        """Each long request may leave a chunk nearly empty."""
        return (
            min(self.max_num_seqs, self.max_num_tokens // LONG)
            * CHUNK.value
            * self._chunk_row_bytes()
        )

    def _chunk_row_bytes(self) -> int:
        return self.num_local_heads * scratch_bytes(self.shape.head_dim, self.o_norm.weight.dtype)

    @override
    def get_state_shape(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return MambaStateShapeCalculator.kda_state_shape(
            self.tp_size,
            self.shape.num_heads,
            self.shape.head_dim,
            conv_kernel_size=self.conv_kernel_size,
            num_spec=self.num_spec,
        )

    @override
    def get_state_dtype(self) -> tuple[torch.dtype, torch.dtype]:
        return MambaStateDtypeCalculator.kda_state_dtype(
            self.model_config.dtype,
            self.cache_config.mamba_cache_dtype,
            self.cache_config.mamba_ssm_cache_dtype,
        )

    def forward(self, hidden_states: Tensor, positions: Tensor | None = None) -> Tensor:
        qkv = self.in_proj_qkv(hidden_states)[0]
        gates = self.in_proj_gates(hidden_states)[0]
        gate, f_a, b = gates.split(self.in_proj_gates.output_partition_sizes, dim=1)
        if self.g_b_proj is not None:
            gate = self.g_b_proj(gate)[0]
        f = self.f_b_proj(f_a)[0]
        log_decay, beta = channel_gates(
            f, b, self.A_log, self.dt_bias, self.shape.decay_lower_bound
        )
        output = qkv.new_empty(log_decay.shape)
        self._attend(qkv, log_decay, beta, gate.view_as(output), output)
        return self.o_proj(output.flatten(1))[0]

    @eager_break_during_capture
    def _attend(
        self, qkv: Tensor, log_decay: Tensor, beta: Tensor, gate: Tensor, output: Tensor
    ) -> None:
        metadata, (conv_state, ssm_state) = self._step(qkv)
        steps, block_table = metadata.steps, metadata.block_table
        query, key, value = convolve_qkv(
            qkv,
            conv_weight=self.conv1d.weight[:, 0].T,
            conv_state=conv_state,
            steps=steps,
            block_table=block_table,
            num_v_heads=self.num_local_heads,
            head_dim=self.shape.head_dim,
        )
        inputs = KdaInputs(query, key, value, log_decay, beta)
        short_steps = steps
        if long := metadata.long_requests:
            chunked_kda(inputs, metadata.chunks, ssm_state, steps[long], block_table[long], output)
            short_steps = steps[: long.start]
        if len(short_steps):
            recurrent_delta_rule(inputs, ssm_state, short_steps, block_table, output)
        norm = self.o_norm
        norm_and_gate(output, gate, norm.weight, norm.variance_epsilon, silu=False, steps=steps)


def load_merged(model: nn.Module, weights: Weights, loaded: set[str]) -> Weights:
    """Loads the parts of the KDA layers' merged matrices, and passes on every other tensor.

    It adds the names of the parameters that it fills to `loaded`.
    """
    places = {
        f"{path}.{part}": (layer, f"{path}.{merged}", shard_id)
        for path, layer in model.named_modules()
        if isinstance(layer, KdaLayer)
        for merged, parts in layer.merged_parts.items()
        for shard_id, part in enumerate(parts)
    }
    for name, weight in weights:
        part, _, last = name.rpartition(".")
        if part not in places:
            yield name, weight
            continue
        layer, merged, shard_id = places[part]
        if part.endswith(REPLICATED) and weight.shape[:1] == (layer.shape.head_dim,):
            weight = torch.cat([weight] * layer.tp_size)  # Each rank then cuts out one copy.
        parameter = model.get_parameter(f"{merged}.{last}")
        if weight.ndim == 2 and parameter.ndim == 3:  # Some savers drop a convolution's unit axis.
            weight = weight[:, None]
        parameter.weight_loader(parameter, weight, shard_id)
        loaded.add(f"{merged}.{last}")
