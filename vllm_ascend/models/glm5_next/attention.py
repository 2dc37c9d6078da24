"""GLM-5.3-Flash's two layers of attention. Neither has a rotary part."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Glm5NextTextConfig
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import divide, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.utils import refill_derived

from vllm_ascend.attention.cache_dtype import INT8
from vllm_ascend.attention.kind import AscendLayer
from vllm_ascend.attention.latent.base import per_head
from vllm_ascend.attention.latent.limits import LATENT_SIZE
from vllm_ascend.attention.pooled.int8 import Int8PooledAttention
from vllm_ascend.attention.pooled.kernels.pooling import SoftmaxPooling
from vllm_ascend.attention.pooled.layer import PooledAttention
from vllm_ascend.attention.recurrent.kda import KdaLayer, KdaShape

INDEX_NORM_EPS = 1e-6  # transformers and vLLM give the index keys this, whatever rms_norm_eps is.


class GlmKda(KdaLayer):
    def __init__(self, config: Glm5NextTextConfig, vllm_config: VllmConfig, prefix: str) -> None:
        shape = KdaShape(
            num_heads=config.linear_num_heads,
            head_dim=config.linear_head_dim,
            conv_kernel_size=config.linear_conv_kernel_dim,
            has_full_rank_gate=False,
            decay_lower_bound=config.linear_lower_bound,
        )
        super().__init__(config, vllm_config, prefix, shape)


class GlmIndexer(nn.Module):
    """The indexer's projections, which every rank holds whole. `PooledAttention` does the rest."""

    joined_weight: Tensor  # The three matrices that read the hidden states.

    def __init__(
        self, config: Glm5NextTextConfig, quant_config: QuantizationConfig | None, prefix: str
    ) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.head_dim = config.index_head_dim
        self.wq_b = ReplicatedLinear(
            config.q_lora_rank,
            config.index_n_heads * self.head_dim,
            bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.wq_b",
        )
        self.wk = ReplicatedLinear(hidden_size, self.head_dim, bias=False, prefix=f"{prefix}.wk")
        self.weights_proj = ReplicatedLinear(
            hidden_size, config.index_n_heads, bias=False, prefix=f"{prefix}.weights_proj"
        )
        self.k_norm = nn.LayerNorm(self.head_dim, eps=INDEX_NORM_EPS)
        self.index_kpool_compress_gate = nn.Parameter(torch.empty(self.head_dim, hidden_size))
        self.index_kpool_compress_ape = nn.Parameter(
            torch.empty(config.index_kpool, self.head_dim, dtype=torch.float32)
        )

    def process_weights_after_loading(self) -> None:
        parts = self.wk.weight, self.index_kpool_compress_gate, self.weights_proj.weight
        refill_derived(self, "joined_weight", torch.cat(parts).detach())

    def states_and_weights(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's key beside its gates, and the weights of its heads.

        The model's scales are left out: they are positive, and only the order counts.
        """
        projected = F.linear(hidden_states, self.joined_weight)
        key = projected[:, : self.head_dim]
        key.copy_(self.k_norm(key))
        states, weights = projected.tensor_split([2 * self.head_dim], dim=1)
        return states, weights

    def query(self, q_c: Tensor) -> Tensor:
        return self.wq_b(q_c)[0].unflatten(1, (-1, self.head_dim))


class GlmSparseAttention(AscendLayer, nn.Module):
    """Latent attention in its absorbed form, for prompts too: a row reads few keys."""

    key_up: Tensor  # W_UK, as (padded heads, qk_nope_head_dim, the operator's query size).
    value_up: Tensor  # W_UV, as (heads, latent size, v_head_dim).

    def __init__(
        self,
        config: Glm5NextTextConfig,
        quant_config: QuantizationConfig | None,
        prefix: str,
        **unused: Any,  # vLLM's decoder layer repeats the configuration's sizes.
    ) -> None:
        super().__init__()
        self.config = config
        total_heads = config.num_attention_heads
        self.num_heads = divide(total_heads, get_tensor_model_parallel_world_size())
        self.fused_qkv_a_proj = MergedColumnParallelLinear(
            config.hidden_size,
            [config.q_lora_rank, config.kv_lora_rank],
            bias=config.attention_bias,
            quant_config=quant_config,
            prefix=f"{prefix}.fused_qkv_a_proj",
            disable_tp=True,
        )
        self.q_a_layernorm = RMSNorm(config.q_lora_rank, eps=config.rms_norm_eps)
        self.kv_a_layernorm = RMSNorm(config.kv_lora_rank, eps=config.rms_norm_eps)
        self.q_b_proj = ColumnParallelLinear(
            config.q_lora_rank,
            total_heads * config.qk_nope_head_dim,
            bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.q_b_proj",
        )
        self.kv_b_proj = ColumnParallelLinear(
            config.kv_lora_rank,
            total_heads * (config.qk_nope_head_dim + config.v_head_dim),
            bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.kv_b_proj",
        )
        self.kv_b_proj.is_mla_kv_b_proj = True  # As vLLM marks those that are absorbed.
        self.o_proj = RowParallelLinear(
            total_heads * config.v_head_dim,
            config.hidden_size,
            bias=config.attention_bias,
            quant_config=quant_config,
            prefix=f"{prefix}.o_proj",
        )
        self.indexer = GlmIndexer(config, quant_config, f"{prefix}.indexer")
        is_int8 = get_current_vllm_config().cache_config.cache_dtype == INT8
        attention_class = Int8PooledAttention if is_int8 else PooledAttention
        # vLLM's MTP model looks for `skip_topk` and `topk_indices_buffer` under this name.
        self.mla_attn = attention_class(
            f"{prefix}.attn", num_heads=self.num_heads, scale=config.qk_nope_head_dim**-0.5
        )

    def process_weights_after_loading(self) -> None:
        weight = get_and_maybe_dequant_weights(self.kv_b_proj, self.kv_a_layernorm.weight.dtype)
        by_head = weight.detach().unflatten(0, (self.num_heads, -1))
        w_uk, w_uv = by_head.tensor_split([self.config.qk_nope_head_dim], dim=1)
        w_uk = F.pad(w_uk, (0, self.mla_attn.query_size - LATENT_SIZE))
        refill_derived(self, "key_up", self._with_padded_heads(w_uk, dim=0).contiguous())
        refill_derived(self, "value_up", w_uv.transpose(1, 2).contiguous())

    def _with_padded_heads(self, tensor: Tensor, dim: int) -> Tensor:
        missing = self.mla_attn.padded_heads - self.num_heads
        later_dims = tensor.dim() - 1 - dim
        return F.pad(tensor, (0, 0) * later_dims + (0, missing)) if missing else tensor

    def features(self) -> Iterator[str]:
        if self.config.kv_lora_rank != LATENT_SIZE:
            yield f"a latent of {self.config.kv_lora_rank} values"
        if self.config.qk_nope_head_dim % 16 or self.config.v_head_dim % 16:
            yield "latent heads that 16 does not divide"

    def row_width(self) -> int:
        """Beside its own, the layer's input and the streams are alive."""
        config = self.config
        heads = self.mla_attn.padded_heads * (config.qk_nope_head_dim + config.v_head_dim)
        return self.mla_attn.row_width() + heads + (1 + config.hc_mult) * config.hidden_size

    def workspace_bytes(self) -> int:
        return self.mla_attn.workspace_bytes()

    def forward(self, hidden_states: Tensor, positions: Tensor) -> Tensor:
        compressed = self.fused_qkv_a_proj(hidden_states)[0]
        q_c, kv_c = compressed.tensor_split([self.config.q_lora_rank], dim=1)
        q_c = self.q_a_layernorm(q_c)
        query = self.q_b_proj(q_c)[0].unflatten(1, (self.num_heads, -1))
        index_states, index_weights = self.indexer.states_and_weights(hidden_states)
        attn_output = self.mla_attn(
            per_head(self._with_padded_heads(query, dim=1), self.key_up),
            self.kv_a_layernorm(kv_c),
            index_states,
            None if self.mla_attn.skip_topk else self.indexer.query(q_c),
            index_weights,
            SoftmaxPooling(self.indexer.index_kpool_compress_ape),
        )
        return self.o_proj(per_head(attn_output, self.value_up).flatten(1))[0]
