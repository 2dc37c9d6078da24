"""What an engine's profile will set aside for activations and graphs, by arithmetic."""

import os

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.utils.math_utils import cdiv, next_power_of_2
from vllm.utils.mem_constants import MiB_bytes
from vllm.v1.worker.gpu.sample import prompt_logprob
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from vllm_ascend.attention.kind import AttentionKind
from vllm_ascend.attention.kinds import kinds_of, needs_own_draft
from vllm_ascend.deployment.memory import media
from vllm_ascend.deployment.memory.skeleton import Skeleton
from vllm_ascend.deployment.plan.config import communicators
from vllm_ascend.deployment.plan.model import Plan

# For each logit: the sampler's fp32 copy, then top-k and top-p's sorted values, indices and result.
FILTER_BYTES = 4 * 4
ATTENTION_MASK_BYTES = 2048 * 2048
GRAPH_BYTES = MiB_bytes  # The least that vLLM sets aside for each of the target's.


def activations(config: VllmConfig, skeleton: Skeleton) -> int:
    """What the runner keeps between steps, and the peak of a step. See worker/peak.py."""
    tokens = config.scheduler_config.max_num_batched_tokens
    model = config.model_config
    outputs = tokens * (skeleton.output_width + model.get_hidden_size()) * model.dtype.itemsize
    sampling = _sampling(skeleton.config) * skeleton.stage.is_last
    held = outputs + max(sampling, _attention_workspace(skeleton.config))
    floor = current_platform.kv_cache_transient_reserve_bytes(config)
    images = media.count(skeleton.config)
    forward = _forward(skeleton, tokens) + skeleton.workspace
    peak = max(images.cache + max(forward, held), images.tower, floor)
    buffers = skeleton.draft_buffers + _between_stages(skeleton, outputs)
    return _kept(skeleton.config) + images.kept + buffers + peak


def graphs(plan: Plan, skeleton: Skeleton) -> int:
    """Graphs share one pool, so the largest decides. A draft's holds its logits too."""
    if not plan.num_graphs or not envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS:
        return 0
    config = skeleton.config
    rows = max(graph.rows for graph in plan.target_graphs + plan.draft_graphs)
    pool = _forward(skeleton, rows) + _graph_workspace(config) + _draft_logits(plan, config)
    outputs = rows * skeleton.output_width * config.model_config.dtype.itemsize
    return pool + outputs + len(plan.target_graphs) * GRAPH_BYTES


def _draft_logits(plan: Plan, config: VllmConfig) -> int:
    if not plan.draft_graphs:
        return 0
    spec, vocabulary = config.speculative_config, config.model_config.get_vocab_size()
    rows = max(graph.rows for graph in plan.draft_graphs)
    if plan.deployment.eagle_layers:  # It scores one row of each request.
        rows = min(rows, plan.deployment.max_num_seqs)
    columns = getattr(spec.draft_model_config.hf_config, "draft_vocab_size", None)
    if not columns or spec.draft_sample_method == "probabilistic":  # Those are widened.
        columns = vocabulary
    return _logits(config, rows) * columns // vocabulary


def _kept(config: VllmConfig) -> int:
    model = config.model_config
    seqs, vocabulary = config.scheduler_config.max_num_seqs, model.get_vocab_size()
    histories = 4 * seqs * (model.max_model_len + vocabulary)  # Tokens, and counts for penalties.
    mask_rows = next_power_of_2(seqs * config.uniform_decode_query_len)
    masks = (mask_rows * max(config.max_concurrent_batches, 2) + seqs) * cdiv(vocabulary, 8)
    return histories + masks + communicators(config) * _hccl_buffers() + ATTENTION_MASK_BYTES


def _between_stages(skeleton: Skeleton, outputs: int) -> int:
    """A stage's inputs have buffers of their own. torch_npu gives a pair of ranks 20 MB."""
    stage = skeleton.stage
    pairs = stage.neighbours * 2 * int(os.environ.get("P2P_HCCL_BUFFSIZE") or 20) * MiB_bytes
    return outputs * (stage.number > 0) + pairs + _hccl_buffers() * bool(stage.neighbours)


def _hccl_buffers() -> int:
    """CANN's page on HCCL_BUFFSIZE: each communicator takes twice that, 200 MB by default."""
    return 2 * int(os.environ.get("HCCL_BUFFSIZE") or 200) * MiB_bytes


def _forward(skeleton: Skeleton, rows: int) -> int:
    model = skeleton.config.model_config
    width = skeleton.row_width + skeleton.output_width + 2 * model.get_hidden_size()
    return rows * width * model.dtype.itemsize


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
        for size in kind.graph_workspace_bytes(model, config.parallel_config):
            if size > max(blocks, default=0):
                blocks.append(size)
    return sum(blocks)


def _attention_of(config: VllmConfig) -> list[tuple[AttentionKind, ModelConfig]]:
    """The target's kinds, and then those of a draft that has layers of its own making."""
    target, spec = config.model_config, config.speculative_config
    models = [target]
    if spec is not None and spec.uses_target_hidden_states:
        repeats_target = spec.method == "mtp" or needs_own_draft(target)
        if not repeats_target:
            models.append(spec.draft_model_config)
    return [(kind, model) for model in models for kind in kinds_of(model)]


def _logits(config: VllmConfig, rows: int) -> int:
    """Under tensor parallelism: this rank's columns, the gathered shards, and their rows joined."""
    model, tp = config.model_config, config.parallel_config.tensor_parallel_size
    whole = rows * model.get_vocab_size() * model.dtype.itemsize
    return whole if tp == 1 else 2 * whole + whole // tp


def _verified_at_once(config: VllmConfig) -> int:
    """Requests. vLLM verifies more in chunks, to bound its fp32 copy of their logits."""
    rows = rejection_sampler.get_max_chunk_logits(config.model_config.get_vocab_size())
    return max(rows // config.uniform_decode_query_len, 1)


def most_sampled(config: VllmConfig) -> int:
    """The most requests whose rows of logits exist at once."""
    scheduler, spec = config.scheduler_config, config.speculative_config
    fitting = scheduler.max_num_batched_tokens // config.uniform_decode_query_len
    adaptive = spec is not None and spec.enable_adaptive_verification
    return min(scheduler.max_num_seqs, fitting, _verified_at_once(config) if adaptive else fitting)


def _sampling(config: VllmConfig) -> int:
    model, scheduler = config.model_config, config.scheduler_config
    vocabulary, length = model.get_vocab_size(), config.uniform_decode_query_len
    rows = chunk = most_sampled(config) * length
    if config.speculative_config is not None:
        chunk = min(rows, _verified_at_once(config) * length)
    chunk = max(chunk, scheduler.max_num_seqs)  # vLLM's own profile filters a row of each.
    filtering = vocabulary * (max(rows, chunk) * model.dtype.itemsize + chunk * FILTER_BYTES)
    prompt = min(scheduler.max_num_batched_tokens, prompt_logprob.CHUNK_SIZE)
    return max(filtering, _logits(config, max(rows, prompt)))
