"""Every launch that the plugin can make, with the heads of Qwen3-32B and Qwen3-30B-A3B."""

from itertools import product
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

from tools.kernel_check import deepseek_v4, hybrids, images, latent, parallel
from tools.kernel_check.launches import Launch, intercepted
from tools.kernel_check.sharded import sample_in_shards
from tools.kernel_check.step import (
    BLOCK_SIZE,
    HEAD_SIZE,
    META,
    MODEL_LEN,
    REQUESTS,
    TOKENS,
    VOCAB,
    Step,
    tensor,
)
from vllm_ascend.kernels.layers import tiling
from vllm_ascend.kernels.layers.norm_rotary import norm_rotate_context, split_norm_rotate
from vllm_ascend.kernels.layers.rotary import rotate
from vllm_ascend.kernels.runner.draft_counts import count_drafts

DRAFTS = 8
# Triton turns a 1 into a constant, and the largest count unrolls the most.
DRAFT_COUNTS = (1, DRAFTS, 15)
VECTOR_CORES = 40


def launches() -> list[Launch]:
    with intercepted() as made, mock.patch.object(tiling, "vector_cores", lambda: VECTOR_CORES):
        _rotary()
        latent.latent_inputs()
        images.launch_all()
        parallel.launch_all()
        hybrids.launch_all()
        deepseek_v4.launch_all()
        for drafts in (0, *DRAFT_COUNTS):
            _inputs(Step(drafts))
        _block_tables(Step(DRAFTS))
        _logits_processors(Step(DRAFTS))
        # Logits reach the samplers in the model's dtype unless a processor has copied them.
        for dtype in (bfloat16, float16, float32):
            _sampling(Step(DRAFTS, dtype))
            _verification(Step(DRAFTS, dtype), dtype)
        _verification(Step(DRAFTS), bfloat16)
        for dtype in (bfloat16, float32):
            _verification_methods(Step(DRAFTS, dtype))
        for drafts in DRAFT_COUNTS:
            _proposers(Step(drafts, bfloat16))
            _adaptive_verification(Step(drafts, bfloat16))
            sample_in_shards(Step(drafts, bfloat16))
    return made


def _rotary() -> None:
    positions = tensor(int64, TOKENS)
    # Both models whole and split eight ways, SmolLM2, and the head sizes that tile worst.
    shapes = [(64, 8, HEAD_SIZE), (32, 4, HEAD_SIZE), (8, 1, HEAD_SIZE), (4, 1, HEAD_SIZE)]
    shapes += [(9, 3, 64), (64, 64, 64), (32, 32, 80), (32, 32, 96), (40, 40, 192), (16, 16, 256)]
    cases = [(shape, bfloat16) for shape in shapes] + [(shapes[0], float16), (shapes[0], float32)]
    for (heads, kv_heads, size), dtype in cases:
        table, weight = tensor(dtype, MODEL_LEN, size), tensor(dtype, size)
        qkv = tensor(dtype, TOKENS, (heads + 2 * kv_heads) * size)
        query, key, _ = qkv.split([heads * size, kv_heads * size, kv_heads * size], dim=1)
        for is_neox in (True, False):
            rotate(positions, query, key, table, size, is_neox)
            if size == HEAD_SIZE and heads == 64 and dtype == bfloat16:
                rotate(positions, query, None, table, size, is_neox)
                rotate(positions, query, key, table[:, : size // 2], size, is_neox)
        split_norm_rotate(positions, qkv, weight, weight, 1e-6, table, heads, kv_heads)
        context = tensor(dtype, TOKENS, 5, 2, kv_heads, size)
        norm_rotate_context(positions, context, tensor(dtype, 5, size), 1e-6, table)
    # Phi-4-mini turns 96 of its 128 dimensions.
    query, key = (tensor(bfloat16, TOKENS, heads * HEAD_SIZE) for heads in (24, 8))
    rotate(positions, query, key, tensor(bfloat16, MODEL_LEN, 96), HEAD_SIZE, True)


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


def _block_tables(step: Step) -> None:
    # These objects own buffers that need a device, so their methods get a stand-in for `self`.
    staged = SimpleNamespace(
        copy_to_uva=lambda _: step.seq_lens, copy_chunks_to_uva=lambda *_: step.input_ids
    )
    for target in (step.block_table, step.total_len, step.logit_bias):
        writer = mock.Mock(gpu=target, _staged_write_indices=[0], _staged_write_max_len=MODEL_LEN)
        writer.write_indices = writer.write_starts = writer.write_cu_lens = staged
        writer.write_contents.copy_chunks_to_uva.return_value = tensor(target.dtype, MODEL_LEN)
        buffer_utils.StagedWriteTensor.apply_write(writer)

    addresses, strides = tensor(torch.uint64, 2), tensor(int64, 2)
    writer = mock.MagicMock(
        _staged_write_indices=[0], _staged_write_max_len=MODEL_LEN, _staged_write_len=MODEL_LEN
    )
    pools = dict.fromkeys(("group_ids", "indices", "starts", "cu_lens", "contents"), staged)
    buffer_utils.FusedStagedWriter.apply(SimpleNamespace(**pools), [writer], addresses, strides)

    # vLLM clears new blocks where layers differ in dtype, as a draft's may.
    worker_utils._zero_kv_blocks_kernel[(REQUESTS, 2, 1)](
        addresses, strides, strides, step.idx_mapping, BLOCK_SIZE=1024
    )

    for windowed in (False, True):
        tables = SimpleNamespace(
            num_kv_cache_groups=2,
            has_sliding_window_groups=windowed,
            input_block_tables=[step.block_table] * 2,
            block_table_ptrs=addresses,
            input_block_table_ptrs=addresses,
            block_table_strides=strides,
            block_sizes_tensor=tensor(int32, 2),
            sliding_window_reach=tensor(int32, 2),
            slot_mapping_enabled=tensor(torch.bool, 2),
            dcp_sharded=tensor(torch.bool, 2),
            num_blocks=SimpleNamespace(gpu=tensor(int32, 2, REQUESTS)),
            slot_mappings=tensor(int64, 2, TOKENS),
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
    step.call(block_table.BlockTables.compute_slot_mappings, self=tables, num_tokens_padded=TOKENS)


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
    output.SamplingMaskTensors.from_logits(step.logits, step.cu_num_logits, step.num_sampled, 50)

    chosen_ids = SimpleNamespace(
        token_ids=SimpleNamespace(gpu=step.stop_token_ids),
        num_token_ids=SimpleNamespace(gpu=step.num_stop_token_ids),
    )
    for top, chosen in ((0, 0), (20, 0), (VOCAB, 0), (0, 3), (20, 3)):
        step.call(
            logprob.compute_topk_scores,
            num_logprobs=top,
            max_per_req_token_ids=chosen,
            logprob_token_ids_state=chosen_ids,
            expanded_idx_mapping=step.expanded_idx_mapping,
        )

    for masks_per_request in (1, DRAFTS + 1):
        bitmask = tensor(int32, REQUESTS * masks_per_request, VOCAB // 32)
        grammar = mock.Mock(mask_stride=masks_per_request)
        grammar.logits_indices.copy_to_uva.return_value = step.input_ids
        grammar.grammar_bitmask.copy_to_uva.return_value = bitmask
        names = [str(request) for request in range(REQUESTS)]
        batch = SimpleNamespace(req_ids=names, cu_num_logits=step.cu_num_logits)
        structured_outputs.StructuredOutputsWorker.apply_grammar_bitmask(
            grammar, step.logits, batch, names, bitmask
        )


def _draft_logits(step: Step, dtype: torch.dtype) -> DraftLogitsCache:
    return DraftLogitsCache(REQUESTS, step.drafts, VOCAB, dtype=dtype, fill=0.0, device=META)


def _verification(step: Step, draft_dtype: torch.dtype) -> None:
    step.call(rejection_sampler.gather_draft_sampled)
    step.call(count_drafts)
    rejection_sampler._flatten_sampled_kernel[(REQUESTS,)](
        step.sampled_token_ids, step.sampled, step.drafts + 1, step.num_sampled, step.cu_num_logits
    )
    for cache in (None, _draft_logits(step, draft_dtype)):
        step.call(rejection_sampler_utils.rejection_sample, draft_logits_cache=cache)


def _verification_methods(step: Step) -> None:
    methods = [
        {"use_block_verification": True},
        {"fly_window_size": 2},
        {"synthetic_conditional_rates": tensor(float32, step.drafts)},
    ]
    for cache, method in product((None, _draft_logits(step, bfloat16)), methods):
        step.call(rejection_sampler_utils.rejection_sample, draft_logits_cache=cache, **method)


def _proposers(step: Step) -> None:
    for from_anchor in (False, True):
        step.call(
            dflash.prepare_dflash_inputs,
            block_size=BLOCK_SIZE,
            block_stride=BLOCK_SIZE,
            cp_rank=0,
            cp_size=1,
            cp_interleave=1,
            parallel_drafting_token_id=VOCAB - 2,
            sample_from_anchor=from_anchor,
        )

    # Probabilistic drafts: DFlash, DSpark with its Markov bias, and EAGLE-3.
    cache = _draft_logits(step, bfloat16)
    drafts = ((step.expanded_local_pos, None), (tensor(int32), step.logits), (tensor(int64), None))
    for column, bias in drafts:
        step.call(
            gumbel.gumbel_sample,
            apply_temperature=True,
            is_drafting=True,
            logits_cache=cache.values,
            logits_cache_col=column,
            bias=bias,
        )

    top_k = 16
    for cache in (None, _draft_logits(step, float32)):
        step.call(
            dflash2.CandidateSampler(REQUESTS, step.drafts, top_k, META).sample,
            candidate_ids=tensor(int64, REQUESTS, step.drafts, top_k),
            scores=tensor(float32, REQUESTS, step.drafts, top_k, top_k),
            draft_logits=cache,
            use_fp64=False,
        )

    step.call(eagle.prepare_prefill_inputs)
    step.call(eagle.update_draft_inputs, max_model_len=tensor(int32))
    step.advance_draft_positions = True
    step.call(
        eagle.TargetDependentARSpeculator._prepare_decode_inputs,
        self=step,
        skip_attn=False,
        batch_desc=None,
    )

    lookup = SimpleNamespace(
        num_speculative_tokens=step.drafts, prompt_lookup_min=2, prompt_lookup_max=5
    )
    config = SimpleNamespace(
        speculative_config=lookup,
        scheduler_config=SimpleNamespace(max_num_seqs=REQUESTS),
        model_config=step,
    )
    history = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=step.all_token_ids),
        total_len=SimpleNamespace(gpu=step.total_len),
    )
    unused = ("attn_metadata", "slot_mappings", "last_hidden_states", "aux_hidden_states")
    step.call(ngram.NgramGPUSpeculator(config, META, history).propose, **dict.fromkeys(unused))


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
