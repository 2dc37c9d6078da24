"""The table of n-grams. All of a stage's cards share it out, data-parallel ones too.

vLLM keeps it on the host, and without memory that the card can address it would wait for the device
in every step.
"""

import re

import torch
from torch import Tensor, nn
from transformers import Qwen4ExpTextConfig
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dp_group, get_ep_group, tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.model_executor.utils import set_weight_attrs
from vllm.models.common.ops.sequence_parallel import sp_shard
from vllm.models.qwen4_exp.xpu.ngram_embedding import Qwen4ExpNGramEmbedding
from vllm.utils.math_utils import cdiv, round_up

from vllm_ascend.attention.ngram.table_kernels import SCALED_COLUMNS, look_up_ngrams
from vllm_ascend.checkpoints import Weights, description

# Checkpoints cut the table into shards of rows. An int8 shard has scales.
PART = re.compile(r"ngram_embedding\.(?:shard_(\d+)\.)?(weight|scale)")


class NgramTable(nn.Module):
    """It takes the arguments of the class of vLLM's that it replaces."""

    layer_multipliers: Tensor
    ngram_heads_vocab_sizes: Tensor
    ngram_heads_offsets: Tensor

    def __init__(
        self,
        config: Qwen4ExpTextConfig,
        embedding_dim: int,
        ple_dense_layer_id: int,
        max_total_tokens: int,
        *,
        use_sequence_parallel: bool,
        **_: object,
    ) -> None:
        super().__init__()
        self.use_sequence_parallel = use_sequence_parallel
        self.dtype = torch.get_default_dtype()
        num_heads = (config.ngram_size - 1) * config.heads_per_ngram
        multipliers = Qwen4ExpNGramEmbedding._make_layer_multipliers(
            ngram_size=config.ngram_size,
            unigram_vocab_size=config.vocab_size,
            seed=config.seed,
            ple_dense_layer_id=ple_dense_layer_id,
        )
        sizes, offsets, used_rows = Qwen4ExpNGramEmbedding._make_vocab_layout(
            ngram_vocab_size_base=config.ngram_vocab_size_base,
            ngram_heads=num_heads,
            ple_dense_layer_id=ple_dense_layer_id,
        )
        self.register_buffer("layer_multipliers", torch.tensor(multipliers))
        self.register_buffer("ngram_heads_vocab_sizes", torch.tensor(sizes))
        self.register_buffer("ngram_heads_offsets", torch.tensor(offsets))

        self.total_rows = round_up(used_rows, config.make_ngram_vocab_size_divisible_by)
        self.shard_rows = cdiv(self.total_rows, config.split_ngram_parts)
        ranks = get_ep_group()
        share = cdiv(self.total_rows, ranks.world_size)
        self.first_row = min(ranks.rank_in_group * share, self.total_rows)
        num_rows = min(share, self.total_rows - self.first_row)
        head_dim = embedding_dim // num_heads
        model = get_current_vllm_config().model_config
        is_int8 = description.has_int8_ngrams(description.of(model))
        self.weight = self._parameter(num_rows, head_dim, torch.int8 if is_int8 else self.dtype)
        self.scale = None
        if is_int8:
            self.scale = self._parameter(num_rows, head_dim // SCALED_COLUMNS.value, torch.float32)

    def _parameter(self, num_rows: int, width: int, dtype: torch.dtype) -> nn.Parameter:
        parameter = nn.Parameter(torch.empty(num_rows, width, dtype=dtype), requires_grad=False)
        set_weight_attrs(parameter, {"weight_loader": self._load_rows})
        return parameter

    def load_weights(self, weights: Weights) -> set[str]:
        loaded = set()
        for name, tensor in weights:
            if name in self._buffers:
                getattr(self, name).copy_(tensor)
                loaded.add(name)
            elif (part := PART.fullmatch(name)) and getattr(self, part[2]) is not None:
                parameter = getattr(self, part[2])
                parameter.weight_loader(parameter, tensor, part[1])
                loaded.add(part[2])
        return loaded

    def _load_rows(self, param: nn.Parameter, loaded_weight: Tensor, shard: str | None) -> None:
        start, num_rows = 0, self.total_rows
        if shard is not None:
            start = int(shard) * self.shard_rows
            num_rows = min(self.shard_rows, self.total_rows - start)
        shape = (num_rows, param.shape[1])
        if loaded_weight.shape != shape:
            raise ValueError(f"config.json gives this part of the n-gram table the shape {shape}")
        # Another rank's shard is copied as no rows, which shows that it was not overlooked.
        offset = start - self.first_row
        first, end = (min(max(row, 0), len(param)) for row in (offset, offset + num_rows))
        first_own = min(max(-offset, 0), num_rows)
        param.data[first:end].copy_(loaded_weight[first_own : first_own + end - first])

    @override
    def forward(
        self, hidden_states: Tensor, input_ids: Tensor, query_start_loc: Tensor, ngrams: Tensor
    ) -> Tensor:
        """Rows travel between the same ranks as the experts' do, so no communicator is added."""
        ngrams = ngrams[: len(input_ids)]
        replicas = get_forward_context().dp_metadata
        if replicas is None:
            return tensor_model_parallel_all_reduce(self._look_up(ngrams))
        group, sizes = get_dp_group(), replicas.num_tokens_across_dp_cpu.tolist()
        if self.use_sequence_parallel:
            group, ngrams = get_ep_group(), sp_shard(ngrams)
            tp_size = group.world_size // len(sizes)
            sizes = [cdiv(size, tp_size) for size in sizes for _ in range(tp_size)]
        shares = self._look_up(group.all_gatherv(ngrams, dim=0, sizes=sizes))
        embeddings = group.reduce_scatterv(shares, dim=0, sizes=sizes)
        if self.use_sequence_parallel:
            return embeddings
        return tensor_model_parallel_all_reduce(embeddings)

    def _look_up(self, ngrams: Tensor) -> Tensor:
        return look_up_ngrams(
            ngrams,
            self.layer_multipliers,
            self.ngram_heads_vocab_sizes,
            self.ngram_heads_offsets,
            table=self.weight,
            scales=self.scale,
            first_row=self.first_row,
            dtype=self.dtype,
        )
