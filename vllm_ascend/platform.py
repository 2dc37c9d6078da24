"""The Ascend platform. vLLM imports this very early, so most imports here are local."""

import os
from typing import TYPE_CHECKING, cast

import torch
from typing_extensions import override
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_ascend.deployment import migration
from vllm_ascend.device import numa, runtime
from vllm_ascend.graph.sizes import graph_sizes

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams
    from vllm.config import ParallelConfig, VllmConfig
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.inputs import EngineInput
    from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
    from vllm.v1.attention.backends.mla.prefill.selector import MLAPrefillSelectorConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from vllm_ascend.deployment.memory.logprobs import Limits
    from vllm_ascend.transfer.mooncake.params import RequestCheck


class AscendPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "npu"
    device_type = "npu"
    dispatch_key = "PrivateUse1"
    dist_backend = "hccl"
    simple_compile_backend = "eager"
    device_control_env_var = "ASCEND_RT_VISIBLE_DEVICES"
    ray_device_key = "NPU"
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"]
    # vLLM gives validate_request no configuration. A front end builds its own before it serves.
    _logprob_limits: "Limits | None" = None
    _transfer_check: "RequestCheck | None" = None

    # Configuration

    @property
    @override
    def supported_dtypes(self) -> list[torch.dtype]:
        # Without fp32, vLLM would round a pooler's scores to 16 bits, and a reranker's would tie.
        # It is never chosen for a whole model, and --dtype float32 is refused.
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    @override
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm_ascend import quantization
        from vllm_ascend.deployment import balancing, int8_cache
        from vllm_ascend.deployment.defaults import apply_defaults
        from vllm_ascend.deployment.refusals import config
        from vllm_ascend.deployment.settings import review
        from vllm_ascend.errors import refuse
        from vllm_ascend.transfer import connectors, multi

        if vllm_config.model_config is not None:
            review.drop_kernel_choices(vllm_config)
            quantization.detect(vllm_config)
            int8_cache.adopt_official_key(vllm_config)
            balancing.adopt_official_keys(vllm_config)
            multi.check_children(vllm_config)
            multi.adopt_offloading_size(vllm_config)
            connectors.adopt(vllm_config)
            additional_config = cast(dict[str, object], vllm_config.additional_config)
            refuse([*config.causes(vllm_config), *migration.causes(additional_config)])
            apply_defaults(vllm_config, runtime.current_chip())

    @classmethod
    @override
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm_ascend.deployment.defaults import check_plan
        from vllm_ascend.deployment.memory import logprobs
        from vllm_ascend.deployment.settings.review import review_of
        from vllm_ascend.transfer.mooncake.params import request_check

        if vllm_config.model_config is not None:
            check_plan(vllm_config, runtime.current_chip(), runtime.driver_version())
        if review_of(vllm_config):  # The copy that vLLM makes for a draft must not set the limits.
            cls._logprob_limits = logprobs.limits(vllm_config)
            cls._transfer_check = request_check(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.numa_bind and parallel.numa_bind_nodes is None:
            parallel.numa_bind_nodes = cls._numa_nodes(parallel)
        if parallel.nnodes_within_dp > 1 and parallel.assigned_physical_gpu_ids is None:
            # Otherwise vLLM tells a rank's node by the number of cards that it sees.
            num_cards = min(parallel.local_world_size, torch.npu.device_count())
            parallel.assigned_physical_gpu_ids = [
                cls.device_id_to_physical_device_id(index) for index in range(num_cards)
            ]
        # A forked child cannot use an initialised runtime, and vLLM checks only for CUDA's.
        if torch.npu.is_initialized():
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    @override
    def supports_eplb(cls) -> bool:
        return True

    @classmethod
    @override
    def check_and_update_eplb_config(cls, parallel_config: "ParallelConfig") -> None:
        """vLLM would choose NIXL wherever it is installed. The settings table refuses others."""
        eplb_config = parallel_config.eplb_config
        eplb_config.policy = eplb_config.policy or "default"
        eplb_config.communicator = eplb_config.communicator or "torch_gloo"

    @classmethod
    def _numa_nodes(cls, parallel: "ParallelConfig") -> list[int]:
        """vLLM does the binding, but asks get_all_device_numa_nodes only of its own platforms."""
        if parallel.numa_bind_cpus:
            return numa.nodes_of_cpu_lists(parallel.numa_bind_cpus)
        cards = parallel.assigned_physical_gpu_ids or [
            cls.visible_device_id_to_physical_device_id(index)
            for index in range(torch.npu.device_count())
        ]
        return numa.nodes_of_cards(cards, runtime.current_chip())

    @classmethod
    @override
    def validate_request(
        cls, processed_inputs: "EngineInput", params: "SamplingParams | PoolingParams"
    ) -> None:
        from vllm import SamplingParams

        if not isinstance(params, SamplingParams):
            return
        if cls._logprob_limits:
            cls._logprob_limits.check(params)
        if cls._transfer_check:
            cls._transfer_check.check(params)

    # Device

    @classmethod
    @override
    def get_device_name(cls, device_id: int = 0) -> str:
        return torch.npu.get_device_name(device_id)

    @classmethod
    @override
    def set_device(cls, device: torch.device) -> None:
        torch.npu.set_device(device)

    @classmethod
    @override
    def manual_seed_all(cls, seed: int) -> None:
        torch.npu.manual_seed_all(seed)

    @classmethod
    @override
    def get_current_memory_usage(cls, device: torch.types.Device = None) -> float:
        return torch.npu.memory_allocated(device)

    @classmethod
    @override
    def num_compute_units(cls, device_id: int = 0) -> int:
        return runtime.vector_cores()

    @classmethod
    @override
    def get_device_communicator_cls(cls) -> str:
        return "vllm_ascend.distributed.communicator.HcclCommunicator"

    # Operators

    @classmethod
    @override
    def import_kernels(cls) -> None:
        """vLLM's compiled kernels are CUDA's, and absent from a build for a card."""

    @classmethod
    @override
    def import_ir_kernels(cls) -> None:
        import vllm_ascend.ops  # noqa: F401

    @classmethod
    @override
    def get_default_ir_op_priority(cls, vllm_config: "VllmConfig") -> "IrOpPriorityConfig":
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["ascend", "native"], gelu_and_mul_sparse=["native"])

    @classmethod
    @override
    def register_triton_kernel_overrides(cls) -> None:
        from vllm_ascend.kernels.runner import overrides

        overrides.register()

    @classmethod
    @override
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum | None",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from vllm.utils.import_utils import resolve_obj_by_qualname

        from vllm_ascend.attention.selector import backend_path

        path = backend_path(selected_backend, attn_selector_config)
        reasons = resolve_obj_by_qualname(path).validate_configuration(
            # Sinks are refused once the whole model is built, with any other causes.
            device_capability=None,
            **attn_selector_config._asdict() | {"has_sink": False},
        )
        if reasons:
            raise ValueError(f"Ascend's attention cannot serve this model: {'; '.join(reasons)}.")
        return path

    @classmethod
    @override
    def get_mla_prefill_backend_cls(
        cls, mla_selector_config: "MLAPrefillSelectorConfig"
    ) -> "type[MLAPrefillBackend]":
        from vllm_ascend.attention.latent.base import NoPrefillBackend

        return cast("type[MLAPrefillBackend]", NoPrefillBackend)

    @classmethod
    @override
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    @override
    def get_kv_cache_config_builder_cls(cls, vllm_config: "VllmConfig") -> str:
        return "vllm_ascend.attention.cache.AscendCacheBuilder"

    @classmethod
    @override
    def kv_cache_transient_reserve_bytes(cls, vllm_config: "VllmConfig") -> int:
        from vllm_ascend.attention.selector import unprofiled_workspace_bytes

        return unprofiled_workspace_bytes(vllm_config)

    @classmethod
    @override
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """The runner binds caches by layer name, so a draft may repeat a layer's number."""

    # Graphs

    @classmethod
    @override
    def support_static_graph_mode(cls) -> bool:
        return True

    @classmethod
    @override
    def is_current_stream_capturing(cls) -> bool:
        return torch.npu.is_current_stream_capturing()

    @classmethod
    @override
    def get_decode_cudagraph_capture_grid(cls, max_requests: int) -> list[int]:
        return graph_sizes(max_requests)

    @classmethod
    @override
    def get_varlen_decode_cudagraph_capture_grid(
        cls, max_tokens: int, dense_head: bool = False
    ) -> list[int]:
        return graph_sizes(max_tokens)
