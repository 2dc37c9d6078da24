"""What the two formats share: the way from a layer of vLLM's to its method."""

import re
from typing import Any

import torch
from typing_extensions import override
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_ascend.quantization.experts import Int8MoEMethod
from vllm_ascend.quantization.linear import Int8LinearMethod, Scheme

# vLLM's drafts do not tell their configuration what they fuse.
FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


class Int8Config(QuantizationConfig):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._first_draft_layer: int | None = None

    def scheme_of(self, layer: torch.nn.Module, name: str) -> Scheme | None:
        """For one matrix, by its name in the checkpoint. None if it is not quantised."""
        raise NotImplementedError

    def has_tensor(self, name: str) -> bool:
        return False

    def saved_names(self, layer: Any, prefix: str) -> list[str]:
        """The checkpoint's names for what vLLM has made one layer of."""
        if (first := self._first_draft_layer) is not None:
            prefix = prefix.removeprefix("model.")
            prefix = re.sub(r"(?<=^layers\.)\d+", lambda n: str(int(n[0]) - first), prefix)
        if isinstance(layer, RoutedExperts):
            parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
            return [f"{prefix}.0.{part}" for part in parts]
        parent, dot, last = prefix.rpartition(".")
        parts = (FUSED | self.packed_modules_mapping).get(last, [last])
        return (
            [prefix] if self.has_tensor(f"{prefix}.weight") else [parent + dot + p for p in parts]
        )

    @override
    def maybe_update_config(self, model_name: str, hf_config: Any = None, **options: Any) -> None:
        # vLLM numbers a draft's layers after its target's. checkpoints/trainers.py notes where.
        self._first_draft_layer = getattr(hf_config, "first_layer", None)

    @override
    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]  # refusals/ speaks for the last.

    @override
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts | VocabParallelEmbedding):
            return None
        names = self.saved_names(layer, prefix)
        scheme, *others = {self.scheme_of(layer, name) for name in names}
        if others:
            raise ValueError(
                f"{', '.join(names)} are quantised in different ways, but run as one layer. "
                "Quantise them alike."
            )
        if scheme is None:
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if isinstance(layer, LinearBase):
            return Int8LinearMethod(scheme)
        if isinstance(layer, RoutedExperts):
            return Int8MoEMethod(layer.moe_config, scheme.by_channel)
        raise ValueError(f"A quantised {prefix} is not supported on Ascend. Leave it out.")
