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
from vllm_ascend.deployment import migration, support
from vllm_ascend.deployment.memory import logprobs
from vllm_ascend.deployment.refusals import arithmetic, drafts, loading, media, parallel
from vllm_ascend.deployment.settings import review
from vllm_ascend.device import runtime
from vllm_ascend.device.chips import BLOCK_SIZE, MAX_REQUESTS
from vllm_ascend.graph.modes import has_row_keyed_graphs
from vllm_ascend.models.families import FAMILIES, MTP_ARCHITECTURES


def causes(config: VllmConfig) -> Iterator[str]:
    """A sentence for each. A deployment refused here builds no layers, so their causes join in."""
    if found := list(_causes(config)):
        yield from found
        yield from _layer_causes(config)


def _layer_causes(config: VllmConfig) -> list[str]:
    from vllm.model_executor.model_loader.utils import initialize_model

    from vllm_ascend.deployment.memory.meta import META, on_meta
    from vllm_ascend.deployment.refusals import layers

    register_layers()
    # The causes found so far may well keep the model from being built.
    with suppress(Exception), on_meta(config, tensor_parallel_size=1) as plain:
        plain.quant_config = plain.lora_config = None
        plain.cache_config.cache_dtype, plain.cache_config.block_size = "auto", BLOCK_SIZE
        plain.cache_config.kv_cache_layout = cache_kind_of(plain.model_config).kv_cache_layout.name
        plain.compilation_config.mode = CompilationMode.NONE
        plain.compilation_config.custom_ops = ["all"]
        with set_default_torch_dtype(plain.model_config.dtype), META:
            return list(layers.causes(initialize_model(plain)))
    return []


def _causes(config: VllmConfig) -> Iterator[str]:
    model, spec = config.model_config, config.speculative_config
    yield from _model_causes(model, "The model")
    yield from arithmetic.causes(model)
    if model.dtype not in runtime.attention_dtypes():
        name = str(model.dtype).removeprefix("torch.")
        yield _unsupported(f"--dtype {name}", support.FORMATS)
    yield from review.causes(config)
    yield from loading.causes(config)
    if "://" in (folder := config.profiler_config.torch_profiler_dir):
        yield f"torch_npu cannot write to {folder}. Use a local torch_profiler_dir."
    if model.supports_multimodal_inputs:
        yield from media.causes(model)
    yield from _size_causes(config)
    yield from _budget_causes(config)
    yield from parallel.causes(config)
    for kind in kinds_of(model):
        yield from kind.refusals(config)
    if envs.VLLM_BATCH_INVARIANT:
        yield _unsupported("VLLM_BATCH_INVARIANT")
    if spec is None:
        return
    if (method := spec.custom_method or spec.method) not in support.METHODS:
        yield _unsupported(f"The speculative method {method!r}", support.METHODS)
    elif method == "mtp":
        yield from _mtp_causes(spec)
    elif not method.startswith("ngram"):
        yield from _model_causes(spec.draft_model_config, "The draft")
        if not needs_own_draft(model):
            yield from drafts.causes(spec)


def _mtp_causes(spec: SpeculativeConfig) -> Iterator[str]:
    draft = spec.draft_model_config
    if draft.architecture not in MTP_ARCHITECTURES:
        yield f"The model {draft.model} has no MTP layer that Ascend serves. Use another method."
    elif spec.use_multi_module_mtp():
        yield (
            f"The model {draft.model} has {spec.num_mtp_modules()} MTP modules, and Ascend runs "
            "only the first. Set num_speculative_tokens to 1."
        )


def notes(config: VllmConfig) -> Iterator[str]:
    """What is served, but should not go unsaid."""
    architectures = config.model_config.architectures
    if FAMILIES.keys().isdisjoint(architectures):
        yield (
            f"{architectures[0]} is unverified on Ascend: it is served if its layers need nothing "
            "unsupported, but it has not been compared with transformers."
        )
    yield from review.notes(config)
    if limited := logprobs.note(config):
        yield limited
    yield from migration.notes(config.additional_config)


def _unsupported(what: str, allowed: tuple[object, ...] = ()) -> str:
    fix = f"Use {' or '.join(map(str, allowed))}." if allowed else "Remove it."
    return f"{what} is not supported on Ascend. {fix}"


def _saved_config(model: ModelConfig) -> dict[str, object]:
    return get_hf_file_to_dict("config.json", model.model, model.revision) or {}


def _model_causes(model: ModelConfig, subject: str) -> Iterator[str]:
    # vLLM fills in the bare decoder's name, and takes that for a pooling model.
    if model.runner_type == "pooling" and not _saved_config(model).get("architectures"):
        yield (
            f'{subject} {model.model} has no "architectures" in its config.json. '
            "Name its ForCausalLM class there."
        )
        return
    found = {
        "text generation": model.runner_type != "pooling",
        "pooling (--runner pooling)": model.runner_type == "pooling",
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
    cache, scheduler, spec = config.cache_config, config.scheduler_config, config.speculative_config
    enlarged = (
        cache_kind_of(config.model_config).holds_states and cache.block_size % BLOCK_SIZE == 0
    )
    if cache.user_specified_block_size and cache.block_size != BLOCK_SIZE and not enlarged:
        yield _unsupported(f"--block-size {cache.block_size}", (BLOCK_SIZE,))

    length, rows = config.model_config.max_model_len, config.uniform_decode_query_len
    # vLLM's warm-up runs a prompt of rows + 1 tokens for this many steps, whatever the limit.
    if length < (least := rows + 2 + rows * (5 if spec else 3)):
        yield (
            f"--max-model-len {length} is too short for vLLM's warm-up at {rows - 1} draft "
            f"tokens. Use at least {least}."
        )

    most = MAX_REQUESTS
    if has_row_keyed_graphs(config):
        most -= cdiv(scheduler.max_num_batched_tokens, max(length, BLOCK_SIZE))  # For fillers.
    if scheduler.max_num_seqs > most:
        yield (
            f"--max-num-seqs {scheduler.max_num_seqs} is more than Ascend's attention takes in "
            f"one call. Use at most {most}."
        )


def _budget_causes(config: VllmConfig) -> Iterator[str]:
    scheduler, spec = config.scheduler_config, config.speculative_config
    rows, draft_rows = config.uniform_decode_query_len, config.num_lookahead_tokens

    def check(flag: str, budget: int | None, least: int, what: str) -> Iterator[str]:
        if budget is not None and budget < least:
            yield f"{flag} {budget} is too small for {what}. Drop it, or use at least {least}."

    what = f"{rows - 1} draft tokens"
    yield from check("--max-num-scheduled-tokens", scheduler.max_num_scheduled_tokens, rows, what)
    least = max(rows, draft_rows) + 1  # vLLM's warm-up and a draft's pass want one to spare.
    if spec is not None and spec.method in ("dflash", "dspark"):
        # A dummy step drafts for every request of a graph keyed by rows, past the draft's buffers.
        every = scheduler.max_num_seqs * draft_rows
        if spec.enable_adaptive_verification and every > least:
            least, what = every, "adaptive verification, which drafts for every sequence at once"
    yield from check("--max-num-batched-tokens", scheduler.max_num_batched_tokens, least, what)
