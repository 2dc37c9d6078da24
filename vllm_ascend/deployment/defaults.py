"""Fills in what the user left unset, from the plan, and checks what they did set."""

import copy
import os

import torch
from vllm.config import CompilationMode, CUDAGraphMode, EngramConfig, VllmConfig
from vllm.config.utils import is_runtime_default
from vllm.logger import init_logger

from vllm_ascend.attention.kinds import cache_kind_of
from vllm_ascend.deployment.plan import report
from vllm_ascend.deployment.plan.config import deployment_of, plan_of
from vllm_ascend.deployment.plan.model import default_sizes
from vllm_ascend.deployment.settings import review
from vllm_ascend.device.chips import BLOCK_SIZE, Chip
from vllm_ascend.graph.sizes import graph_sizes
from vllm_ascend.graph.streams import driver_has_limit
from vllm_ascend.transfer.connectors import disaggregated_role

logger = init_logger(f"vllm.{__name__}")

WORKER = "vllm_ascend.worker.worker.AscendWorker"
DEFAULT_MODE = CUDAGraphMode.FULL_AND_PIECEWISE
MODE_BY_LEVEL = {0: CUDAGraphMode.NONE, 1: CUDAGraphMode.PIECEWISE}
# These rule out capture, by torch_npu's NPUGraph.cpp and the official plugin's design notes on
# ACL graphs.
NO_CAPTURE = {"TASK_QUEUE_ENABLE": "2", "ASCEND_LAUNCH_BLOCKING": "1"}


def apply_defaults(config: VllmConfig, chip: Chip) -> None:
    """vLLM calls this again whenever it copies the configuration, so it is idempotent."""
    compilation = config.compilation_config
    compilation.mode = CompilationMode.NONE
    mode_is_unset = is_runtime_default(compilation.cudagraph_mode)
    if mode_is_unset:
        compilation.cudagraph_mode = _default_mode(config)
    if config.model_config.runner_type != "pooling":
        _keep_logits_narrow(config)
    elif compilation.cudagraph_mode:  # vLLM makes the same change, but after sizes are chosen.
        compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE
    _choose_block_size(config)
    config.cache_config.kv_cache_layout = cache_kind_of(config.model_config).kv_cache_layout.name
    if config.engram_config is not None:  # vLLM would make groups of ranks to share host memory.
        config.engram_config = EngramConfig(cpu_offload=False, dp_shared_memory=False)
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = WORKER
    spec = config.speculative_config
    if spec is not None and spec.attention_backend is None:
        spec.attention_backend = config.attention_config.backend  # vLLM would choose afresh.
    _fit_scheduler_to_drafts(config, chip)
    _choose_graph_sizes(config, chip)
    if mode_is_unset and compilation.cudagraph_mode == DEFAULT_MODE and not _fits(config, chip):
        logger.warning_once("Prompts run eagerly: in pieces, your sizes take too many streams.")
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY


def _choose_block_size(config: VllmConfig) -> None:
    cache = config.cache_config
    # vLLM enlarges a hybrid's blocks until one holds a state.
    may_be_larger = cache_kind_of(config.model_config).holds_states
    if cache.block_size == BLOCK_SIZE or (may_be_larger and cache.block_size % BLOCK_SIZE == 0):
        return
    if cache.user_specified_block_size:
        because = f"its attention reads blocks of {BLOCK_SIZE}"
        review.note_ignored(config, f"--block-size {cache.block_size}", because)
        cache.user_specified_block_size = False
    cache.block_size = BLOCK_SIZE


def _keep_logits_narrow(config: VllmConfig) -> None:
    """Off CUDA, vLLM would copy the whole output matrix to fp32 in every step."""
    spec = config.speculative_config
    for model in (config.model_config, spec.draft_model_config if spec else None):
        if model is not None and model.head_dtype == torch.float32 != model.dtype:
            review.note_ignored(config, "head_dtype float32", "logits have the model's dtype")
            model.hf_config.head_dtype = "model"


def _default_mode(config: VllmConfig) -> CUDAGraphMode:
    if config.optimization_level in MODE_BY_LEVEL:
        return MODE_BY_LEVEL[config.optimization_level]
    if disaggregated_role(config) == "kv_consumer" and _arrivals_look_like_decodes(config):
        return CUDAGraphMode.FULL_DECODE_ONLY
    return DEFAULT_MODE


def _arrivals_look_like_decodes(config: VllmConfig) -> bool:
    """Whether vLLM pads every request that reaches a decode server to a verification's rows."""
    spec = config.speculative_config
    if spec is None:
        return True
    if spec.uses_dynamic_speculative_decoding() or config.num_reprefillable_tokens > 1:
        return False
    # Beside recurrent states it does not pad across the end of a block.
    return not cache_kind_of(config.model_config).holds_states


def _fits(config: VllmConfig, chip: Chip) -> bool:
    """Whether the streams safely hold the pieces of the sizes at which vLLM will arrive."""
    resolved = copy.copy(config)
    resolved.compilation_config = copy.copy(config.compilation_config)
    resolved._set_cudagraph_sizes()
    plan = plan_of(resolved, chip)
    return not plan.prompt_sizes or plan.num_graphs <= plan.deployment.streams.safe_graphs


def _fit_scheduler_to_drafts(config: VllmConfig, chip: Chip) -> None:
    scheduler = config.scheduler_config
    deployment = deployment_of(config, chip)
    verify_len = deployment.verify_len
    if deployment.admitted < deployment.max_active_seqs:
        if scheduler.max_num_active_seqs is not None:
            logger.warning("Lowering --max-num-active-seqs to %d.", deployment.admitted)
        scheduler.max_num_active_seqs = deployment.admitted
    if 0 < scheduler.long_prefill_token_threshold < verify_len:
        # vLLM 0.36.0 cuts a padded one-token prompt at this, then asserts that it is whole.
        logger.warning(
            "Raising --long-prefill-token-threshold from %d to %d, the rows of one verification.",
            scheduler.long_prefill_token_threshold,
            verify_len,
        )
        scheduler.long_prefill_token_threshold = verify_len


def _choose_graph_sizes(config: VllmConfig, chip: Chip) -> None:
    """Each kind of graph gets our sizes only if the user gave neither its sizes nor its largest."""
    compilation = config.compilation_config
    has_legacy_sizes = (
        compilation.cudagraph_capture_sizes is not None
        or compilation.max_cudagraph_capture_size is not None
    )
    if not compilation.cudagraph_mode or has_legacy_sizes:
        return
    deployment = deployment_of(config, chip)
    given_decode_sizes = compilation.decode_cudagraph_capture_request_sizes
    max_decode_requests = compilation.max_decode_cudagraph_capture_requests
    if given_decode_sizes is None and max_decode_requests is not None:
        given_decode_sizes = graph_sizes(min(max_decode_requests, deployment.max_num_seqs))
    sizes = default_sizes(deployment, given_decode_sizes)
    if given_decode_sizes is None:
        compilation.decode_cudagraph_capture_request_sizes = sizes.decode_requests
    if compilation.max_decode_cudagraph_capture_tokens is None:
        compilation.max_decode_cudagraph_capture_tokens = sizes.decode_token_cap
    if (
        compilation.prefill_cudagraph_capture_token_sizes is None
        and compilation.max_prefill_cudagraph_capture_tokens is None
    ):
        compilation.prefill_cudagraph_capture_token_sizes = sizes.prefill_tokens


def check_plan(config: VllmConfig, chip: Chip, driver: str | None) -> None:
    plan = plan_of(config, chip)
    for name, value in NO_CAPTURE.items():
        if plan.num_graphs and os.environ.get(name) == value:
            raise ValueError(f"{name}={value} rules out graphs. Unset it, or pass --enforce-eager.")
    adaptive = plan.deployment.adaptive and plan.deployment.mode.has_full_cudagraphs()
    if adaptive and all(graph.pieces > 1 for graph in plan.target_graphs):
        raise ValueError(
            "Adaptive verification times whole graphs, and these settings capture none. Drop the "
            "capture sizes from --compilation-config, or enable_adaptive_verification."
        )
    if not plan.fits_streams and driver_has_limit(driver):
        raise ValueError(f"Under driver {driver}, {report.stream_limit(plan)}")
    for limit in report.limits(plan):
        logger.warning_once("%s", str(limit))
