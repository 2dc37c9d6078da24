"""The parallel sizes that a model's shape allows. vLLM's layers would only assert them."""

from collections.abc import Iterator

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size
from vllm.model_executor.models.interfaces import get_eagle_decoder

from vllm_ascend.attention.kinds import kinds_of
from vllm_ascend.deployment.plan.stages import stages_of


def causes(config: VllmConfig) -> Iterator[str]:
    size = config.parallel_config.tensor_parallel_size
    if uneven := list(_uneven(config, size)):
        sizes = " or ".join(map(str, tensor_parallel_sizes(config)))
        fix = f"Use {sizes}." if sizes else "Change --data-parallel-size."
        yield f"--tensor-parallel-size {size} cannot share out {' or '.join(uneven)}. {fix}"
    stages = stages_of(config)
    if not all(stage.layers for stage in stages):
        yield (
            f"--pipeline-parallel-size {len(stages)} leaves a stage without any of the model's "
            f"{sum(stage.layers for stage in stages)} layers. Use fewer stages."
        )
    # vLLM's other scheduler takes a request's drafts while its token is still in the pipeline.
    if stages[1:] and config.speculative_config and not config.scheduler_config.async_scheduling:
        yield (
            "Speculation across pipeline stages needs async scheduling, or vLLM 0.36.0 crashes. "
            "Drop --no-async-scheduling, or use --distributed-executor-backend mp."
        )


def check_hidden_states(target: torch.nn.Module, config: VllmConfig) -> None:
    """For a draft that reads the states of some of the target's layers."""
    model, method = config.model_config.architecture, config.speculative_config.method
    decoder = get_eagle_decoder(target)
    relays = decoder is not None and decoder.supports_aux_hidden_states_over_pp
    if config.parallel_config.pipeline_parallel_size > 1 and not relays:
        raise ValueError(
            f"vLLM's {model} does not pass hidden states between pipeline stages, which {method} "
            "needs. Use ngram, or mtp if the model has such a layer, or drop "
            "--pipeline-parallel-size."
        )


def tensor_parallel_sizes(config: VllmConfig) -> list[int]:
    heads = config.model_config.model_arch_config.total_num_attention_heads
    return [size for size in range(1, heads + 1) if not any(_uneven(config, size))]


def _uneven(config: VllmConfig, size: int) -> Iterator[str]:
    parallel, spec = config.parallel_config, config.speculative_config
    models: dict[str, ModelConfig] = {"model": config.model_config}
    if spec is not None and spec.uses_target_hidden_states:
        models["draft"] = spec.draft_model_config  # vLLM shards it as it does the target.
    for name, model in models.items():
        shape = model.hf_text_config
        parts = {"attention heads": model.model_arch_config.total_num_attention_heads}
        if size % (kv_heads := model.get_total_num_kv_heads() or 1):  # Otherwise they are copied.
            parts["key-value heads"] = kv_heads
        for kind in kinds_of(model):
            parts |= kind.sharded_sizes(model)
        dense_widths = _widths(getattr(shape, "intermediate_size", None))
        if not model.is_moe or getattr(shape, "first_k_dense_replace", False):
            parts["MLP columns"] = next((width for width in dense_widths if width % size), 0)
        if model.is_moe and not parallel.enable_expert_parallel:
            dp = parallel.data_parallel_size
            replicas = f" in {dp} data-parallel replicas" if dp > 1 else ""
            for width in _widths(getattr(shape, "moe_intermediate_size", None)) or dense_widths:
                if width % (size * dp):
                    yield (
                        f"the {width} columns of each expert{replicas} without "
                        "--enable-expert-parallel"
                    )
        parts["padded vocabulary rows"] = pad_vocab_size(model.get_vocab_size())
        yield from (f"the {name}'s {n} {part}" for part, n in parts.items() if n % size)


def _widths(saved: int | list[int] | None) -> list[int]:
    """Some families, such as Hunyuan, give a width for each layer."""
    if isinstance(saved, int):
        return [saved]
    return sorted(set(saved or ()))
