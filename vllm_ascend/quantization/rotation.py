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
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_bytes
from vllm.v1.worker.gpu.spec_decode.eagle.utils import get_target_lm_head

from vllm_ascend.checkpoints import description

logger = init_logger(f"vllm.{__name__}")
SAMPLED_ROWS = 4096
ROTATED_NORM_FILE = "rot.safetensors"


def _file_of(spec: SpeculativeConfig) -> str | None:
    """The file of the target's rotation, if the draft was trained without it.

    MTP is rotated with its target. Only the drafts of checkpoints/trainers.py are saved apart.
    """
    config = spec.draft_model_config.hf_config
    if not hasattr(config, "saved") or config.saved.get("trained_on_rotated_target"):
        return None
    return rotation_file(spec.target_model_config)


def rotation_file(target: ModelConfig) -> str | None:
    quarot = (description.of(target).get("optional") or {}).get("quarot", {})
    return quarot.get("rotation_map", {}).get("global_rotation")


def extra_bytes(spec: SpeculativeConfig) -> int:
    """The most that `adapt` adds: a matrix for a shared embedding, and one for a shared head."""
    target = spec.target_model_config
    assert isinstance(target.dtype, torch.dtype)
    return 2 * target.get_hidden_size() ** 2 * target.dtype.itemsize if _file_of(spec) else 0


def _read(target: ModelConfig, file: str, name: str = "global_rotation") -> Tensor:
    size = target.get_hidden_size()
    try:
        content = get_hf_file_bytes(file, target.model, target.revision)
        saved = safetensors.torch.load(content or b"")
        return saved[name].float().view(size, size)
    except (safetensors.SafetensorError, KeyError, RuntimeError):
        raise ValueError(
            f"The model {target.model} is rotated, and a draft needs its {file}, which is missing "
            "or damaged. Fetch it again."
        ) from None


class _UnrotatedEmbedding(torch.nn.Module):
    def __init__(self, embedding: torch.nn.Module, matrix: Tensor) -> None:
        super().__init__()
        self.embedding = embedding
        self.matrix = matrix

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.embedding(input_ids) @ self.matrix


def _language_model(target: torch.nn.Module) -> torch.nn.Module:
    return target.get_language_model() if hasattr(target, "get_language_model") else target


@torch.no_grad()
def adapt(draft: torch.nn.Module, target: torch.nn.Module, spec: SpeculativeConfig) -> None:
    """Call it once vLLM has given the draft what it shares."""
    if not (file := _file_of(spec)):
        return
    if not spec.uses_aux_hidden_states:
        raise ValueError("A rotated model needs a draft that reads its layers' states.")
    target_config = spec.target_model_config
    language_model = _language_model(target)
    embedding = language_model.model.embed_tokens
    head = get_target_lm_head(target, language_model)
    rotation = _read(target_config, file).to(head.weight.device)
    num_layers = target_config.get_total_num_hidden_layers()
    # For each of the states that the draft reads, whether it has been through the final norm.
    is_normed = [
        draft.config.reads_final_norm and layer_id == num_layers
        for layer_id in draft.config.eagle_aux_hidden_state_layer_ids
    ]
    ones = rotation.new_ones(len(rotation))
    norm_weight = ones
    if draft.lm_head is head or any(is_normed):
        saved = draft.verifier_norm
        final_norm = getattr(language_model.model, "norm", None)
        if saved is not None and isinstance(final_norm, GemmaRMSNorm):
            saved = saved.float() + 1  # That is what such a norm multiplies by.
        norm_weight = _final_norm(target_config, embedding.weight, head.weight, rotation, saved)

    unrotate = rotation.T.to(head.weight.dtype).contiguous()
    gains = torch.stack([norm_weight if normed else ones for normed in is_normed])
    _unrotate_states(draft, rotation, unrotate, gains)
    if draft.model.embed_tokens is embedding:
        draft.model.embed_tokens = _UnrotatedEmbedding(embedding, unrotate)
    if draft.lm_head is head:
        # Where the weight is near zero, the head has kept little but rounding.
        inverse = norm_weight / (norm_weight.square() + 1e-5 * norm_weight.square().mean())
        rotate = (inverse[:, None] * rotation).to(unrotate.dtype)
        for module in draft.modules():
            if isinstance(module, LogitsProcessor):
                module._apply_head = functools.partial(  # type: ignore[method-assign]
                    _apply_rotated_head, module._apply_head, head, rotate
                )


@torch.no_grad()
def adapt_mtp(draft: torch.nn.Module, target: torch.nn.Module, config: ModelConfig) -> None:
    """Derives the matrix that gives the MTP layer's own states their final norm's weight back.

    Its head and the target's were one matrix before each had a norm folded in.
    """
    if draft.own_rot is None:
        return
    # vLLM calls this after a reload.
    draft.refresh_derived_weights = functools.partial(adapt_mtp, draft, target, config)
    draft.own_rot.copy_(torch.eye(len(draft.own_rot)))  # Unless the weight can be found.
    if file := rotation_file(config):
        rotation = _read(config, file).to(draft.own_rot.device)
        layer, *_ = draft.model.layers.values()
        target_head = _language_model(target).lm_head
        ratio = _column_ratio(target_head.weight, layer.shared_head.head.weight, rotation)
        if ratio is not None:
            gain = ratio * _unrotated_diagonal(draft.rot.weight, rotation)
            draft.own_rot.copy_((rotation.T * gain) @ rotation)


def _apply_rotated_head(
    apply_head: Callable[..., Tensor],
    shared_head: torch.nn.Module,
    rotate: Tensor,
    lm_head: torch.nn.Module,
    hidden_states: Tensor,
    *args: Any,
) -> Tensor:
    if lm_head is shared_head:
        hidden_states = hidden_states.to(rotate.dtype) @ rotate
    return apply_head(lm_head, hidden_states, *args)


def _unrotate_states(
    draft: torch.nn.Module, rotation: Tensor, unrotate: Tensor, gains: Tensor
) -> None:
    """Undoes the rotation of the target's states, and multiplies each by its row of `gains`.

    That is folded into `fc`'s weight where it is a float and comes first. Otherwise every step
    does it.
    """
    model = draft.model
    normed_first = getattr(model, "norm_before_fc", False) or getattr(model, "fc_norm", None)
    if model.fc.weight.is_floating_point() and not normed_first:
        for part, gain in zip(model.fc.weight.chunk(len(gains), dim=1), gains, strict=True):
            part.copy_((part.float() * gain) @ rotation)
        return
    combine = draft.combine_hidden_states
    gains = gains.to(unrotate.dtype)

    def combine_unrotated(hidden_states: Tensor) -> Tensor:
        by_layer = hidden_states.to(unrotate.dtype).unflatten(-1, gains.shape)
        return combine((by_layer @ unrotate * gains).flatten(-2))

    draft.combine_hidden_states = combine_unrotated


def _unrotated_diagonal(matrix: Tensor, rotation: Tensor) -> Tensor:
    """`w`, from Qᵀ diag(w) Q."""
    return ((rotation @ matrix.to(rotation)) * rotation).sum(dim=1)


def _column_ratio(before: Tensor, after: Tensor, rotation: Tensor) -> Tensor | None:
    """By what each column was multiplied, if two rotated tables differ only in that way."""
    step = max(len(after) // SAMPLED_ROWS, 1)
    old = before[::step].float() @ rotation.T
    new = after[::step].float() @ rotation.T
    sums = torch.stack([(old * old).sum(dim=0), (old * new).sum(dim=0), (new * new).sum(dim=0)])
    old_squares, products, new_squares = tensor_model_parallel_all_reduce(sums)
    squared_cosines = products.square() / (old_squares * new_squares)
    return products / old_squares if squared_cosines.mean() > 0.9 else None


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
