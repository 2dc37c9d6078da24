"""What the checkpoints of both tools share: the way from a layer of vLLM's to its method."""

import re
from typing import Any

import torch
from transformers import PreTrainedConfig
from typing_extensions import override
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_ascend.checkpoints.schemes import Scheme

# vLLM's drafts do not tell their configuration what they fuse.
FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


class AscendQuantConfig(QuantizationConfig):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._first_draft_layer: int | None = None

    def scheme_of(self, layer: torch.nn.Module, name: str) -> Scheme | None:
        """The scheme of one matrix, by its name in the checkpoint. None if it is not quantised."""
        raise NotImplementedError

    def has_tensor(self, name: str) -> bool:
        return False

    def saved_names(self, layer: torch.nn.Module, prefix: str) -> list[str]:
        """The checkpoint's names for the matrices that vLLM has made one layer of."""
        if (first := self._first_draft_layer) is not None:
            prefix = prefix.removeprefix("model.")
            prefix = re.sub(r"(?<=^layers\.)\d+", lambda index: str(int(index[0]) - first), prefix)
            # vLLM's Qwen3 EAGLE3 names this layer as if it lay outside attention.
            prefix = re.sub(r"(?<=\d\.)qkv_proj$", "self_attn.qkv_proj", prefix)
        if isinstance(layer, RoutedExperts):
            matrices = [
                layer.ckpt_gate_proj_name,
                layer.ckpt_up_proj_name,
                layer.ckpt_down_proj_name,
            ]
            return [f"{prefix}.0.{matrix}" for matrix in matrices]
        if self.has_tensor(f"{prefix}.weight"):
            return [prefix]
        parent, dot, last = prefix.rpartition(".")
        parts = (FUSED | self.packed_modules_mapping).get(last, [last])
        return [parent + dot + part for part in parts]

    @override
    def maybe_update_config(
        self,
        model_name: str,
        hf_config: PreTrainedConfig | None = None,
        revision: str | None = None,
    ) -> None:
        # vLLM numbers a draft's layers after its target's. checkpoints/trainers.py notes where.
        self._first_draft_layer = getattr(hf_config, "first_layer", None)

    @override
    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        # deployment/refusals/ turns float32 down, with a better message than vLLM's.
        return [torch.bfloat16, torch.float16, torch.float32]

    @override
    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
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
        if isinstance(layer, LinearBase) and scheme.linear_method:
            return resolve_obj_by_qualname(f"{__package__}.{scheme.linear_method}")(scheme)
        if isinstance(layer, RoutedExperts) and scheme.moe_method:
            method_class = resolve_obj_by_qualname(f"{__package__}.{scheme.moe_method}")
            return method_class(layer.moe_config, scheme)
        if isinstance(layer, LinearBase):
            raise ValueError(
                f"{prefix} is quantised in a way that Ascend serves only for routed experts. "
                "Use a checkpoint whose other layers are W8A8 or unquantised."
            )
        raise ValueError(f"A quantised {prefix} is not supported on Ascend. Leave it out.")


class StandaloneQuantConfig(AscendQuantConfig):
    """For a format whose configuration does not also subclass one of vLLM's."""

    @classmethod
    @override
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    @override
    def get_config_filenames() -> list[str]:
        return []  # vLLM has already read hf_quant_config.json, if config.json said nothing.
