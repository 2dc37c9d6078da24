"""The decoder layer, which the target and the MTP modules share. Names follow the checkpoint."""

import torch
from torch import Tensor, nn
from transformers import InklingTextConfig
from vllm.distributed import (
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_gather,
    tensor_model_parallel_reduce_scatter,
)
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from vllm_ascend.attention.biased.layer import BiasedAttention, ConvolutionHistory, Stream
from vllm_ascend.attention.biased.limits import TAPS


class Taps(nn.Module):
    """This rank's channels of a convolution. transformers keeps them in fp32 too."""

    def __init__(self, width: int) -> None:
        super().__init__()
        weight = torch.empty(TAPS, width, dtype=torch.float32)
        self.weight = nn.Parameter(weight, requires_grad=False)
        set_weight_attrs(self.weight, {"weight_loader": sharded_weight_loader(1)})


class InklingAttention(nn.Module):
    def __init__(self, config: InklingTextConfig, is_window: bool, prefix: str) -> None:
        super().__init__()
        tp_size = get_tensor_model_parallel_world_size()
        num_heads = config.swa_num_attention_heads if is_window else config.num_attention_heads
        extent = config.sliding_window_size if is_window else config.rel_extent
        head_size = config.head_dim
        kv_width = config.num_key_value_heads * head_size
        self.qkvr = MergedColumnParallelLinear(
            config.hidden_size,
            [num_heads * head_size, kv_width, kv_width, num_heads * config.d_rel],
            bias=False,
            return_bias=False,
            prefix=f"{prefix}.qkvr",
        )
        self.wo_ud = RowParallelLinear(
            num_heads * head_size,
            config.hidden_size,
            bias=False,
            reduce_results=False,
            return_bias=False,
            prefix=f"{prefix}.wo_ud",
        )
        self.q_norm = RMSNorm(head_size, config.rms_norm_eps)
        self.k_norm = RMSNorm(head_size, config.rms_norm_eps)
        self.k_sconv = Taps(kv_width // tp_size)
        self.v_sconv = Taps(kv_width // tp_size)
        self.bias_table = nn.Parameter(torch.empty(config.d_rel, extent), requires_grad=False)
        self.attn = BiasedAttention(
            num_heads=num_heads // tp_size,
            num_kv_heads=config.num_key_value_heads // tp_size,
            head_size=head_size,
            extent=extent,
            is_window=is_window,
            prefix=f"{prefix}.attn",
        )

    def forward(
        self, hidden_states: Tensor, history: ConvolutionHistory, log_scaling: Tensor | None
    ) -> Tensor:
        """Returns this rank's share of the sum."""
        parts = self.qkvr(hidden_states).split(self.qkvr.output_partition_sizes, dim=1)
        query, key, value, relative = parts
        self.attn.store(history, key, value, self.k_sconv.weight, self.v_sconv.weight, self.k_norm)

        by_head = self.attn.num_heads, -1
        query = self.q_norm(query.unflatten(1, by_head).contiguous())
        query /= query.shape[2]  # Not by its root, since queries and keys are normalised.
        relative = relative.unflatten(1, by_head).contiguous()
        if log_scaling is not None and not self.attn.is_window:
            query *= log_scaling
            relative = (relative * log_scaling).to(query.dtype)
        return self.wo_ud(self.attn(query, relative, self.bias_table).flatten(1))


class InklingDecoderLayer(nn.Module):
    """`mlp` returns this rank's share of the sum, as attention does."""

    def __init__(
        self, config: InklingTextConfig, is_window: bool, mlp: nn.Module, prefix: str
    ) -> None:
        super().__init__()
        tp_size = get_tensor_model_parallel_world_size()
        hidden_width = config.hidden_size // tp_size
        self.attn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attn = InklingAttention(config, is_window, f"{prefix}.attn")
        self.attn_sconv = Taps(hidden_width)
        self.mlp_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp
        self.mlp_sconv = Taps(hidden_width)
        self.history = ConvolutionHistory(
            num_kv_heads=config.num_key_value_heads // tp_size,
            head_size=config.head_dim,
            hidden_width=hidden_width,
            prefix=f"{prefix}.history",
        )

    def forward(
        self, hidden_states: Tensor, residual: Tensor | None, log_scaling: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if residual is None:
            residual = hidden_states
            hidden_states = self.attn_norm(hidden_states)
        else:
            hidden_states, residual = self.attn_norm(hidden_states, residual)
        share = self.attn(hidden_states, self.history, log_scaling)
        hidden_states = self._convolve_sum(Stream.ATTENTION_OUTPUT, share, self.attn_sconv)
        hidden_states, residual = self.mlp_norm(hidden_states, residual)
        share = self.mlp(hidden_states)
        return self._convolve_sum(Stream.MLP_OUTPUT, share, self.mlp_sconv), residual

    def _convolve_sum(self, stream: Stream, share: Tensor, taps: Taps) -> Tensor:
        """Each rank convolves its own channels, so that no two keep the same history."""
        x = tensor_model_parallel_reduce_scatter(share, dim=-1)
        output = torch.empty_like(x)
        self.history.convolve(stream, x, taps.weight, output)
        return tensor_model_parallel_all_gather(output, dim=-1)
