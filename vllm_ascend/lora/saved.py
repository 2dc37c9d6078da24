"""Holds a saved adapter to the model, and lays out one rank's share of it for the slots."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from typing_extensions import override
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights

from vllm_ascend.checkpoints.tensors import listed
from vllm_ascend.errors import refuse
from vllm_ascend.lora.targets import Part, Target, decoder_path

MERGE = "Merge it into its model with peft's merge_and_unload(), and serve that."
Layers = dict[str, LoRALayerWeights]  # By decoder path.


class SavedAdapter(LoRAModel):
    @classmethod
    @override
    def _validate_lora_modules(cls, module_names: Iterable[str], *args: Any, **kwargs: Any) -> None:
        """These are the tensors' names. vLLM would pass over some, and judge layers by suffix."""
        pairs = (".lora_A.weight", ".lora_B.weight")
        if others := {name for name in module_names if not name.endswith(pairs)}:
            refuse([f"It holds more than pairs for linear layers: {listed(others)}. {MERGE}"])


def trained_layers(adapter: LoRAModel) -> Layers:
    """Its layers, with their scaling folded in.

    B starts at zero, so a layer that training never reached is left out: a vision tower, say,
    under "all-linear" and text alone.
    """
    loras = adapter.loras
    if not loras:
        refuse(["It holds no tensors. Save it again."])
    if halves := {name for name, it in loras.items() if it.lora_a is None or it.lora_b is None}:
        refuse([f"It lacks lora_A or lora_B for {listed(halves)}. Save it again."])
    return {
        decoder_path(name): lora.optimize()
        for name, lora in loras.items()
        if lora.lora_b.any() or not lora.lora_b.numel()
    }


def causes(layers: Layers, parts: dict[str, Part], is_restricted: bool) -> Iterator[str]:
    """`parts` are the whole model's, so that every rank comes to the same verdict."""
    if unserved := layers.keys() - parts.keys():
        left_out = ", or that --lora-target-modules leaves out" if is_restricted else ""
        yield (
            f"It changes layers that the model lacks or that take no adapter on Ascend{left_out}: "
            f"{listed(unserved)}. {MERGE}"
        )
        return
    for path, lora in layers.items():
        part = parts[path]
        found = list(lora.lora_a.shape), list(lora.lora_b.shape)
        expected = [lora.rank, part.input_size], [part.output_size, lora.rank]
        if found != expected:
            yield (
                f"Its {path} has the shapes {found[0]} and {found[1]}, and at rank {lora.rank} "
                f"this model needs {expected[0]} and {expected[1]}. Check which model it was "
                "trained on."
            )
            return
        # Every row is multiplied by every slot, so these would spoil other requests too.
        if not (lora.lora_a.isfinite().all() and lora.lora_b.isfinite().all()):
            dtype = str(lora.lora_a.dtype).removeprefix("torch.")
            yield f"Its {path} has values that are not finite in {dtype}. Train it again."
            return


def packed(layers: Layers, targets: dict[str, Target]) -> Layers:
    """Joins the parts of each fused layer along the rank. A part's B is zero outside its shards."""
    result = {}
    for path, target in targets.items():
        given = [(layers[name], part) for name, part in target.parts.items() if name in layers]
        if not given:
            continue
        lora_a = torch.cat([lora.lora_a[:, part.inputs] for lora, part in given])
        lora_b = torch.cat([_placed(lora, part, target.output_size) for lora, part in given])
        rank = len(lora_a)
        if rank > target.rank:
            refuse([f"It holds {path} both whole and in parts. Save it again."])
        result[path] = LoRALayerWeights(
            path, rank, lora_alpha=rank, lora_a=lora_a.pin_memory(), lora_b=lora_b.pin_memory()
        )
    return result


def _placed(lora: LoRALayerWeights, part: Part, output_size: int) -> torch.Tensor:
    lora_b = lora.lora_b.new_zeros(lora.rank, output_size)
    saved_shards = lora.lora_b.T.split([shard.saved_size for shard in part.shards], dim=1)
    for shard, saved in zip(part.shards, saved_shards, strict=True):
        own = saved.narrow(1, shard.saved_start, shard.size)
        lora_b.narrow(1, shard.start, shard.size).copy_(own)
    return lora_b
