"""vLLM's two managers. They keep their caches and eviction, and get our slots and checks."""

import json
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.layers import LoRAMapping
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LRUCacheLoRAModelManager
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

from vllm_ascend.errors import refuse, sentence_of
from vllm_ascend.lora import origin, saved
from vllm_ascend.lora.slots import RowMask, Slots
from vllm_ascend.lora.targets import Part, targets_of


class SlotManager(LRUCacheLoRAModelManager):
    # Of a layer, vLLM's manager needs only `set_lora` and `reset_lora`.
    modules: dict[str, Slots]  # type: ignore[assignment]

    @override
    def _init_punica_wrapper(self, max_num_batched_tokens: int, vllm_config: VllmConfig) -> None:
        self.supports_mm = False  # A vision tower takes no adapters.
        self._mask = RowMask(self.max_num_batched_tokens, self.lora_slots, self.device)

    @override
    def _create_lora_modules(self) -> None:
        self.unsupported_lora_modules: set[str] = set()
        self.disabled_embedding_modules: set[str] = set()
        dtype = cast(torch.dtype, self.lora_config.lora_dtype)
        for path, target in targets_of(self.model, self.lora_config).items():
            self.modules[path] = Slots(target, self._mask, dtype)

    @override
    def _set_adapter_mapping(self, mapping: LoRAMapping) -> None:
        had_adapters = self._mask.has_adapters
        self._mask.set(mapping.index_mapping, self.lora_index_to_id)
        if self._mask.has_adapters != had_adapters:
            for slots in self.modules.values():
                slots.need_float_input(self._mask.has_adapters)

    @override
    def create_dummy_lora(self, lora_id: int, rank: int, *args: Any, **kwargs: Any) -> LoRAModel:
        return LoRAModel(lora_id, rank, loras={})  # An empty slot takes as long as a full one.

    @override
    def _create_merged_loras_inplace(self, lora_model: LoRAModel) -> None:
        """Loading has done that, while a failure could still evict nothing."""


class AscendLoRAManager(LRUCacheWorkerLoRAManager):
    _manager_cls = SlotManager
    _adapter_manager: SlotManager

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(
            vllm_config, device, embedding_modules={}, lora_model_cls=saved.SavedAdapter
        )
        self._model_config = vllm_config.model_config
        self._served_parts: dict[str, Part] = {}

    def settle_served_layers(self) -> None:
        """Every rank must call it, after a step with adapters has shown which layers they reach."""
        own_parts = {
            path: part
            for slots in self._adapter_manager.modules.values()
            if slots.gets_step_rows
            for path, part in slots.target.parts.items()
        }
        group = get_pp_group()
        stages = [own_parts] * group.world_size
        if group.world_size > 1:
            dist.all_gather_object(stages, own_parts, group=group.cpu_group)
        self._served_parts = {path: part for stage in stages for path, part in stage.items()}
        if not self._served_parts:
            refuse(["No layer of this model takes adapters. Check --lora-target-modules."])

    @override
    def _load_adapter(self, lora_request: LoRARequest) -> LoRAModel:
        try:
            adapter = super()._load_adapter(lora_request)
            layers = saved.trained_layers(adapter)
            is_restricted = self.lora_config.target_modules is not None
            refuse(saved.causes(layers, self._served_parts, is_restricted))
            refuse(origin.causes(self._model_config, _trained_on(lora_request)))
            targets = {path: slots.target for path, slots in self._adapter_manager.modules.items()}
            return LoRAModel(adapter.id, adapter.rank, saved.packed(layers, targets))
        except LoRAAdapterNotFoundError:
            raise  # The server knows this one by its words.
        except Exception as error:
            raise ValueError(
                f"The adapter {lora_request.name} cannot be served. {sentence_of(error)}"
            ) from error


def _trained_on(request: LoRARequest) -> str | None:
    config = getattr(request, "_peft_config", None)  # A trainer may hand over tensors.
    if config is None:
        folder = Path(get_adapter_absolute_path(request.path))
        config = json.loads((folder / "adapter_config.json").read_text())
    return config.get("base_model_name_or_path")
