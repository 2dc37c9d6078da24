"""Every parameter is filled by the checkpoint, and every tensor in it is taken."""

import contextlib
import functools
import math
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.ep_weight_filter import parse_expert_id
from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel

from vllm_ascend.checkpoints import Weights
from vllm_ascend.checkpoints.description import needed_tensors
from vllm_ascend.checkpoints.flow import Flow
from vllm_ascend.distributed.pipeline import in_every_stage

# Tensors that nothing need take: tables and masks that a model computes for itself.
LEFTOVERS = (
    r"rotary\w*\.(original_)?(inv_freq|cos_cached|sin_cached)$",
    r"\.(attn|attention)\.(masked_)?bias$",
)
DRAFT_LEFTOVERS = (r"(^|\.)confidence_head\.",)  # Only adaptive verification reads it.
# Whole parts that a target may not have built. vLLM would stop at some, so it never sees them.
SPARE_PARTS = (
    r"(^|\.)mtp(_layers)?\.",
    r"(^|\.)(visual|(vision|audio)_(tower|model|encoder)|multi_modal_projector)\.",
)
MOST_NAMES = 8


def check_files(paths: Iterable[str]) -> None:
    for path in paths:
        try:
            with safe_open(path, "pt"):
                pass
        except SafetensorError as error:
            raise ValueError(f"{path} is cut short or damaged ({error}). Fetch it again.") from None


@contextlib.contextmanager
def accounted(
    model: Any, config: ModelConfig, whole: bool = True, advice: str = ""
) -> Iterator[None]:
    """Judges a `model.load_weights` made inside. Unless `whole`, it may leave parameters out.

    The error waits for the end, so that vLLM finishes a reload and another can follow it.
    """
    account, load = _Account(model, config, whole), model.load_weights
    model.load_weights = functools.wraps(load)(lambda weights: account.load(load, weights))
    try:
        yield
    finally:
        model.load_weights = load
        if account.causes:
            subject = f"The checkpoint {config.model}" if whole else "The update"
            raise ValueError(
                f"{subject} does not fit the model. {' '.join(account.causes)}{advice}"
            )


class _Account:
    def __init__(self, model: torch.nn.Module, config: ModelConfig, whole: bool) -> None:
        self.causes: list[str] = []
        self._model, self._config, self._whole = model, config, whole
        self._is_draft = config.runner_type == "draft"
        self._flow = Flow()
        self._sizes: dict[str, int] = {}  # Of the tensors that must be taken.
        self._current: str | None = None
        # A layerwise reload unties the parameters, so ties are read before it begins.
        first = {parameter: name for name, parameter in model.named_parameters()}
        every = model.named_parameters(remove_duplicate=False)
        self._ties = {name: first[p] for name, p in every if first[p] != name}
        self._tied: dict[str, Tensor] = {}

    def load(self, load: Callable[[Weights], Any], weights: Weights) -> Any:
        # A layerwise reload fills stand-ins, and has replaced them by the time it returns.
        before = self._model.state_dict(keep_vars=True)
        names = [name for name, _ in self._model.named_parameters() if name not in self._ties]
        if self._config.quantization:
            weights = needed_tensors(weights, self._config)
        stream = self._labelled(weights, self._spare_parts(names), self._leftovers())
        try:
            with self._flow:
                report = load(stream)
        except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
            if culprit := self._culprit(error):
                self.causes.append(f"Loading {culprit} failed: {error!r:.300}.")
            raise
        places = self._model.state_dict(keep_vars=True) | before
        found = {
            "It lacks {}.": self._missing({name: places[name] for name in names}),
            "The model has no place for {}.": in_every_stage(self._untaken(places)),
            "config.json gives a smaller shape to {}.": self._oversized(places),
        }
        self.causes += [form.format(listed(names)) for form, names in found.items() if names]
        return report

    def _labelled(self, weights: Weights, spare: list[str], leftovers: list[str]) -> Weights:
        for name, tensor in weights:
            if _matches(name, spare):
                continue
            # Exporters write a bias of zeros for a layer that has none.
            if not (_matches(name, leftovers) or (name.endswith("bias") and not tensor.any())):
                self._sizes[name] = tensor.numel()
            if name in self._ties or name in self._ties.values():
                self._tied[name] = tensor
            self._flow.contents(tensor).sources.add(name)
            self._current = name
            yield name, tensor
            self._current = None

    def _spare_parts(self, parameters: list[str]) -> list[str]:
        if self._is_draft:
            return []
        text = self._config.hf_text_config
        extra = range(getattr(text, "num_nextn_predict_layers", None) or 0)
        mtp = [rf"(^|\.)layers\.{text.num_hidden_layers + index}\." for index in extra]
        parts = (*SPARE_PARTS, *mtp)
        return [part for part in parts if not any(re.search(part, name) for name in parameters)]

    def _leftovers(self) -> list[str]:
        modules = self._model.modules()  # Those of transformers list their own.
        own = (getattr(m, "_keys_to_ignore_on_load_unexpected", None) or () for m in modules)
        return [*LEFTOVERS, *DRAFT_LEFTOVERS * self._is_draft, *set().union(*own)]

    def _culprit(self, error: Exception) -> str | None:
        """Drafts read every tensor before they load one, so ask the loader that raised."""
        frames = (frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__))
        held = [frame.get("loaded_weight") for frame in frames]
        if self._current is None and (tensors := list(filter(torch.is_tensor, held))):
            return listed(self._flow.contents(tensors[-1]).sources)
        return self._current

    def _layer_of(self, name: str) -> torch.nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])

    def _is_optional(self, name: str) -> bool:
        if not self._whole or isinstance(self._layer_of(name), AttentionLayerBase):
            return True  # An attention layer's own parameters are cache scales, with defaults.
        # A draft takes these from its target, the head only if their vocabularies are the same.
        shared = ["embed_tokens", "mask_embedding"]
        reduced = getattr(self._model, "draft_id_to_target_id", None) is not None
        if not (reduced or getattr(self._config.hf_config, "has_own_lm_head", False)):
            shared += ["lm_head", "head"]  # MTP's is `shared_head.head`.
        return self._is_draft and any(part in shared for part in name.split("."))

    def _missing(self, parameters: dict[str, Tensor]) -> set[str]:
        full, short = {}, {}
        for name, parameter in parameters.items():
            contents = self._flow.contents(parameter)
            written = sum(count for count, _ in contents.writes.values())
            if written >= get_tensor_load_numel(parameter):
                full[name] = contents.sources
            elif written or not self._is_optional(name):
                short[name] = contents.sources
        return {tensor for name in short for tensor in _absent(name, short[name], full)}

    def _untaken(self, places: dict[str, Tensor]) -> set[str]:
        taken = set().union(*(self._flow.contents(place).sources for place in places.values()))
        for name in self._ties.keys() & self._tied.keys():
            if torch.equal(self._tied[name], self._tied.get(self._ties[name], self._tied[name])):
                taken.add(name)
        maps = (getattr(layer, "expert_map", None) for layer in self._model.modules())
        elsewhere = {
            expert
            for local_ids in filter(torch.is_tensor, maps)
            for expert, local_id in enumerate(local_ids.tolist())
            if local_id < 0
        }
        return {
            name for name in self._sizes.keys() - taken if parse_expert_id(name) not in elsewhere
        }

    def _oversized(self, places: dict[str, Tensor]) -> set[str]:
        """A linear layer cuts its rank's share out of a tensor, however large that is."""
        used: Counter[str] = Counter()
        for name, place in places.items():
            if isinstance(layer := self._layer_of(name), LinearBase):
                for count, sources in self._flow.contents(place).writes.values():
                    used.update(dict.fromkeys(sources, count * layer.tp_size))
        return {name for name, size in self._sizes.items() if used.get(name, math.inf) < size}


def _absent(parameter: str, sources: set[str], full: dict[str, set[str]]) -> set[str]:
    """What would fill a parameter, by the checkpoint's names where another layer shows them."""
    if layer := re.search(r"\.\d+\.", parameter):
        renumber = functools.partial(re.sub, r"\.\d+\.", layer[0], count=1)
        for other, theirs in full.items():
            if renumber(other) == parameter and (absent := set(map(renumber, theirs)) - sources):
                return absent
    return {f"part of {parameter} (it has {listed(sources)})" if sources else parameter}


def _matches(name: str, patterns: list[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def listed(names: set[str]) -> str:
    more = len(names) - MOST_NAMES
    return ", ".join(sorted(names)[:MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
