"""A worker whose KDA layers promise to save states in mid-prefill, as vLLM's own do."""

from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention

from vllm_ascend.attention.recurrent.kda import KdaLayer
from vllm_ascend.worker.worker import AscendWorker


class PromisingWorker(AscendWorker):
    def init_device(self):
        promise = KimiGatedDeltaNetAttention.get_cache_checkpoint_alignment
        KdaLayer.get_cache_checkpoint_alignment = promise
        super().init_device()
