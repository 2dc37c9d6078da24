"""vLLM's n-gram layer, around our table and our convolution, and the runner's state for it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.models.qwen4_exp.xpu import ple_layer as upstream
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend.attention.kind import AscendLayer
from vllm_ascend.attention.ngram.convolution_kernel import add_convolved
from vllm_ascend.attention.ngram.table import NgramTable
from vllm_ascend.attention.ngram.table_kernels import fill_ngrams, new_ngrams
from vllm_ascend.attention.recurrent.backend import RecurrentBackend
from vllm_ascend.attention.recurrent.base import lay_out_taps
from vllm_ascend.kernels.layers.streams import gate_by_keys

# vLLM's layer names these, and has no hook for them.
vars(upstream).update(Qwen4ExpNGramEmbedding=NgramTable, ple_gate=gate_by_keys)


class NgramLayer(AscendLayer, upstream.Qwen4ExpPLELayer):
    def __init__(self, config: Any, **options: Any) -> None:
        super().__init__(config, **options)
        lay_out_taps(self.conv1d.weight)
        dp_size = options["vllm_config"].parallel_config.data_parallel_size
        # Every replica's rows are looked up here, and the collective pads a copy of them.
        self._gathered_width = (2 * dp_size + 1) * config.ple_embed_dim

    def features(self) -> Iterator[str]:
        yield "an n-gram table"

    def row_width(self) -> int:
        """The streams as they came and as they were combined, their keys, and two results."""
        streams = self.hc_hidden_size
        return 2 * streams + max(3 * streams + 2 * self.hidden_size, self._gathered_width)

    @override
    def get_attn_backend(self) -> type[RecurrentBackend]:  # type: ignore[override]
        return RecurrentBackend

    @property
    @override
    def is_kv_cache_tp_replicated(self) -> bool:
        """Its copies are equal, but only so may it share a block table with the delta nets."""
        return False

    @override
    def get_cache_checkpoint_alignment(self) -> None:
        """It leaves no state from the middle of a prefill."""

    @override
    def start_prefetch(self, *_: Tensor) -> None:
        pass

    @override
    def _dequantize_embeddings(self, embeddings: Tensor, output_dtype: torch.dtype) -> Tensor:
        return embeddings

    @eager_break_during_capture
    @override
    def _short_conv(self, inputs: Tensor, residual: Tensor, outer_residual: Tensor | None) -> None:
        metadata_by_layer: Any = get_forward_context().attn_metadata
        if not metadata_by_layer:  # There is no cache while memory is profiled.
            return
        metadata = metadata_by_layer[self.prefix]
        add_convolved(
            inputs,
            conv_weight=self.conv1d.weight[:, 0].T,
            dilation=self.short_conv_dilation,
            output=residual,
            residual=outer_residual,
            conv_state=self.kv_cache[0],
            steps=metadata.steps,
            block_table=metadata.block_table,
        )


class NgramModelState(MambaHybridModelState):
    """Gives the model each token's n-gram, in one launch where vLLM's takes over a dozen."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.model_config.hf_text_config
        self._ngram_size = config.ngram_size
        eos = config.eos_token_id
        self._eos_token_id = eos[0] if isinstance(eos, list) else eos  # As transformers chooses.
        self._has_table = any(isinstance(layer, NgramLayer) for layer in self.model.modules())
        ngrams = new_ngrams(self.max_num_tokens, self.device)
        # vLLM's decoder hands both to the table, which reads only the second.
        self._ngram_inputs = {"query_start_loc": ngrams, "ngram_context": ngrams}

    @override
    def prepare_inputs(self, input_batch: InputBatch, req_states: RequestState) -> dict[str, Any]:
        if self._has_table:
            fill_ngrams(
                self._ngram_inputs["ngram_context"],
                input_batch.input_ids,
                input_batch.query_start_loc,
                input_batch.idx_mapping[: input_batch.num_reqs],
                num_computed_tokens=req_states.num_computed_tokens.gpu,
                all_token_ids=req_states.all_token_ids.gpu,
                ngram_size=self._ngram_size,
                eos_token_id=self._eos_token_id,
            )
        return super().prepare_inputs(input_batch, req_states) | self._ngram_inputs

    @override
    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        return super().prepare_dummy_inputs(num_reqs, num_tokens) | self._ngram_inputs
