"""Adds adapters to a linear layer's product: all slots at once, masked by row.

That takes three launches for a layer, in shapes that no batch changes. vLLM's kernels need
`tl.dot`, and its layers would replace the modules that our fusions and reloads know.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase

from vllm_ascend.lora.targets import Target


class RowMask:
    """For each row of a step, the slots that do not hold its adapter."""

    def __init__(self, max_num_tokens: int, num_slots: int, device: torch.device) -> None:
        self.is_other = torch.ones(max_num_tokens, num_slots, 1, dtype=torch.bool, device=device)
        self.has_adapters = False
        self.num_tokens = 0  # Of the last step that had adapters.

    def set(self, row_ids: tuple[int, ...], slot_ids: list[int | None]) -> None:
        """A row without an adapter has the id 0."""
        self.has_adapters = any(row_ids)
        if not self.has_adapters:
            return
        # Rows that an earlier step set may be this one's padding.
        ids = np.zeros(max(len(row_ids), self.num_tokens), dtype=np.int64)
        ids[: len(row_ids)] = row_ids
        self.num_tokens = len(row_ids)
        is_other = ids[:, None] != np.array([slot_id or -1 for slot_id in slot_ids])
        upload = torch.from_numpy(is_other[..., None]).pin_memory()
        self.is_other[: len(ids)].copy_(upload, non_blocking=True)


class Slots:
    """One layer's adapters. They join its product before any sum over ranks."""

    def __init__(self, target: Target, mask: RowMask, dtype: torch.dtype) -> None:
        self.target = target
        self._mask = mask
        shape = mask.is_other.shape[1], target.rank
        self._lora_a = mask.is_other.new_zeros(*shape, target.input_size, dtype=dtype)
        self._lora_b = mask.is_other.new_zeros(*shape, target.output_size, dtype=dtype)
        # The first step with adapters settles it. A model may use a layer's weight without calling
        # it, or give it other rows, as sequence parallelism does to shared experts.
        self.gets_step_rows: bool | None = None

        layer = target.layer
        layer.quant_method = copy.copy(layer.quant_method)  # Layers may share one.
        self._base_apply = layer.quant_method.apply
        layer.quant_method.apply = self._apply  # type: ignore[method-assign]
        self.need_float_input(False)

    def need_float_input(self, is_needed: bool) -> None:
        """quantization/fusion.py obeys this."""
        self.target.layer.requires_unquantized_input = is_needed

    def reset_lora(self, index: int) -> None:
        self._lora_a[index].zero_()
        self._lora_b[index].zero_()

    def set_lora(self, index: int, lora_a: Tensor, lora_b: Tensor) -> None:
        """Both have a row for each unit of rank, and are pinned."""
        self.reset_lora(index)
        self._lora_a[index, : len(lora_a)].copy_(lora_a, non_blocking=True)
        self._lora_b[index, : len(lora_b)].copy_(lora_b, non_blocking=True)

    def _apply(self, layer: LinearBase, x: Any, bias: Tensor | None = None) -> Tensor:
        output = self._base_apply(layer, x, bias)
        if not self._mask.has_adapters:
            return output
        if self.gets_step_rows is None:
            is_float = isinstance(x, Tensor)
            self.gets_step_rows = is_float and x.shape[:-1].numel() == self._mask.num_tokens
        if self.gets_step_rows:
            rows = x.flatten(0, -2)
            shrunk = rows @ self._lora_a.flatten(0, 1).T
            # A product with zero would not do: in fp16 another row's adapter may overflow here.
            by_slot = shrunk.unflatten(1, self._lora_a.shape[:2])
            by_slot.masked_fill_(self._mask.is_other[: len(rows)], 0)
            output.view(len(rows), -1).addmm_(shrunk, self._lora_b.flatten(0, 1))
        return output
