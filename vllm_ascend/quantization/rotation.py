"""Fits a draft to a target whose residual stream QuaRot has rotated, from `h` to `hQ`.

The draft shares the target's embedding and head as before, each behind one small product: copies
of its own would take gigabytes. ModelSlim folds the final norm's weight into the head and discards
it, so that must be found again.
"""

import functools
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from vllm.config import ModelConfig, SpeculativeConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.logger import init_logger
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_bytes
from vllm.v1.worker.gpu.spec_decode.eagle.utils import get_target_lm_head

from vllm_ascend.checkpoints import description

logger = init_logger(f"vllm.{__name__}")
SAMPLED_ROWS = 4096
ROTATED_NORM_FILE = "rot.safetensors"


def _file_of(spec: SpeculativeConfig) -> str | None:
    """MTP is rotated with its target. Only the drafts of checkpoints/trainers.py are apart."""
    target, config = spec.target_model_config, spec.draft_model_config.hf_config
    apart = hasattr(config, "saved") and not config.saved.get("trained_on_rotated_target")
    return _rotation_file(target) if apart else None


def _rotation_file(target: ModelConfig) -> str | None:
    quarot = (description.of(target).get("optional") or {}).get("quarot", {})
    return quarot.get("rotation_map", {}).get("global_rotation")


def extra_bytes(spec: SpeculativeConfig) -> int:
    """At most: the matrices before a shared embedding and a shared head."""
    target = spec.target_model_config
    return 2 * target.get_hidden_size() ** 2 * target.dtype.itemsize if _file_of(spec) else 0


def _read(target: ModelConfig, file: str, name: str = "global_rotation") -> Tensor:
    size = target.get_hidden_size()
    try:
        saved = safetensors.torch.load(
            get_hf_file_bytes(file, target.model, target.revision) or b""
        )
        return saved[name].float().view(size, size)
    except (safetensors.SafetensorError, KeyError, RuntimeError):
        raise ValueError(
            f"The model {target.model} is rotated, and a draft needs its {file}, which is missing "
            "or damaged. Fetch it again."
        ) from None


class _Turned(torch.nn.Module):
    def __init__(self, embedding: torch.nn.Module, matrix: Tensor) -> None:
        super().__init__()
        self.embedding, self.matrix = embedding, matrix

    def forward(self, ids: Tensor) -> Tensor:
        return self.embedding(ids) @ self.matrix


@torch.no_grad()
def adapt(draft: Any, target: Any, spec: SpeculativeConfig) -> None:
    """Call it once vLLM has given the draft what it shares."""
    if not (file := _file_of(spec)):
        return
    if not spec.uses_aux_hidden_states:
        raise ValueError("A rotated model needs a draft that reads its layers' states.")
    language = target.get_language_model() if hasattr(target, "get_language_model") else target
    embedding, head = language.model.embed_tokens, get_target_lm_head(target, language)
    rotation = _read(spec.target_model_config, file).to(head.weight.device)
    config, last = draft.config, spec.target_model_config.get_total_num_hidden_layers()
    normed = [
        config.reads_final_norm and n == last for n in config.eagle_aux_hidden_state_layer_ids
    ]
    ones = gain = rotation.new_ones(len(rotation))
    if draft.lm_head is head or any(normed):
        gain = _final_norm(
            spec.target_model_config, embedding.weight, head.weight, rotation, draft.verifier_norm
        )

    back = rotation.T.to(head.weight.dtype).contiguous()
    _turn_states(draft, rotation, back, torch.stack([gain if n else ones for n in normed]))
    if draft.model.embed_tokens is embedding:
        draft.model.embed_tokens = _Turned(embedding, back)
    if draft.lm_head is head:
        # Where the weight is near zero, the head has kept little but rounding.
        inverse = gain / (gain.square() + 1e-5 * gain.square().mean())
        forth = (inverse[:, None] * rotation).to(back.dtype)
        for scorer in (m for m in draft.modules() if isinstance(m, LogitsProcessor)):
            scorer._apply_head = functools.partial(_score, scorer._apply_head, head, forth)


@torch.no_grad()
def adapt_mtp(draft: Any, target: Any, config: ModelConfig) -> None:
    """Derives the matrix that gives the MTP layer's own states their final norm's weight back.

    Its head and the target's were one matrix before each had a norm folded in.
    """
    if draft.own_rot is None:
        return
    # vLLM calls this after a reload.
    draft.refresh_derived_weights = functools.partial(adapt_mtp, draft, target, config)
    draft.own_rot.copy_(torch.eye(len(draft.own_rot)))  # Unless the weight can be found.
    if file := _rotation_file(config):
        rotation = _read(config, file).to(draft.own_rot.device)
        layer, *_ = draft.model.layers.values()
        ratio = _column_ratio(target.lm_head.weight, layer.shared_head.head.weight, rotation)
        if ratio is not None:
            gain = ratio * _unrotated_diagonal(draft.rot.weight, rotation)
            draft.own_rot.copy_((rotation.T * gain) @ rotation)


def _score(apply: Callable, shared: Any, forth: Tensor, head: Any, x: Tensor, *args: Any) -> Tensor:
    return apply(head, x.to(forth.dtype) @ forth if head is shared else x, *args)


def _turn_states(draft: Any, rotation: Tensor, back: Tensor, gains: Tensor) -> None:
    """Into `fc`'s weight where that is a float and comes first, and otherwise in every step."""
    model = draft.model
    normed_first = getattr(model, "norm_before_fc", False) or getattr(model, "fc_norm", None)
    if model.fc.weight.is_floating_point() and not normed_first:
        for part, gain in zip(model.fc.weight.chunk(len(gains), dim=1), gains, strict=True):
            part.copy_((part.float() * gain) @ rotation)
        return
    combine, gains = draft.combine_hidden_states, gains.to(back.dtype)
    draft.combine_hidden_states = lambda states: combine(
        (states.to(back.dtype).unflatten(-1, gains.shape) @ back * gains).flatten(-2)
    )


def _unrotated_diagonal(matrix: Tensor, rotation: Tensor) -> Tensor:
    """`w`, from Qᵀ diag(w) Q."""
    return ((rotation @ matrix.to(rotation)) * rotation).sum(dim=1)


def _column_ratio(before: Tensor, after: Tensor, rotation: Tensor) -> Tensor | None:
    """By what each column was multiplied, if two rotated tables differ only in that way."""
    step = max(len(after) // SAMPLED_ROWS, 1)
    rows, folded = (weight[::step].float() @ rotation.T for weight in (before, after))
    sums = [(a * b).sum(dim=0) for a, b in ((rows, rows), (rows, folded), (folded, folded))]
    plain, cross, scaled = tensor_model_parallel_all_reduce(torch.stack(sums))
    return cross / plain if (cross.square() / (plain * scaled)).mean() > 0.9 else None


def _final_norm(
    target: ModelConfig, embedding: Tensor, head: Tensor, rotation: Tensor, saved: Tensor | None
) -> Tensor:
    """The weight by which each column of the original head has been multiplied."""
    if file_or_path_exists(target.model, ROTATED_NORM_FILE, target.revision):
        matrix = _read(target, ROTATED_NORM_FILE, description.ROTATED_NORM)
        return _unrotated_diagonal(matrix, rotation)
    if (ratio := _column_ratio(embedding, head, rotation)) is not None:  # The two were tied.
        return ratio
    ones = rotation.new_ones(len(rotation))
    if saved is not None and saved.shape == ones.shape and saved.isfinite().all():
        return saved.to(ones)
    logger.warning_once(
        "QuaRot has folded the model's final norm into its output head, and the draft needs them "
        "apart. So fewer draft tokens will be accepted, perhaps far fewer. The text is unaffected. "
        "To avoid this, add the unquantised model's final norm weight (model.norm.weight) to the "
        'draft\'s checkpoint, as "verifier_norm.weight".'
    )
    return ones  # Guessing it from the columns' sizes gains no acceptance.
