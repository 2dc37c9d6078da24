"""Reads a deployment and its plan out of vLLM's configuration."""

from typing import TYPE_CHECKING, cast

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens

from vllm_ascend.attention.kinds import kinds_of
from vllm_ascend.attention.latent.shards import has_own_communicator
from vllm_ascend.deployment.plan.model import Deployment, Plan, Sizes
from vllm_ascend.deployment.plan.stages import Stage, upper_bound
from vllm_ascend.device import runtime
from vllm_ascend.device.chips import Chip
from vllm_ascend.distributed.groups import may_use_mc2
from vllm_ascend.graph.streams import StreamBudget, stream_budget
from vllm_ascend.spec_decode.options import lookup_only_tokens, uses_several_modules
from vllm_ascend.transfer.connectors import disaggregated_role

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig


def communicators(config: VllmConfig) -> int:
    """How many a rank has within its stage."""
    parallel = config.parallel_config
    count = 0
    if parallel.tensor_parallel_size > 1:
        count += 1
    if has_own_communicator(parallel):
        count += 1
    # A dense model's data-parallel ranks are separate engines, and share none.
    if config.model_config.is_moe and parallel.data_parallel_size > 1:
        count += 1
    return count


def _stream_budget(config: VllmConfig, chip: Chip, stage: Stage) -> StreamBudget:
    parallel = config.parallel_config
    is_moe = config.model_config.is_moe
    # MC2 has a communicator of its own, which in a graph takes the place of the gather's.
    outside_graphs = stage.communicators
    in_graphs = communicators(config)
    if may_use_mc2(config):
        if any(kind.gathers_rows for kind in kinds_of(config.model_config)):
            in_graphs += 1
        else:
            outside_graphs += 1
    return stream_budget(
        chip,
        driver=runtime.driver_version(),
        communicators=in_graphs,
        ranks=parallel.tensor_parallel_size * (parallel.data_parallel_size if is_moe else 1),
        expert_parallel=is_moe and parallel.enable_expert_parallel,
        aiv=runtime.hccl_uses_vector_cores(),
        outside_graphs=outside_graphs,
    )


def deployment_of(config: VllmConfig, chip: Chip, stage: Stage | None = None) -> Deployment:
    stage = stage or upper_bound(config)
    scheduler = config.scheduler_config
    spec = config.speculative_config
    mode = config.compilation_config.cudagraph_mode
    adaptive = spec is not None and spec.enable_adaptive_verification
    if adaptive and mode == CUDAGraphMode.FULL:  # vLLM's runner will make the same change.
        breakable = config.compilation_config.use_breakable_cudagraph
        mode = CUDAGraphMode.FULL_AND_PIECEWISE if breakable else CUDAGraphMode.FULL_DECODE_ONLY
    draft_block = 0
    eagle_layers = 0
    drafts = spec is not None and not spec.prefill_context_kv_only
    if spec is not None and drafts and not spec.enforce_eager and stage.is_last:
        if spec.method in ("dflash", "dspark"):
            draft_block = cast("DFlashSpeculatorConfig", spec.speculator_config).num_query_tokens
        elif spec.method == "eagle3":
            eagle_layers = spec.draft_model_config.get_total_num_hidden_layers()
        elif spec.method == "mtp":
            eagle_layers = 1
    pools = config.model_config.runner_type == "pooling"
    return Deployment(
        max_num_seqs=scheduler.max_num_seqs,
        max_active_seqs=scheduler.max_num_active_seqs or scheduler.max_num_seqs,
        token_budget=min(
            scheduler.max_num_batched_tokens,
            scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens,
        ),
        max_model_len=config.model_config.max_model_len,
        mode=mode,
        layers=stage.breaks,
        streams=_stream_budget(config, chip, stage),
        verify_len=config.uniform_decode_query_len,
        verify_lens=config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len),
        adaptive=adaptive,
        draft_block=draft_block,
        eagle_layers=eagle_layers,
        has_mtp_modules=spec is not None and uses_several_modules(spec),
        lookup_only=lookup_only_tokens(spec) if spec else 0,
        batched_tokens=scheduler.max_num_batched_tokens,
        decodes=disaggregated_role(config) != "kv_producer" and not pools,
        pools=pools,
        has_adapters=config.lora_config is not None,
    )


def draft_token_cap(config: VllmConfig) -> int:
    """vLLM stops a draft's graphs at the target's largest, which dynamic K can leave smaller."""
    compilation = config.compilation_config
    cap = compilation.max_decode_cudagraph_capture_tokens or compilation.max_cudagraph_capture_size
    return min(cap or 0, config.scheduler_config.max_num_batched_tokens)


def plan_of(config: VllmConfig, chip: Chip, stage: Stage | None = None) -> Plan:
    """Call it once vLLM has resolved the capture sizes."""
    compilation = config.compilation_config
    sizes = Sizes(
        decode_requests=compilation.decode_cudagraph_capture_request_sizes or [],
        prefill_tokens=compilation.prefill_cudagraph_capture_token_sizes or [],
        decode_token_cap=decode_cudagraph_capture_max_tokens(compilation),
        draft_token_cap=draft_token_cap(config),
    )
    return Plan(deployment_of(config, chip, stage), sizes)


def resolve_sizes_again(config: VllmConfig) -> None:
    """Call it after a change to the sizes of decode or prefill graphs."""
    compilation = config.compilation_config
    # vLLM derives these two where they are None, and refuses to copy a configuration in which
    # they are stale.
    compilation.cudagraph_capture_sizes = None  # type: ignore[assignment]
    compilation.max_cudagraph_capture_size = None  # type: ignore[assignment]
    config._set_cudagraph_sizes()
