"""Which linear layers take adapters, what `peft` calls their parts, and each rank's share."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from vllm.config import LoRAConfig
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)

from vllm_ascend.errors import refuse

# The layers that vLLM fuses: each checkpoint's layer in one, with how many of its shards it fills.
FUSED: dict[str, dict[str, int]] = {
    "qkv_proj": {"q_proj": 1, "k_proj": 1, "v_proj": 1},
    "gate_up_proj": {"gate_proj": 1, "up_proj": 1},
    "fused_qkv_a_proj": {"q_a_proj": 1, "kv_a_proj_with_mqa": 1},
    "in_proj_qkvz": {"in_proj_qkv": 3, "in_proj_z": 1},
    "in_proj_ba": {"in_proj_b": 1, "in_proj_a": 1},
}
# Latent attention never calls its kv_b_proj on a step's rows, so that is not among them.
PLAIN = ("o_proj", "down_proj", "q_b_proj", "out_proj")
NAMES = {*PLAIN, *FUSED, *(part for parts in FUSED.values() for part in parts)}
PLAIN_LOADERS = (
    ColumnParallelLinear.weight_loader,
    MergedColumnParallelLinear.weight_loader,
    QKVParallelLinear.weight_loader,
    ReplicatedLinear.weight_loader,
    RowParallelLinear.weight_loader,
)
PARENT = re.compile(r"layers\.\d+\.(self_attn|linear_attn|mlp|mlp\.shared_experts?)")
WRAPPERS = re.compile(r"^((base_model|model|language_model)\.)*")


def decoder_path(name: str) -> str:
    """The same for vLLM's module and `peft`'s, whichever class holds the decoder."""
    return WRAPPERS.sub("", name)


@dataclass(frozen=True)
class Shard:
    """One of a layer's outputs, such as its keys."""

    saved_size: int
    saved_start: int  # Where this rank's share begins in the checkpoint's.
    size: int
    start: int  # Where it begins in the layer's output.


@dataclass(frozen=True)
class Part:
    """A linear layer as a checkpoint has it."""

    input_size: int
    inputs: slice  # Those that this rank reads.
    shards: tuple[Shard, ...]

    @property
    def output_size(self) -> int:
        return sum(shard.saved_size for shard in self.shards)


@dataclass(frozen=True)
class Target:
    """A linear layer as vLLM has it."""

    layer: LinearBase
    parts: dict[str, Part]  # By decoder path. The whole layer is one too, as Phi-3 saves it.
    rank: int  # Of a slot. The parts of a fused layer each need a share.

    @property
    def input_size(self) -> int:
        inputs = _inputs(self.layer)
        return inputs.stop - inputs.start

    @property
    def output_size(self) -> int:
        return sum(self.layer.output_partition_sizes)

    @property
    def slot_values(self) -> int:
        return self.rank * (self.input_size + self.output_size)


def targets_of(model: nn.Module, config: LoRAConfig) -> dict[str, Target]:
    """The layers of this pipeline stage, by decoder path."""
    targets = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        path = decoder_path(name)
        parent, _, leaf = path.rpartition(".")
        if not (leaf in NAMES and PARENT.fullmatch(parent) and _has_plain_shards(layer)):
            continue
        shards = list(_shards(layer))
        fused = FUSED.get(leaf, {})
        if sum(fused.values()) != len(shards):  # Qwen3-Next saves its projections as one.
            fused = {}
        shards_by_path = {path: shards}
        for part, count in fused.items():
            shards_by_path[f"{parent}.{part}"] = shards[:count]
            shards = shards[count:]
        if any(_is_wanted(part_path, config) for part_path in shards_by_path):
            parts = {
                part_path: Part(layer.input_size, _inputs(layer), tuple(part_shards))
                for part_path, part_shards in shards_by_path.items()
            }
            targets[path] = Target(layer, parts, config.max_lora_rank * max(len(fused), 1))
    if not targets and config.target_modules is None:
        refuse(["Ascend serves adapters on none of this model's layers. Remove --enable-lora."])
    return targets


def unserved_names(config: LoRAConfig) -> list[str]:
    return [name for name in config.target_modules or () if name.rpartition(".")[2] not in NAMES]


def _is_wanted(path: str, config: LoRAConfig) -> bool:
    if config.target_modules is None:
        return True
    return any(f".{path}".endswith(f".{decoder_path(name)}") for name in config.target_modules)


def _has_plain_shards(layer: nn.Module) -> bool:
    """A subclass with a loader of its own may share its weight out in any way."""
    return getattr(type(layer), "weight_loader", None) in PLAIN_LOADERS


def _inputs(layer: LinearBase) -> slice:
    if not isinstance(layer, RowParallelLinear):
        return slice(0, layer.input_size)
    size = layer.input_size_per_partition
    return slice(layer.tp_rank * size, (layer.tp_rank + 1) * size)


def _shards(layer: LinearBase) -> Iterator[Shard]:
    saved_sizes = getattr(layer, "output_sizes", [layer.output_size])
    if isinstance(layer, QKVParallelLinear):  # Its own sizes count each replica of a head.
        replicas = layer.num_kv_head_replicas
        saved_sizes = [saved_sizes[0], *(size // replicas for size in saved_sizes[1:])]
    start = 0
    for saved_size, size in zip(saved_sizes, layer.output_partition_sizes, strict=True):
        index = layer.tp_rank * (saved_size // size) // layer.tp_size
        yield Shard(saved_size=saved_size, saved_start=index * size, size=size, start=start)
        start += size
