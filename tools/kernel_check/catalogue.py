"""Every launch that the plugin can make. This file has the runner's, and calls the layers'."""

from types import SimpleNamespace
from unittest import mock

import torch
from torch import bfloat16, float16, float32, int32, int64
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.gpu import block_table, buffer_utils, input_batch, structured_outputs
from vllm.v1.worker.gpu.metrics import logits as logit_metrics
from vllm.v1.worker.gpu.sample import (
    bad_words,
    greedy_argmax,
    gumbel,
    logit_bias,
    logprob,
    min_p,
    output,
    penalties,
    prompt_logprob,
    thinking_budget,
    trace_replay,
)
from vllm.v1.worker.gpu.spec_decode import (
    acceptance_estimator,
    adaptive_verification,
    rejection_sampler,
    rejection_sampler_utils,
)
from vllm.v1.worker.gpu.spec_decode.dflash import speculator as dflash
from vllm.v1.worker.gpu.spec_decode.dflash2 import speculator as dflash2
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.ngram import speculator as ngram
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator as eagle

from tools.kernel_check import (
    deepseek_v4,
    hybrids,
    images,
    inkling,
    kimi,
    latent,
    lookup,
    minimax_m3,
    parallel,
    pooled,
    qwen4,
    rotary,
    shards,
)
from tools.kernel_check.launches import Launch, intercepted
from tools.kernel_check.sharded import sample_in_shards
from tools.kernel_check.step import (
    BLOCK_SIZE,
    META,
    MODEL_LEN,
    REQUESTS,
    TOKENS,
    VOCAB,
    Step,
    tensor,
)
from vllm_ascend.attention.latent.shards import Shards
from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.runner.draft_counts import count_drafts

DRAFTS = 8
# Triton turns a 1 into a constant, and the largest count unrolls the most.
DRAFT_COUNTS = (1, DRAFTS, 15)
VECTOR_CORES = 40
CACHE_GROUPS = 2
GROUP_ADDRESSES = tensor(torch.uint64, CACHE_GROUPS)
GROUP_STRIDES = tensor(int64, CACHE_GROUPS)


def launches() -> list[Launch]:
    with intercepted() as made, mock.patch.object(tiling, "vector_cores", lambda: VECTOR_CORES):
        rotary.launch_all()
        latent.latent_inputs()
        images.launch_all()
        lookup.launch_all()
        parallel.launch_all()
        shards.launch_all()
        hybrids.launch_all()
        kimi.launch_all()
        inkling.launch_all()
        minimax_m3.launch_all()
        deepseek_v4.launch_all()
        pooled.launch_all()
        qwen4.launch_all()
        for drafts in (0, *DRAFT_COUNTS):
            _inputs(Step(drafts))
        _staged_writes(Step(DRAFTS))
        _block_tables(Step(DRAFTS))
        _logits_processors(Step(DRAFTS))
        # Logits reach the samplers in the model's dtype unless a processor has copied them.
        for dtype in (bfloat16, float16, float32):
            _sampling(Step(DRAFTS, dtype))
            _verification(Step(DRAFTS, dtype), draft_dtype=dtype)
        _verification(Step(DRAFTS, float32), draft_dtype=bfloat16)
        for dtype in (bfloat16, float32):
            _verification_methods(Step(DRAFTS, dtype))
        for drafts in DRAFT_COUNTS:
            Step(drafts).call(rejection_sampler_utils.rejection_sample, draft_logits_cache=None)
            _dflash(Step(drafts, bfloat16))
            _probabilistic_drafts(Step(drafts, bfloat16))
            _dflash2(Step(drafts, bfloat16))
            _eagle(Step(drafts, bfloat16))
            _ngram(Step(drafts, bfloat16))
            _adaptive_verification(Step(drafts, bfloat16))
            sample_in_shards(Step(drafts, bfloat16))
    return made


def _inputs(step: Step) -> None:
    step.call(input_batch.prepare_prefill_inputs)
    step.call(input_batch.prepare_pos_seq_lens)
    step.call(input_batch.combine_sampled_and_draft_tokens)
    step.call(input_batch.expand_idx_mapping)
    step.call(input_batch.post_update_num_computed_tokens)
    speculating = step.drafts > 0
    step.call(input_batch.get_num_sampled_and_rejected, single_token=not speculating)
    drafts = step.draft_tokens if speculating else None
    step.call(input_batch.post_update, draft_tokens=drafts, draft_tokens_out=step.draft_tokens)


def _staged_writes(step: Step) -> None:
    # These objects own buffers that need a device, so their methods get a stand-in for `self`.
    staged = SimpleNamespace(
        copy_to_uva=lambda _: step.seq_lens, copy_chunks_to_uva=lambda *_: step.input_ids
    )
    for target in (step.block_table, step.total_len, step.logit_bias):
        writer = mock.Mock(gpu=target, _staged_write_indices=[0], _staged_write_max_len=MODEL_LEN)
        writer.write_indices = writer.write_starts = writer.write_cu_lens = staged
        writer.write_contents.copy_chunks_to_uva.return_value = tensor(target.dtype, MODEL_LEN)
        buffer_utils.StagedWriteTensor.apply_write(writer)

    writer = mock.MagicMock(
        _staged_write_indices=[0], _staged_write_max_len=MODEL_LEN, _staged_write_len=MODEL_LEN
    )
    fused_writer = SimpleNamespace(
        group_ids=staged, indices=staged, starts=staged, cu_lens=staged, contents=staged
    )
    buffer_utils.FusedStagedWriter.apply(fused_writer, [writer], GROUP_ADDRESSES, GROUP_STRIDES)


def _block_tables(step: Step) -> None:
    # vLLM clears new blocks where layers differ in dtype, as a draft's may.
    worker_utils._zero_kv_blocks_kernel[(REQUESTS, CACHE_GROUPS, 1)](
        seg_addrs_ptr=GROUP_ADDRESSES,
        seg_block_strides_ptr=GROUP_STRIDES,
        seg_page_sizes_ptr=GROUP_STRIDES,
        block_ids_ptr=step.idx_mapping,
        BLOCK_SIZE=1024,
    )

    for windowed in (False, True):
        tables = SimpleNamespace(
            num_kv_cache_groups=CACHE_GROUPS,
            has_sliding_window_groups=windowed,
            input_block_tables=[step.block_table] * CACHE_GROUPS,
            block_table_ptrs=GROUP_ADDRESSES,
            input_block_table_ptrs=GROUP_ADDRESSES,
            block_table_strides=GROUP_STRIDES,
            block_sizes_tensor=tensor(int32, CACHE_GROUPS),
            sliding_window_reach=tensor(int32, CACHE_GROUPS),
            slot_mapping_enabled=tensor(torch.bool, CACHE_GROUPS),
            dcp_sharded=tensor(torch.bool, CACHE_GROUPS),
            num_blocks=SimpleNamespace(gpu=tensor(int32, CACHE_GROUPS, REQUESTS)),
            slot_mappings=tensor(int64, CACHE_GROUPS, TOKENS),
            _num_dirty_rows=0,
            cp_rank=0,
            cp_size=1,
            cp_interleave=1,
        )
        step.call(
            block_table.BlockTables.gather_block_tables,
            self=tables,
            num_reqs_padded=REQUESTS,
            num_computed_tokens=step.num_computed_tokens,
        )
    for each in (Shards(size=1, interleave=1), *shards.SHARDS):
        tables.cp_rank, tables.cp_size, tables.cp_interleave = each.rank, each.size, each.interleave
        step.call(
            block_table.BlockTables.compute_slot_mappings, self=tables, num_tokens_padded=TOKENS
        )


def _logits_processors(step: Step) -> None:
    step.call(gumbel.apply_temperature)
    step.call(min_p.apply_min_p)
    step.call(penalties.apply_penalties)
    step.call(penalties.bincount, max_prefill_len=MODEL_LEN)
    step.call(bad_words.apply_bad_words, max_num_bad_words=128)
    step.call(logit_bias.apply_logit_bias)
    for length in (1, 4):
        marker = tensor(int32, length)
        step.call(
            thinking_budget.apply_thinking_budget,
            reasoning_start_token_ids=marker,
            natural_reasoning_end_token_ids=marker,
            reasoning_end_token_ids=marker,
        )
    step.call(prompt_logprob.get_prompt_logprobs_token_ids)
    step.call(trace_replay.apply_trace_tokens)
    step.call(trace_replay.apply_trace_tokens_to_verified)


def _sampling(step: Step) -> None:
    step.call(gumbel.gumbel_sample, apply_temperature=False, is_drafting=False)
    logit_metrics.get_num_nans(step.logits)
    greedy_argmax.greedy_argmax(step.logits)
    output.SamplingMaskTensors.from_logits(
        step.logits, step.cu_num_logits, step.num_sampled, max_num_kept=50
    )

    chosen_ids = SimpleNamespace(
        token_ids=SimpleNamespace(gpu=step.stop_token_ids),
        num_token_ids=SimpleNamespace(gpu=step.num_stop_token_ids),
    )
    for num_logprobs, num_chosen_ids in ((0, 0), (20, 0), (VOCAB, 0), (0, 3), (20, 3)):
        step.call(
            logprob.compute_topk_scores,
            num_logprobs=num_logprobs,
            max_per_req_token_ids=num_chosen_ids,
            logprob_token_ids_state=chosen_ids,
            expanded_idx_mapping=step.expanded_idx_mapping,
        )

    for masks_per_request in (1, DRAFTS + 1):
        bitmask = tensor(int32, REQUESTS * masks_per_request, VOCAB // 32)
        grammar = mock.Mock(mask_stride=masks_per_request)
        grammar.logits_indices.copy_to_uva.return_value = step.input_ids
        grammar.grammar_bitmask.copy_to_uva.return_value = bitmask
        req_ids = [str(request) for request in range(REQUESTS)]
        batch = SimpleNamespace(req_ids=req_ids, cu_num_logits=step.cu_num_logits)
        structured_outputs.StructuredOutputsWorker.apply_grammar_bitmask(
            grammar, step.logits, batch, req_ids, bitmask
        )


def _draft_logits(step: Step, dtype: torch.dtype) -> DraftLogitsCache:
    return DraftLogitsCache(REQUESTS, step.drafts, VOCAB, dtype=dtype, fill=0.0, device=META)


def _verification(step: Step, draft_dtype: torch.dtype) -> None:
    step.call(rejection_sampler.gather_draft_sampled)
    step.call(count_drafts)
    rejection_sampler._flatten_sampled_kernel[(REQUESTS,)](
        flat_sampled_ptr=step.sampled_token_ids,
        sampled_ptr=step.sampled,
        sampled_stride=step.drafts + 1,
        num_sampled_ptr=step.num_sampled,
        cu_num_logits_ptr=step.cu_num_logits,
    )
    for cache in (None, _draft_logits(step, draft_dtype)):
        step.call(rejection_sampler_utils.rejection_sample, draft_logits_cache=cache)


def _verification_methods(step: Step) -> None:
    methods = [
        {"use_block_verification": True},
        {"fly_window_size": 2},
        {"synthetic_conditional_rates": tensor(float32, step.drafts)},
    ]
    for cache in (None, _draft_logits(step, bfloat16)):
        for method in methods:
            step.call(rejection_sampler_utils.rejection_sample, draft_logits_cache=cache, **method)


def _dflash(step: Step) -> None:
    whole = Shards(size=1, interleave=1)
    for from_anchor, each in [(False, whole), (True, whole), (True, shards.SHARDS[0])]:
        step.call(
            dflash.prepare_dflash_inputs,
            block_size=BLOCK_SIZE,
            block_stride=BLOCK_SIZE,
            cp_rank=each.rank,
            cp_size=each.size,
            cp_interleave=each.interleave,
            parallel_drafting_token_id=VOCAB - 2,
            sample_from_anchor=from_anchor,
        )


def _probabilistic_drafts(step: Step) -> None:
    cache = _draft_logits(step, bfloat16)
    columns_and_biases = [
        (step.expanded_local_pos, None),  # DFlash
        (tensor(int32), step.logits),  # DSpark, with its Markov bias
        (tensor(int64), None),  # EAGLE-3
    ]
    for column, bias in columns_and_biases:
        step.call(
            gumbel.gumbel_sample,
            apply_temperature=True,
            is_drafting=True,
            logits_cache=cache.values,
            logits_cache_col=column,
            bias=bias,
        )


def _dflash2(step: Step) -> None:
    top_k = 16
    for cache in (None, _draft_logits(step, float32)):
        step.call(
            dflash2.CandidateSampler(REQUESTS, step.drafts, top_k, META).sample,
            candidate_ids=tensor(int64, REQUESTS, step.drafts, top_k),
            scores=tensor(float32, REQUESTS, step.drafts, top_k, top_k),
            draft_logits=cache,
            use_fp64=False,
        )


def _eagle(step: Step) -> None:
    step.call(eagle.prepare_prefill_inputs)
    step.call(eagle.update_draft_inputs, max_model_len=tensor(int32))
    step.advance_draft_positions = True
    step.call(
        eagle.TargetDependentARSpeculator._prepare_decode_inputs,
        self=step,
        skip_attn=False,
        batch_desc=None,
    )


def _ngram(step: Step) -> None:
    speculative_config = SimpleNamespace(
        num_speculative_tokens=step.drafts, prompt_lookup_min=2, prompt_lookup_max=5
    )
    config = SimpleNamespace(
        speculative_config=speculative_config,
        scheduler_config=SimpleNamespace(max_num_seqs=REQUESTS),
        model_config=step,
    )
    req_states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=step.all_token_ids),
        total_len=SimpleNamespace(gpu=step.total_len),
    )
    step.call(
        ngram.NgramGPUSpeculator(config, META, req_states).propose,
        attn_metadata=None,
        slot_mappings=None,
        last_hidden_states=None,
        aux_hidden_states=None,
    )


def _adaptive_verification(step: Step) -> None:
    step.call(adaptive_verification.assign_draft_token_budget, draft_budget=TOKENS)
    estimator = acceptance_estimator.OnlineAcceptanceEstimator(REQUESTS, step.drafts, META)
    estimator.warmup()
    step.call(estimator.step)
    for draft_step in (step.expanded_local_pos, tensor(int32)):
        step.call(estimator.predict, draft_step=draft_step)
    # DFlash2 predicts from its few candidates' scores.
    step.call(
        estimator.predict,
        logits=tensor(float32, REQUESTS * step.drafts, 16),
        draft_step=step.expanded_local_pos,
    )
