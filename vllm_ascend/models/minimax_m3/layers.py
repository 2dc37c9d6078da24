"""What takes the place of those of vLLM's layers that call CUDA kernels."""

from torch import Tensor, nn
from transformers import MiniMaxM3VLTextConfig
from typing_extensions import override
from vllm.config import CacheConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.activation import SiluAndMulWithClamp
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.models.llama import LlamaMLP
from vllm.models.minimax_m3.nvidia.model import MiniMaxM3DecoderLayer

from vllm_ascend.attention.blocks.layer import BlockSparseAttention
from vllm_ascend.kernels.layers.norm_rotary import split_norm_rotate


def activation_of(config: MiniMaxM3VLTextConfig) -> SiluAndMulWithClamp:
    return SiluAndMulWithClamp(config.swiglu_limit, alpha=config.swiglu_alpha, beta=1.0)


class MLP(LlamaMLP):
    def __init__(
        self,
        *,
        config: MiniMaxM3VLTextConfig,
        intermediate_size: int,
        quant_config: QuantizationConfig | None,
        reduce_results: bool,
        prefix: str,
        **cuda_options: object,
    ) -> None:
        super().__init__(
            config.hidden_size,
            intermediate_size,
            hidden_act="silu",
            quant_config=quant_config,
            reduce_results=reduce_results,
            prefix=prefix,
        )
        self.act_fn = activation_of(config)


class SelfAttention(nn.Module):
    """It has an indexer if its layer's type says so, and returns this rank's share of the sum."""

    def __init__(
        self,
        *,
        config: MiniMaxM3VLTextConfig,
        layer_id: int,
        quant_config: QuantizationConfig | None,
        cache_config: CacheConfig,
        prefix: str,
        **cuda_options: object,
    ) -> None:
        super().__init__()
        head_size = config.head_dim
        self.qkv_proj = QKVParallelLinear(
            config.hidden_size,
            head_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            bias=False,
            return_bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.qkv_proj",
        )
        self.o_proj = RowParallelLinear(
            config.num_attention_heads * head_size,
            config.hidden_size,
            bias=False,
            return_bias=False,
            reduce_results=False,
            quant_config=quant_config,
            prefix=f"{prefix}.o_proj",
        )
        self.q_norm = GemmaRMSNorm(head_size, config.rms_norm_eps)
        self.k_norm = GemmaRMSNorm(head_size, config.rms_norm_eps)
        self.rotary_emb = get_rope(
            head_size, config.max_position_embeddings, rope_parameters=config.rope_parameters
        )
        num_heads, num_kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads
        self.attn: Attention
        if config.layer_types[layer_id] == "indexed_attention":
            self._add_indexer(config, quant_config, prefix)
            self.attn = BlockSparseAttention(num_heads, head_size, num_kv_heads, f"{prefix}.attn")
        else:
            self.attn = Attention(
                num_heads,
                head_size,
                scale=head_size**-0.5,
                num_kv_heads=num_kv_heads,
                cache_config=cache_config,
                prefix=f"{prefix}.attn",
            )

    def _add_indexer(
        self, config: MiniMaxM3VLTextConfig, quant_config: QuantizationConfig | None, prefix: str
    ) -> None:
        """vLLM joins its projections to `qkv_proj`, but a conversion may leave them unquantised."""
        size = config.index_head_dim
        self.index_proj = MergedColumnParallelLinear(
            config.hidden_size,
            [config.index_n_heads * size, size],
            bias=False,
            return_bias=False,
            disable_tp=True,
            quant_config=quant_config,
            prefix=f"{prefix}.index_proj",
        )
        self.index_q_norm = GemmaRMSNorm(size, config.rms_norm_eps)
        self.index_k_norm = GemmaRMSNorm(size, config.rms_norm_eps)
        self._index_size = size
        # Each key-value head has an index head of its own.
        self._index_head = self.qkv_proj.tp_rank // self.qkv_proj.num_kv_head_replicas

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        qkv = self.qkv_proj(hidden_states)
        cos_sin_cache = self.rotary_emb._match_cos_sin_cache_dtype(qkv)
        inputs = split_norm_rotate(
            positions,
            qkv,
            self.q_norm.weight,
            self.k_norm.weight,
            self.q_norm.variance_epsilon,
            cos_sin_cache,
            self.attn.num_heads,
            self.attn.num_kv_heads,
            zero_centred=True,
        )
        if isinstance(self.attn, BlockSparseAttention):
            heads = self.index_proj(hidden_states).unflatten(1, (-1, self._index_size))
            signed_query = self.attn.store_index_key(
                positions,
                cos_sin_cache,
                query=heads[:, self._index_head],
                key=heads[:, -1],
                q_norm=self.index_q_norm,
                k_norm=self.index_k_norm,
            )
            inputs.append(signed_query)
        return self.o_proj(self.attn(*inputs))


class DecoderLayer(MiniMaxM3DecoderLayer):
    @override
    def forward_input_norm(
        self, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """vLLM's passes the norm an option that only its CUDA norm takes."""
        if residual is None:
            return self.input_layernorm(hidden_states), hidden_states
        if self.fuse_input_allreduce:
            hidden_states = tensor_model_parallel_all_reduce(hidden_states)
        return self.input_layernorm(hidden_states, residual)
