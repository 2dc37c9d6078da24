"""The proposers. vLLM's do the drafting; ours have a graph for every batch."""

import copy

from typing_extensions import override
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

from vllm_ascend.plan.config import draft_token_cap


class AscendDFlashProposer(DFlashSpeculator):
    vllm_config: VllmConfig

    @override
    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        compilation = copy.copy(self.vllm_config.compilation_config)
        compilation.max_cudagraph_capture_size = draft_token_cap(self.vllm_config)
        shared, self.vllm_config = self.vllm_config, copy.copy(self.vllm_config)
        self.vllm_config.compilation_config = compilation
        super().init_cudagraph_manager(cudagraph_mode)
        self.vllm_config = shared


class AscendDFlash2Proposer(AscendDFlashProposer, DFlash2Speculator):
    pass


class AscendDSparkProposer(AscendDFlashProposer, DSparkSpeculator):
    pass
