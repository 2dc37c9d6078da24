"""Sparse attention and the gated residual streams, under the names that vLLM's loaders expect."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import Qwen4ExpTextConfig
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import QKVParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.models.qwen3_vl import mrope_positions_factor
from vllm.models.qwen4_exp.xpu.hyperconnection import GatedResidual, HyperConnectionConfig

from vllm_ascend.attention.kind import AscendLayer
from vllm_ascend.attention.ngram.kind import MAX_STREAM_WIDTH
from vllm_ascend.attention.pooled.kernels.pooling import MeanPooling
from vllm_ascend.attention.pooled.layer import PooledAttention
from vllm_ascend.kernels.layers.streams import combine_and_norm
from vllm_ascend.models.qwen4.inputs_kernel import sparse_inputs

Mixed = tuple[Tensor, Tensor, Tensor | None]  # The streams, a block's input, and its injection.


class SparseAttention(AscendLayer, nn.Module):
    """A key and its value are one latent, whose first half alone the query meets."""

    def __init__(
        self,
        *,
        vllm_config: VllmConfig,
        config: Qwen4ExpTextConfig,
        quant_config: QuantizationConfig | None,
        reduce_results: bool,
        prefix: str,
        **_: object,
    ) -> None:
        super().__init__()
        self.config = config
        self.head_dim = head_dim = config.head_dim
        self.qkv_proj = QKVParallelLinear(
            config.hidden_size,
            head_dim,
            total_num_heads=2 * config.num_attention_heads,  # A gate follows each.
            total_num_kv_heads=config.num_key_value_heads,
            bias=config.attention_bias,
            return_bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.qkv_proj",
        )
        self.o_proj = RowParallelLinear(
            config.num_attention_heads * head_dim,
            config.hidden_size,
            bias=config.attention_bias,
            return_bias=False,
            reduce_results=reduce_results,
            quant_config=quant_config,
            prefix=f"{prefix}.o_proj",
        )
        self.q_norm = GemmaRMSNorm(head_dim, config.rms_norm_eps)
        self.k_norm = GemmaRMSNorm(head_dim, config.rms_norm_eps)
        self.rotary_emb = get_rope(
            head_size=head_dim,
            max_position=config.max_position_embeddings,
            rope_parameters=config.rope_parameters,
            mrope_positions_factor=mrope_positions_factor(vllm_config),
        )
        self.indexer = nn.Module()
        self.indexer.index_qk_proj = ReplicatedLinear(
            config.hidden_size,
            (config.indexer_n_heads + 1) * config.indexer_head_dim,
            bias=False,
            return_bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.indexer.index_qk_proj",
        )
        self.indexer.q_layernorm = GemmaRMSNorm(config.indexer_head_dim, config.rms_norm_eps)
        self.indexer.k_layernorm = GemmaRMSNorm(config.indexer_head_dim, config.rms_norm_eps)
        self.attn = PooledAttention(
            f"{prefix}.attn",
            num_heads=self.qkv_proj.num_heads // 2,
            scale=head_dim**-0.5,
            num_kv_heads=self.qkv_proj.num_kv_heads,
            total_kv_heads=config.num_key_value_heads,
        )

    def row_width(self) -> int:
        """Its gate, and the streams that pass it."""
        gate = self.o_proj.input_size_per_partition
        return self.attn.row_width() + gate + self.config.hc_count * self.config.hidden_size

    @override
    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        indexer, rope, eps = self.indexer, self.rotary_emb, self.q_norm.variance_epsilon
        query, latents, index_states, index_query, gate = sparse_inputs(
            positions,
            axes=getattr(rope, "axes", None),
            cos_sin_cache=rope._match_cos_sin_cache_dtype(hidden_states),
            qkv=self.qkv_proj(hidden_states),
            index_qk=indexer.index_qk_proj(hidden_states),
            norm_weights=(self.q_norm.weight, self.k_norm.weight, indexer.q_layernorm.weight),
            eps=eps,
            num_kv_heads=self.attn.num_kv_heads,
            padded_heads=self.attn.padded_heads,
        )
        pooling = MeanPooling(indexer.k_layernorm.weight, eps, rope.rotary_dim)
        mixed_latents = self.attn(query, latents, index_states, index_query, None, pooling)
        _, num_kv_heads, group_heads, _ = gate.shape
        values = mixed_latents.unflatten(1, (num_kv_heads, -1))[:, :, :group_heads, self.head_dim :]
        return self.o_proj(gate.mul_(values).flatten(1))


class Streams(AscendLayer, GatedResidual):
    """vLLM's kernel that combines and norms fails Huawei's compiler, and its weights are bf16."""

    def __init__(
        self, config: HyperConnectionConfig, use_combine: bool = True, prefix: str = ""
    ) -> None:
        config = replace(config, params_dtype=torch.get_default_dtype())
        super().__init__(config, use_combine, prefix)

    def features(self) -> Iterator[str]:
        if self.hidden_size > MAX_STREAM_WIDTH:
            yield f"residual streams of {self.hidden_size}"

    def row_width(self) -> int:
        """The streams of a layer's start and middle, the new ones, their norm and their gates."""
        return 5 * self.hyper_hidden_size

    @override
    def mix(self, hidden_states: Tensor) -> Mixed:
        return self.combine_and_mix(hidden_states, None, None)

    @override
    def combine_and_mix(
        self, hidden_states: Tensor, prev_block_output: Tensor | None, prev_injection: Tensor | None
    ) -> Mixed:
        hidden_states, normed = combine_and_norm(
            hidden_states,
            self.hc_count,
            prev_block_output,
            prev_injection,
            norm_weight=self.hc_norm.weight,
            eps=self.config.rms_norm_eps,
        )
        lowrank, injection = self._down_and_inject(normed)
        return hidden_states, self._up_gate_mix(lowrank, normed), injection

    @override
    def combine(
        self, hidden_states: Tensor, block_output: Tensor, injection: Tensor | None
    ) -> Tensor:
        return combine_and_norm(hidden_states, self.hc_count, block_output, injection)[0]
