"""What the plugin does not support, refused before any weights load."""

import importlib.util
from collections.abc import Iterator

from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from vllm_ascend.device.chips import BLOCK_SIZE, HEAD_SIZES
from vllm_ascend.spec_decode import DRAFTS

METHODS = ("dflash", "dspark", "eagle3", "ngram", "ngram_gpu")


def refuse_unsupported(config: VllmConfig) -> None:
    for refusal in _refusals(config):
        raise ValueError(refusal)


def _refusals(config: VllmConfig) -> Iterator[str]:
    yield from _model_refusals(config.model_config, "The model")
    for setting, used in _optional_features(config).items():
        if used:
            yield f"{setting} is not supported on Ascend. Remove it."
    cache = config.cache_config
    if cache.cache_dtype not in ("auto", "float16", "bfloat16"):
        yield f"--kv-cache-dtype {cache.cache_dtype} is not supported on Ascend. Use auto."
    if cache.user_specified_block_size and cache.block_size != BLOCK_SIZE:
        yield f"--block-size {cache.block_size} is not supported on Ascend. Use {BLOCK_SIZE}."
    spec = config.speculative_config
    for backend in filter(None, (config.attention_config.backend, spec and spec.attention_backend)):
        if backend.name not in ("CUSTOM", "FLASH_ATTN"):
            yield (
                f"--attention-backend {backend.name} is not supported on Ascend. "
                "Leave it unset, or use FLASH_ATTN for the flash-attn-npu package."
            )
        elif backend.name == "FLASH_ATTN" and not importlib.util.find_spec("flash_attn_npu_3"):
            yield "--attention-backend FLASH_ATTN needs the flash-attn-npu package. Install it."
    if spec is None:
        return
    if spec.custom_method or spec.method not in METHODS:
        yield (
            f"The speculative method {spec.custom_method or spec.method!r} is not supported on "
            f"Ascend. Use one of {', '.join(METHODS)}."
        )
    if not spec.method.startswith("ngram"):
        yield from _model_refusals(spec.draft_model_config, "The draft")
    if spec.method in ("dflash", "dspark") and spec.draft_model_config.architecture not in DRAFTS:
        yield (
            f"The draft architecture {spec.draft_model_config.architecture} is not supported on "
            f"Ascend. Use one of {', '.join(DRAFTS)}."
        )


def _model_refusals(model: ModelConfig, subject: str) -> Iterator[str]:
    kinds = {
        "multi-head latent attention (MLA)": model.use_mla,
        "Mamba or linear-attention layers": model.is_hybrid or not model.get_head_size(),
        "an encoder or multimodal inputs": model.is_encoder_decoder or model.is_multimodal_model,
        "pooling (--runner pooling)": model.runner_type == "pooling",
        f"the quantization {model.quantization}": model.quantization is not None,
    }
    for kind, used in kinds.items():
        if used:
            yield f"{subject} {model.model} uses {kind}, which is not supported on Ascend."
    if model.get_head_size() not in HEAD_SIZES:
        yield (
            f"{subject} {model.model} has head size {model.get_head_size()}, "
            f"and Ascend's attention takes only {', '.join(map(str, HEAD_SIZES))}."
        )


def _optional_features(config: VllmConfig) -> dict[str, object]:
    model, parallel, offload = config.model_config, config.parallel_config, config.offload_config
    all2all = parallel.all2all_backend
    return {
        "LoRA (--enable-lora)": config.lora_config,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "Sequence parallelism (--enable-hc-sp)": parallel.enable_hc_sp,
        "Microbatching (--enable-dbo, --ubatch-size)": parallel.use_ubatching,
        "--enable-eplb": parallel.enable_eplb,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "--enable-fault-tolerance": parallel.enable_fault_tolerance,
        f"--all2all-backend {all2all}": all2all not in ("auto", "allgather_reducescatter"),
        "--enable-batch-sharded-sampling": parallel.enable_batch_sharded_sampling,
        "--kv-transfer-config": config.kv_transfer_config,
        "--kv-offloading-size": config.cache_config.kv_offloading_size,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        "--watermark-config": config.watermark_config,
        "--use-fp64-gumbel": model.use_fp64_gumbel,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
