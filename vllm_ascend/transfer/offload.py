"""Keeps blocks of the KV cache in host memory. vLLM imports this when it builds the connector."""

import torch
from typing_extensions import override
from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

# By name, since the API server imports this too, and needs no copies.
DeviceRuntimeFactory.register(PlatformEnum.OOT, f"{__package__}.offload_copies", "AscendRuntime")


class OffloadingConnector(offloading_connector.OffloadingConnector):
    @override
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        from vllm_ascend.transfer.offload_copies import pinning_exact_sizes

        with pinning_exact_sizes():
            super().register_kv_caches(kv_caches)
