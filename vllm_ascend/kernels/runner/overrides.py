"""The one table of vLLM kernels that we replace or re-tile. docs/kernels.md has the evidence."""

import functools
from typing import Any

import triton
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu.sample import gumbel, logit_bias, logprob
from vllm.v1.worker.gpu.spec_decode import (
    acceptance_estimator,
    adaptive_verification,
    rejection_sampler,
)
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils as rejection

from vllm_ascend.kernels import compiler
from vllm_ascend.kernels.runner import torch_ops
from vllm_ascend.kernels.runner.adapters import Respelled, Retiled
from vllm_ascend.kernels.runner.dflash_inputs import dflash_inputs_kernel
from vllm_ascend.kernels.runner.grammar_mask import grammar_mask_kernel
from vllm_ascend.kernels.runner.greedy_tokens import greedy_tokens
from vllm_ascend.kernels.runner.ngram_scan import ngram_scan_kernel
from vllm_ascend.kernels.runner.penalties import penalties_kernel
from vllm_ascend.kernels.runner.slot_mapping import slot_mapping_kernel
from vllm_ascend.kernels.runner.state_columns import state_columns_kernel
from vllm_ascend.kernels.runner.token_counts import bincount
from vllm_ascend.kernels.runner.verification import rejection_sample

_GPU = "vllm.v1.worker.gpu"
_SAMPLE = f"{_GPU}.sample"
_SPEC = f"{_GPU}.spec_decode"
_STATES = "vllm.v1.worker.mamba_utils"


def _logits_grid(args: dict[str, Any]) -> tuple[int]:
    return (triton.cdiv(args["num_logits"], args["BLOCK_SIZE"]),)


def _states_grid(args: dict[str, Any]) -> tuple[int, int]:
    return args["num_reqs"], len(args["state_base_addrs_ptr"])


def _respelled(*kernels: triton.JITFunction) -> dict[str, Respelled]:
    return {f"{kernel.fn.__module__}.{kernel.fn.__name__}": Respelled(kernel) for kernel in kernels}


OVERRIDES: dict[str, Any] = {
    # These overflow the Unified Buffer.
    f"{_SAMPLE}.penalties._penalties_kernel": penalties_kernel,
    f"{_SAMPLE}.output._compact_sampling_mask_triton": torch_ops.compact_sampling_mask,
    # These rely on masks that the compiler drops or widens.
    f"{_SAMPLE}.logprob._fill_logprob_token_ids_kernel": torch_ops.fill_logprob_token_ids,
    f"{_GPU}.structured_outputs._apply_grammar_bitmask_kernel": grammar_mask_kernel,
    f"{_SPEC}.dflash.speculator._prepare_dflash_inputs_kernel": dflash_inputs_kernel,
    f"{_STATES}.preprocess_mamba_align_fused_kernel": state_columns_kernel,
    # These take a maximum with its index.
    **_respelled(
        gumbel.gumbel_noised_argmax,
        rejection._compute_local_logits_stats_kernel,
        rejection._compute_global_target_argmax,
        rejection._insert_resampled_kernel,
        acceptance_estimator._predict_kernel,
    ),
    # This finds a row of logits in int32.
    f"{_GPU}.metrics.logits.get_num_nans": torch_ops.count_nans,
    # This takes a lock for each token.
    f"{_SAMPLE}.penalties.bincount": bincount,
    # In a decode step these are bound by scalar loops, which run over a whole tile however little
    # of it is live.
    f"{_GPU}.block_table._compute_slot_mappings_kernel": slot_mapping_kernel,
    f"{_SPEC}.ngram.speculator._ngram_scan_kernel": ngram_scan_kernel,
    f"{_SPEC}.rejection_sampler._gather_draft_sampled_kernel": Retiled(
        rejection_sampler._gather_draft_sampled_kernel, _logits_grid, BLOCK_SIZE=16
    ),
    f"{_SPEC}.adaptive_verification._assign_draft_token_budget_kernel": Retiled(
        adaptive_verification._assign_draft_token_budget_kernel, BLOCK_REQS=32
    ),
    # Nearly all of their programs have nothing to copy, and vLLM launches 16 for each state.
    f"{_STATES}.precopy_mamba_align_fused_kernel": Retiled(
        mamba_utils.precopy_mamba_align_fused_kernel, _states_grid, TEMPORAL_TILES=1
    ),
    f"{_STATES}.postprocess_mamba_fused_kernel": Retiled(
        mamba_utils.postprocess_mamba_fused_kernel, _states_grid, TEMPORAL_TILES=1
    ),
    # These are bound by passes over the vocabulary.
    "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p": torch_ops.apply_top_k_top_p,
    f"{_SAMPLE}.greedy_argmax.greedy_argmax": greedy_tokens,
    f"{_SPEC}.rejection_sampler_utils.rejection_sample": rejection_sample,
    # This waits for the device.
    "vllm.model_executor.models.utils._merge_multimodal_embeddings": torch_ops.merge_embeddings,
    # These would compile while serving, because vLLM's warm-up misses some of their variants.
    f"{_SAMPLE}.logprob._topk_log_softmax_kernel": Retiled(
        triton.jit(
            logprob._topk_log_softmax_kernel.fn, do_not_specialize=["topk", "topk_ids_stride"]
        ),
        TOPK_BLOCK_SIZE=32,
    ),
    f"{_SPEC}.rejection_sampler_utils._resample_kernel": Retiled(
        rejection._resample_kernel, SKIP_MASKED_BLOCKS=True
    ),
    f"{_SAMPLE}.logit_bias._bias_kernel": Retiled(
        logit_bias._bias_kernel, CHECK_ALL_MASKED_ROWS=True, LOGITS_BLOCK_SIZE=2048
    ),
}


@functools.cache
def register() -> None:
    """Install the table in vLLM's kernel dispatcher. Later calls do nothing."""
    if too_old := compiler.refusal():
        raise RuntimeError(f"{too_old}. Run `docker/install.sh triton`.")
    register_kernels(OVERRIDES)
