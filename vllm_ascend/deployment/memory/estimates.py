"""What an engine's profile will set aside for activations and graphs, by arithmetic."""

import os

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.utils.math_utils import cdiv, next_power_of_2
from vllm.utils.mem_constants import KiB_bytes, MiB_bytes
from vllm.utils.torch_utils import get_dtype_size
from vllm.v1.worker.gpu.sample import prompt_logprob
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from vllm_ascend.attention.kind import AttentionKind
from vllm_ascend.attention.kinds import kinds_of, needs_own_draft
from vllm_ascend.deployment.memory import logprobs, media, pooling
from vllm_ascend.deployment.memory.skeleton import Skeleton
from vllm_ascend.deployment.plan.config import communicators
from vllm_ascend.deployment.plan.model import Plan
from vllm_ascend.device import mc2, runtime

# Each logit has the sampler's fp32 copy, and top-k and top-p's sorted value, index and result.
FILTER_BYTES = 4 * 4
ATTENTION_MASK_BYTES = 2048 * 2048
GRAPH_BYTES = MiB_bytes  # The least that vLLM sets aside for each of the target's.
QUEUE_BYTES = 32 * KiB_bytes  # The smallest in CANN's runtime (sq_addr_memory_pool.hpp).


def activations(config: VllmConfig, skeleton: Skeleton) -> int:
    """What the runner keeps between steps, and the peak of a step. See worker/peak.py."""
    model = config.model_config
    num_tokens = config.scheduler_config.max_num_batched_tokens
    output_width = skeleton.output_width + model.get_hidden_size()
    outputs = num_tokens * output_width * get_dtype_size(model.dtype)
    images = media.bytes_of(skeleton.config)

    forward = _forward(skeleton, num_tokens) + skeleton.workspace
    head_bytes = pooling.profiled if model.runner_type == "pooling" else _sampling
    head = head_bytes(skeleton.config) if skeleton.stage.is_last else 0
    after_forward = outputs + max(head, _attention_workspace(skeleton.config))
    peak = max(
        images.cache + max(forward, after_forward),
        images.tower,
        skeleton.balancer.rearranging,
        current_platform.kv_cache_transient_reserve_bytes(config),
    )
    buffers = skeleton.draft_buffers + _between_stages(skeleton, num_tokens)
    buffers += skeleton.balancer.buffers
    buffers += 2 * skeleton.exchange.buffer_mib * MiB_bytes
    return _kept(skeleton.config) + images.kept + buffers + peak


def unprofiled(config: VllmConfig) -> int:
    """What the last stage sets aside for results that are larger than the profile's."""
    if config.model_config.runner_type == "pooling":
        return pooling.reserve(config)
    return logprobs.reserve(config)


def graphs(plan: Plan, skeleton: Skeleton) -> int:
    """Graphs share one pool, so the largest decides. A draft's holds its logits too."""
    if not plan.num_graphs or not envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS:
        return 0
    config = skeleton.config
    every_graph = plan.target_graphs + plan.draft_graphs
    whole_rows = max((graph.rows for graph in every_graph if graph.pieces == 1), default=0)
    piece_rows = max((graph.rows for graph in every_graph if graph.pieces > 1), default=0)
    # Pieces are captured first, and a wider whole graph may not fit in the blocks that they leave.
    pool = _forward(skeleton, piece_rows, in_pieces=True) + skeleton.expert_workspace
    if whole_rows > piece_rows:
        pool += _forward(skeleton, whole_rows)
    if whole_rows:  # Between pieces, attention runs eagerly, and takes nothing from the pool.
        pool += _graph_workspace(config) + _draft_logits(plan, config)
    else:  # No workspace's block then has room to spare for what crosses from piece to piece.
        pool += _around_attention(config, piece_rows)
    itemsize = get_dtype_size(config.model_config.dtype)
    outputs = max(whole_rows, piece_rows) * skeleton.output_width * itemsize
    num_whole = sum(graph.pieces == 1 for graph in plan.target_graphs)
    return pool + outputs + num_whole * GRAPH_BYTES + piece_queues(plan)


def piece_queues(plan: Plan) -> int:
    """A stream gets its queue when its graph first replays, so no profile of a capture sees it."""
    return plan.num_pieces * plan.deployment.streams.per_graph * QUEUE_BYTES


def _around_attention(config: VllmConfig, rows: int) -> int:
    """Queries, keys and values, both fused and split, and attention's output."""
    model = config.model_config
    num_heads = model.get_num_attention_heads(config.parallel_config)
    num_inputs = num_heads + 2 * model.get_num_kv_heads(config.parallel_config)
    return rows * (2 * num_inputs + num_heads) * model.get_head_size() * get_dtype_size(model.dtype)


def _draft_logits(plan: Plan, config: VllmConfig) -> int:
    spec = config.speculative_config
    if spec is None:
        return 0
    rows = max((graph.rows for graph in plan.draft_graphs if graph.pieces == 1), default=0)
    if plan.deployment.eagle_layers:  # Such a draft scores one row of each request.
        rows = min(rows, plan.deployment.max_num_seqs)
    vocab_size = config.model_config.get_vocab_size()
    draft_vocab_size = getattr(spec.draft_model_config.hf_config, "draft_vocab_size", None)
    # Logits that are sampled from are first widened to the target's vocabulary.
    if not draft_vocab_size or spec.draft_sample_method == "probabilistic":
        draft_vocab_size = vocab_size
    return _logits(config, rows) * draft_vocab_size // vocab_size


def _kept(config: VllmConfig) -> int:
    model = config.model_config
    token_ids = 4 * config.scheduler_config.max_num_seqs * model.max_model_len
    sampler = 0 if model.runner_type == "pooling" else _sampler_state(config)
    return token_ids + sampler + communicators(config) * _hccl_buffers() + ATTENTION_MASK_BYTES


def _sampler_state(config: VllmConfig) -> int:
    max_num_seqs = config.scheduler_config.max_num_seqs
    vocab_size = config.model_config.get_vocab_size()
    penalty_counts = 4 * max_num_seqs * vocab_size
    grammar_rows = next_power_of_2(max_num_seqs * config.uniform_decode_query_len)
    bitmask_rows = grammar_rows * max(config.max_concurrent_batches, 2) + max_num_seqs
    return penalty_counts + bitmask_rows * cdiv(vocab_size, 8)


def _between_stages(skeleton: Skeleton, num_tokens: int) -> int:
    """A stage's inputs have buffers of their own. torch_npu gives a pair of ranks 20 MB."""
    stage = skeleton.stage
    if not stage.neighbours:
        return 0
    inputs = num_tokens * skeleton.received
    if stage.number > 0:
        model = skeleton.config.model_config
        draft_states = skeleton.output_width - model.get_hidden_size()
        inputs += num_tokens * draft_states * get_dtype_size(model.dtype)
    pair_buffers = 2 * int(os.environ.get("P2P_HCCL_BUFFSIZE") or 20) * MiB_bytes
    # One more communicator returns the samples to the earlier stages.
    return inputs + stage.neighbours * pair_buffers + _hccl_buffers()


def _hccl_buffers() -> int:
    """CANN's page on HCCL_BUFFSIZE: each communicator takes twice its size."""
    return 2 * runtime.hccl_buffer_mib() * MiB_bytes


def _forward(skeleton: Skeleton, rows: int, in_pieces: bool = False) -> int:
    model = skeleton.config.model_config
    exchange = skeleton.exchange
    row_width = skeleton.piece_row_width if in_pieces else skeleton.row_width
    in_a_layer = max(rows * row_width, exchange.values_held(rows))
    between_layers = rows * (skeleton.output_width + 2 * model.get_hidden_size())
    workspace = mc2.WORKSPACE_BYTES if 0 < rows <= exchange.mc2_tokens else 0
    return (in_a_layer + between_layers) * get_dtype_size(model.dtype) + workspace


def _attention_workspace(config: VllmConfig) -> int:
    """The most that a layer of the target or the draft claims while memory is profiled."""
    return max(
        kind.profiled_workspace_bytes(model, config.parallel_config)
        for kind, model in _attention_of(config)
    )


def _graph_workspace(config: VllmConfig) -> int:
    """A workspace reuses an earlier one's block of the pool, unless it is larger than them all."""
    blocks: list[int] = []
    for kind, model in _attention_of(config):
        for size in kind.graph_workspace_bytes(model, config):
            if size > max(blocks, default=0):
                blocks.append(size)
    return sum(blocks)


def _attention_of(config: VllmConfig) -> list[tuple[AttentionKind, ModelConfig]]:
    """The target's kinds, and then those of a draft that has layers of its own making."""
    target = config.model_config
    spec = config.speculative_config
    models = [target]
    if spec is not None and spec.uses_target_hidden_states:
        repeats_target = spec.method == "mtp" or needs_own_draft(target)
        if not repeats_target:
            models.append(spec.draft_model_config)
    return [(kind, model) for model in models for kind in kinds_of(model)]


def _logits(config: VllmConfig, rows: int) -> int:
    model = config.model_config
    tp_size = config.parallel_config.tensor_parallel_size
    whole = rows * model.get_vocab_size() * get_dtype_size(model.dtype)
    if tp_size == 1:
        return whole
    # A rank holds its own columns, the gathered shards, and those joined into rows.
    return whole // tp_size + 2 * whole


def _verified_at_once(config: VllmConfig) -> int:
    """How many requests go in a chunk. vLLM cuts a batch up to bound its fp32 copy of logits."""
    rows = rejection_sampler.get_max_chunk_logits(config.model_config.get_vocab_size())
    return max(rows // config.uniform_decode_query_len, 1)


def most_sampled(config: VllmConfig) -> int:
    """The most requests whose rows of logits exist at once."""
    scheduler = config.scheduler_config
    fitting = scheduler.max_num_batched_tokens // config.uniform_decode_query_len
    num_reqs = min(scheduler.max_num_seqs, fitting)
    spec = config.speculative_config
    if spec is not None and spec.enable_adaptive_verification:
        return min(num_reqs, _verified_at_once(config))
    return num_reqs


def _sampling(config: VllmConfig) -> int:
    model = config.model_config
    scheduler = config.scheduler_config
    query_len = config.uniform_decode_query_len
    rows = most_sampled(config) * query_len
    filtered_rows = rows
    if config.speculative_config is not None:
        filtered_rows = min(rows, _verified_at_once(config) * query_len)
    # vLLM's own profile filters a row of each request.
    filtered_rows = max(filtered_rows, scheduler.max_num_seqs)
    logit_bytes = max(rows, filtered_rows) * get_dtype_size(model.dtype)
    filtering = model.get_vocab_size() * (logit_bytes + filtered_rows * FILTER_BYTES)
    prompt_rows = min(scheduler.max_num_batched_tokens, prompt_logprob.CHUNK_SIZE)
    return max(filtering, _logits(config, max(rows, prompt_rows)))
