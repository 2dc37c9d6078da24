"""The proposers. vLLM's do the drafting; ours give attention exact lengths, and more graphs."""

import copy
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

from vllm_ascend.attention.fused import read_lengths_from
from vllm_ascend.attention.ledger import LengthLedger
from vllm_ascend.plan.config import draft_token_cap


class AscendDFlashProposer(DFlashSpeculator):
    vllm_config: VllmConfig

    def use_ledger(self, ledger: LengthLedger) -> bool:
        return read_lengths_from(
            lambda common: ledger.draft_lengths(common, self._batch), self.attn_groups
        )

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        compilation = copy.copy(self.vllm_config.compilation_config)
        compilation.max_cudagraph_capture_size = draft_token_cap(self.vllm_config)
        shared, self.vllm_config = self.vllm_config, copy.copy(self.vllm_config)
        self.vllm_config.compilation_config = compilation
        super().init_cudagraph_manager(cudagraph_mode)
        self.vllm_config = shared

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._batch = input_batch
        return super().propose(input_batch, *args, **kwargs)


class AscendDFlash2Proposer(AscendDFlashProposer, DFlash2Speculator):
    pass


class AscendDSparkProposer(AscendDFlashProposer, DSparkSpeculator):
    pass
