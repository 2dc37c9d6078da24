"""Every parameter is filled by the checkpoint, and every tensor in it is taken."""

import contextlib
import functools
import math
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader.ep_weight_filter import parse_expert_id
from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel

from vllm_ascend.checkpoints import Weights, releases
from vllm_ascend.checkpoints.conversion import Conversion
from vllm_ascend.checkpoints.description import needed_tensors
from vllm_ascend.checkpoints.flow import Flow
from vllm_ascend.distributed.pipeline import in_every_stage

logger = init_logger(f"vllm.{__name__}")
# Nothing need take these. They are tables and masks that a model computes for itself.
LEFTOVERS = (
    r"rotary\w*\.(original_)?(inv_freq|cos_cached|sin_cached)$",
    r"\.(attn|attention)\.(masked_)?bias$",
)
DRAFT_LEFTOVERS = (r"(^|\.)confidence_head\.",)  # Only adaptive verification reads it.
POOLING_LEFTOVERS = (r"(^|\.)(lm_head|head|unembed)\.",)  # A pooler replaces the head.
# A target may not have built these parts. vLLM would stop at some, so it never sees them.
SPARE_PARTS = (
    r"(^|\.)mtp(_layers)?\.",
    r"(^|\.)(visual|(vision|audio)_(tower|model|encoder)|(multi_modal|mm)_projector)\.",
    r"(^|\.)patch_merge_mlp\.",
)
MAX_LISTED_NAMES = 8


def check_files(paths: Iterable[str]) -> None:
    for path in paths:
        try:
            with safe_open(path, "pt"):
                pass
        except SafetensorError as error:
            raise ValueError(f"{path} is cut short or damaged ({error}). Fetch it again.") from None


@contextlib.contextmanager
def accounted(
    model: torch.nn.Module, config: ModelConfig, whole: bool = True, advice: str = ""
) -> Iterator[None]:
    """Judges a `model.load_weights` made inside. Unless `whole`, it may leave parameters out.

    The error waits for the end, so that vLLM finishes a reload and another can follow it.
    """
    account = _Account(model, config, whole)
    load_weights = model.load_weights

    @functools.wraps(load_weights)
    def load_and_account(weights: Weights) -> set[str] | None:
        return account.load(load_weights, weights)

    model.load_weights = load_and_account
    try:
        yield
    finally:
        model.load_weights = load_weights
        if account.causes:
            subject = f"The checkpoint {config.model}" if whole else "The update"
            raise ValueError(
                f"{subject} does not fit the model. {' '.join(account.causes)}{advice}"
            )


class _Account:
    """Follows one load, and collects the ways in which the checkpoint does not fit the model."""

    def __init__(self, model: torch.nn.Module, config: ModelConfig, whole: bool) -> None:
        self.causes: list[str] = []
        self._model = model
        self._config = config
        self._whole = whole
        self._is_draft = config.runner_type == "draft"
        self._flow = Flow()
        self._sizes: dict[str, int] = {}  # It holds only the tensors that must be taken.
        self._current_name: str | None = None
        # A layerwise reload unties the parameters, so ties are read before it begins.
        first_names = {param: name for name, param in model.named_parameters()}
        self._ties = {
            name: first_names[param]
            for name, param in model.named_parameters(remove_duplicate=False)
            if first_names[param] != name
        }
        self._tied_weights: dict[str, Tensor] = {}

    def load(
        self, load_weights: Callable[[Weights], set[str] | None], weights: Weights
    ) -> set[str] | None:
        # A layerwise reload fills stand-ins, and has replaced them by the time it returns.
        before = self._model.state_dict(keep_vars=True)
        names = [name for name, _ in self._model.named_parameters() if name not in self._ties]
        faults: dict[str, str] = {}
        if release := releases.of(self._config):
            logger.info_once(releases.notice(release, self._config))
            conversion = Conversion(release)
            weights, faults = conversion.tensors(weights), conversion.faults
        if self._config.quantization:
            weights = needed_tensors(weights, self._config)
        spare, leftovers = self._spare_parts(names), self._leftovers()
        stream = self._labelled(weights, spare, leftovers)
        try:
            with self._flow:
                loaded = load_weights(stream)
        except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
            if culprit := self._culprit(error):
                self.causes.append(f"Loading {culprit} failed: {error!r:.300}.")
            self._report_faults(faults, [*spare, *leftovers])
            raise
        places = self._model.state_dict(keep_vars=True) | before
        found = {
            "It lacks {}.": self._missing({name: places[name] for name in names}),
            "The model has no place for {}.": in_every_stage(self._untaken(places)),
            "config.json gives a smaller shape to {}.": self._oversized(places),
        }
        if self._report_faults(faults, [*spare, *leftovers]):
            return loaded  # The matrices that were left out would also be called missing.
        for sentence, tensor_names in found.items():
            if tensor_names:
                self.causes.append(sentence.format(listed(tensor_names)))
        return loaded

    def _report_faults(self, faults: dict[str, str], unneeded: list[str]) -> bool:
        """Gives the first that matters. vLLM may have filtered out a part of any other matrix."""
        remote_experts = self._remote_experts()
        needed = [
            name
            for name in sorted(faults)
            if not _matches(name, unneeded) and parse_expert_id(name) not in remote_experts
        ]
        if needed:
            self.causes.append(faults[needed[0]])
            if len(needed) > 1:
                self.causes.append(f"Other faults are in {listed(set(needed[1:]))}.")
        return bool(needed)

    def _labelled(self, weights: Weights, spare: list[str], leftovers: list[str]) -> Weights:
        for name, tensor in weights:
            if _matches(name, spare):
                continue
            if tensor.is_floating_point() and tensor.itemsize == 1:  # The card cannot even cast it.
                self.causes.append(
                    f"{name} holds {tensor.dtype}, which config.json's quantization_config does "
                    "not account for."
                )
                raise ValueError(self.causes[-1])
            # Exporters write a bias of zeros for a layer that has none.
            is_unneeded = _matches(name, leftovers) or (name.endswith("bias") and not tensor.any())
            if not is_unneeded:
                self._sizes[name] = tensor.numel()
            if name in self._ties or name in self._ties.values():
                self._tied_weights[name] = tensor
            self._flow.contents(tensor).sources.add(name)
            self._current_name = name
            yield name, tensor
            self._current_name = None

    def _spare_parts(self, parameters: list[str]) -> list[str]:
        if self._is_draft:
            return []
        text_config = self._config.hf_text_config
        parts = list(SPARE_PARTS)
        for index in range(getattr(text_config, "num_nextn_predict_layers", None) or 0):
            parts.append(rf"(^|\.)layers\.{text_config.num_hidden_layers + index}\.")
        return [part for part in parts if not any(re.search(part, name) for name in parameters)]

    def _leftovers(self) -> list[str]:
        patterns = set(LEFTOVERS)
        if self._is_draft:
            patterns.update(DRAFT_LEFTOVERS)
        if self._config.runner_type == "pooling":
            patterns.update(POOLING_LEFTOVERS)
        for module in self._model.modules():
            # transformers' modules list their own, and so do ours.
            patterns.update(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())
        return list(patterns)

    def _culprit(self, error: Exception) -> str | None:
        """Drafts read every tensor before they load one, so ask the loader that raised."""
        if self._current_name is not None:
            return self._current_name
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for frame in reversed(frames):
            loaded_weight = frame.f_locals.get("loaded_weight")
            if torch.is_tensor(loaded_weight):
                return listed(self._flow.contents(loaded_weight).sources)
        return None

    def _layer_of(self, name: str) -> torch.nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])

    def _is_optional(self, name: str) -> bool:
        layer = self._layer_of(name)
        # An attention layer's own parameters are cache scales, with defaults. A recurrent layer's
        # are its decay.
        is_scale = isinstance(layer, AttentionLayerBase) and not isinstance(layer, MambaBase)
        # vLLM reads sentence-transformers' Dense modules from their own files, as it builds them.
        is_projector = re.search(r"(^|\.)pooler\..*\.projector\.", name) is not None
        if not self._whole or is_scale or is_projector:
            return True
        # A draft takes these from its target, the head only if their vocabularies are the same.
        shared = ["embed_tokens", "mask_embedding"]
        has_reduced_vocab = getattr(self._model, "draft_id_to_target_id", None) is not None
        if not (has_reduced_vocab or getattr(self._config.hf_config, "has_own_lm_head", False)):
            shared += ["lm_head", "head"]  # MTP's is `shared_head.head`.
        return self._is_draft and any(part in shared for part in name.split("."))

    def _missing(self, parameters: dict[str, Tensor]) -> set[str]:
        full: dict[str, set[str]] = {}
        short: dict[str, set[str]] = {}
        for name, parameter in parameters.items():
            contents = self._flow.contents(parameter)
            written = sum(count for count, _ in contents.writes.values())
            if _is_score(name) and written and not contents.sources:
                short["lm_head.weight"] = set()  # A reranker's score was cut from an empty head.
            elif written >= get_tensor_load_numel(parameter):
                full[name] = contents.sources
            elif written or not self._is_optional(name):
                short[name] = contents.sources
        return {tensor for name in short for tensor in _absent(name, short[name], full)}

    def _untaken(self, places: dict[str, Tensor]) -> set[str]:
        taken: set[str] = set()
        for place in places.values():
            taken |= self._flow.contents(place).sources
        # A tied parameter may be saved under both of its names, so long as the two agree.
        for name in self._ties.keys() & self._tied_weights.keys():
            weight = self._tied_weights[name]
            if torch.equal(weight, self._tied_weights.get(self._ties[name], weight)):
                taken.add(name)

        remote_experts = self._remote_experts()
        untaken = self._sizes.keys() - taken
        return {name for name in untaken if parse_expert_id(name) not in remote_experts}

    def _remote_experts(self) -> set[int]:
        """The experts that only other ranks hold."""
        experts = set()
        for module in self._model.modules():
            expert_map = getattr(module, "expert_map", None)
            if isinstance(expert_map, Tensor):
                for expert_id, local_id in enumerate(expert_map.tolist()):
                    if local_id < 0:
                        experts.add(expert_id)
        return experts

    def _oversized(self, places: dict[str, Tensor]) -> set[str]:
        """A linear layer cuts its rank's share out of a tensor, however large that is."""
        used: Counter[str] = Counter()
        for name, place in places.items():
            layer = self._layer_of(name)
            # A reranker's score is made of two rows of the head, or of a tied embedding.
            if isinstance(layer, LinearBase) and not _is_score(name):
                for count, sources in self._flow.contents(place).writes.values():
                    used.update(dict.fromkeys(sources, count * layer.tp_size))
        return {name for name, size in self._sizes.items() if used.get(name, math.inf) < size}


def _absent(parameter: str, sources: set[str], full: dict[str, set[str]]) -> set[str]:
    """What would fill a parameter, by the checkpoint's names where another layer shows them."""
    if layer := re.search(r"\.\d+\.", parameter):
        renumber = functools.partial(re.sub, r"\.\d+\.", layer[0], count=1)
        for other, other_sources in full.items():
            if renumber(other) == parameter:
                absent = {renumber(name) for name in other_sources} - sources
                if absent:
                    return absent
    if sources:
        return {f"part of {parameter} (it has {listed(sources)})"}
    return {parameter}


def _is_score(parameter: str) -> bool:
    return parameter.split(".")[-2:] == ["score", "weight"]


def _matches(name: str, patterns: list[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def listed(names: set[str]) -> str:
    text = ", ".join(sorted(names)[:MAX_LISTED_NAMES])
    if len(names) > MAX_LISTED_NAMES:
        text += f" and {len(names) - MAX_LISTED_NAMES} more"
    return text
