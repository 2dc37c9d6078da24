"""What the configuration alone shows to be unsupported."""

from collections.abc import Iterator
from contextlib import suppress

from vllm import envs
from vllm.config import CompilationMode, ModelConfig, SpeculativeConfig, VllmConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_ascend import quantization
from vllm_ascend.attention.kinds import cache_kind_of, kinds_of, needs_own_draft, register_layers
from vllm_ascend.checkpoints import description
from vllm_ascend.deployment import balancing, int8_cache, migration, support
from vllm_ascend.deployment.memory import logprobs
from vllm_ascend.deployment.refusals import (
    arithmetic,
    drafts,
    loading,
    media,
    parallel,
    pooling,
    transfer,
)
from vllm_ascend.deployment.settings import review
from vllm_ascend.device import runtime
from vllm_ascend.device.chips import BLOCK_SIZE, MAX_REQUESTS
from vllm_ascend.graph.modes import has_row_keyed_graphs
from vllm_ascend.lora.targets import unserved_names
from vllm_ascend.models.families import FAMILIES, MTP_ARCHITECTURES, REFUSED, family_of
from vllm_ascend.spec_decode.options import setting_of_drafts, uses_lookup, uses_several_modules


def causes(config: VllmConfig) -> Iterator[str]:
    """A sentence for each. A deployment refused here builds no layers, so their causes join in."""
    model = config.model_config
    if reason := REFUSED.get(model.architecture):
        yield f"{model.architecture} is not supported on Ascend: {reason}."
    elif found := list(_causes(config)):
        yield from found
        yield from _layer_causes(config)


def _layer_causes(config: VllmConfig) -> list[str]:
    from vllm.model_executor.model_loader.utils import initialize_model

    from vllm_ascend.deployment.memory.meta import META, on_meta
    from vllm_ascend.deployment.refusals import layers

    register_layers()
    # The causes found so far may well keep the model from being built.
    with suppress(Exception), on_meta(config, tensor_parallel_size=1) as meta_config:
        meta_config.quant_config = None
        meta_config.lora_config = None
        cache_kind = cache_kind_of(meta_config.model_config)
        meta_config.cache_config.cache_dtype = "auto"
        meta_config.cache_config.block_size = BLOCK_SIZE
        meta_config.cache_config.kv_cache_layout = cache_kind.kv_cache_layout.name
        meta_config.compilation_config.mode = CompilationMode.NONE
        meta_config.compilation_config.custom_ops = ["all"]
        with set_default_torch_dtype(meta_config.model_config.dtype), META:
            return list(layers.causes(initialize_model(meta_config)))
    return []


def _causes(config: VllmConfig) -> Iterator[str]:
    model = config.model_config
    yield from _model_causes(model, "The model")
    yield from arithmetic.causes(model)
    if model.dtype not in runtime.attention_dtypes():
        name = str(model.dtype).removeprefix("torch.")
        yield _unsupported(f"--dtype {name}", support.FORMATS)
    yield from review.causes(config)
    yield from loading.causes(config)
    yield from pooling.causes(config)
    folder = config.profiler_config.torch_profiler_dir
    if "://" in folder:
        yield f"torch_npu cannot write to {folder}. Use a local torch_profiler_dir."
    if model.supports_multimodal_inputs:
        yield from media.causes(model)
    yield from int8_cache.causes(config)
    yield from balancing.causes(config)
    yield from _size_causes(config)
    yield from _budget_causes(config)
    yield from parallel.causes(config)
    yield from transfer.causes(config)
    for kind in kinds_of(model):
        yield from kind.refusals(config)
    if config.lora_config is not None and (names := unserved_names(config.lora_config)):
        yield _unsupported(f"--lora-target-modules {' '.join(names)}")
    if envs.VLLM_BATCH_INVARIANT:
        yield _unsupported("VLLM_BATCH_INVARIANT")
    if config.speculative_config is not None:
        yield from _speculation_causes(config.speculative_config, model)


def _speculation_causes(spec: SpeculativeConfig, model: ModelConfig) -> Iterator[str]:
    method = spec.custom_method or spec.method
    if method not in support.METHODS:
        yield _unsupported(f"The speculative method {method!r}", support.METHODS)
    elif method == "mtp":
        yield from _mtp_causes(spec)
    elif method.startswith("ngram"):
        yield from drafts.ngram_causes(spec)
    else:
        yield from _model_causes(spec.draft_model_config, "The draft")
        if not needs_own_draft(model):
            yield from drafts.causes(spec)


def _mtp_causes(spec: SpeculativeConfig) -> Iterator[str]:
    draft = spec.draft_model_config
    if draft.architecture not in MTP_ARCHITECTURES:
        yield f"The model {draft.model} has no MTP layer that Ascend serves. Use another method."
    elif uses_several_modules(spec):
        target = spec.target_model_config
        beside = {
            '"lookup"': uses_lookup(spec),
            "enable_adaptive_verification": spec.enable_adaptive_verification,
            "images and video": target.supports_multimodal_inputs,
            "a rotated checkpoint": description.of(target).get("is_rot_used"),
        }
        if used := [name for name, is_used in beside.items() if is_used]:
            yield (
                f"The model {draft.model} has {spec.num_mtp_modules()} MTP modules, and with "
                f"{' or '.join(used)} Ascend runs only the first. "
                f"Set {setting_of_drafts(spec)} to 1, or do without."
            )


def notes(config: VllmConfig) -> Iterator[str]:
    """What is served, but should not go unsaid."""
    architectures = config.model_config.architectures
    if FAMILIES.keys().isdisjoint(architectures) and family_of(config.model_config) is None:
        yield (
            f"{architectures[0]} is unverified on Ascend: it is served if its layers need nothing "
            "unsupported, but it has not been compared with transformers."
        )
    yield from review.notes(config)
    yield from int8_cache.notes(config)
    yield from balancing.notes(config)
    yield from transfer.notes(config)
    if limited := logprobs.note(config):
        yield limited
    assert isinstance(config.additional_config, dict)
    yield from migration.notes(config.additional_config)


def _unsupported(what: str, allowed: tuple[object, ...] = ()) -> str:
    fix = f"Use {' or '.join(map(str, allowed))}." if allowed else "Remove it."
    return f"{what} is not supported on Ascend. {fix}"


def _names_a_class(model: ModelConfig) -> bool:
    saved_config = get_hf_file_to_dict("config.json", model.model, model.revision) or {}
    return bool(saved_config.get("architectures"))


def _model_causes(model: ModelConfig, subject: str) -> Iterator[str]:
    # vLLM fills in the bare decoder's name, and takes that for a pooling model.
    if model.runner_type == "pooling" and not _names_a_class(model):
        yield (
            f'{subject} {model.model} has no "architectures" in its config.json. '
            "Name its ForCausalLM class there."
        )
        return
    found = {
        "text generation": model.runner_type != "pooling",
        "pooling": model.runner_type == "pooling",
        "no attention at all": not model.get_head_size(),
        "an encoder": model.is_encoder_decoder,
    }
    yield from quantization.causes(model, subject)
    for feature, used in found.items():
        if used and feature not in support.MODEL_FEATURES:
            yield f"{subject} {model.model} uses {feature}, which is not supported on Ascend."
    for kind in kinds_of(model):
        for sizes in kind.unsupported_sizes(model):
            yield f"{subject} {model.model} has {sizes}."


def _size_causes(config: VllmConfig) -> Iterator[str]:
    scheduler = config.scheduler_config
    max_model_len = config.model_config.max_model_len
    query_len = config.uniform_decode_query_len

    # vLLM's warm-up runs a prompt of query_len + 1 tokens for this many steps, whatever the limit.
    warmup_steps = 5 if config.speculative_config else 3
    min_model_len = query_len + 2 + query_len * warmup_steps
    if max_model_len < min_model_len:
        yield (
            f"--max-model-len {max_model_len} is too short for vLLM's warm-up at {query_len - 1} "
            f"draft tokens. Use at least {min_model_len}."
        )

    max_num_seqs = MAX_REQUESTS
    if has_row_keyed_graphs(config):
        num_fillers = cdiv(scheduler.max_num_batched_tokens, max(max_model_len, BLOCK_SIZE))
        max_num_seqs -= num_fillers
    if scheduler.max_num_seqs > max_num_seqs:
        yield (
            f"--max-num-seqs {scheduler.max_num_seqs} is more than Ascend's attention takes in "
            f"one call. Use at most {max_num_seqs}."
        )


def _budget_causes(config: VllmConfig) -> Iterator[str]:
    scheduler = config.scheduler_config
    spec = config.speculative_config
    query_len = config.uniform_decode_query_len
    draft_query_len = config.num_lookahead_tokens

    def check(flag: str, budget: int | None, minimum: int, purpose: str) -> Iterator[str]:
        if budget is not None and budget < minimum:
            yield f"{flag} {budget} is too small for {purpose}. Drop it, or use at least {minimum}."

    purpose = "a step" if spec is None else f"{query_len - 1} draft tokens"
    yield from check(
        "--max-num-scheduled-tokens", scheduler.max_num_scheduled_tokens, query_len, purpose
    )

    # vLLM's warm-up and a draft's pass each want one token to spare.
    minimum = max(query_len, draft_query_len) + 1
    if spec is not None and spec.method in ("dflash", "dspark"):
        # A dummy step drafts for every request of a graph keyed by rows, past the draft's buffers.
        num_draft_rows = scheduler.max_num_seqs * draft_query_len
        if spec.enable_adaptive_verification and num_draft_rows > minimum:
            minimum = num_draft_rows
            purpose = "adaptive verification, which drafts for every sequence at once"
    yield from check("--max-num-batched-tokens", scheduler.max_num_batched_tokens, minimum, purpose)
