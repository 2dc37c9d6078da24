"""The parallel sizes that a model's shape allows. vLLM's layers would only assert them."""

from collections.abc import Iterator

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size
from vllm.model_executor.models.interfaces import get_eagle_decoder

from vllm_ascend.attention.kinds import kinds_of
from vllm_ascend.deployment.plan.stages import stages_of
from vllm_ascend.deployment.refusals import context_parallel


def causes(config: VllmConfig) -> Iterator[str]:
    size = config.parallel_config.tensor_parallel_size
    if uneven := list(_uneven(config, size)):
        sizes = " or ".join(map(str, tensor_parallel_sizes(config)))
        fix = f"Use {sizes}." if sizes else "Change --data-parallel-size."
        yield f"--tensor-parallel-size {size} cannot share out {' or '.join(uneven)}. {fix}"
    yield from context_parallel.causes(config)
    stages = stages_of(config)
    if not all(stage.layers for stage in stages):
        yield (
            f"--pipeline-parallel-size {len(stages)} leaves a stage without any of the model's "
            f"{sum(stage.layers for stage in stages)} layers. Use fewer stages."
        )
    # vLLM's other scheduler takes a request's drafts while its token is still in the pipeline.
    is_async = config.scheduler_config.async_scheduling
    if len(stages) > 1 and config.speculative_config and not is_async:
        yield (
            "Speculation across pipeline stages needs async scheduling, or vLLM 0.36.0 crashes. "
            "Drop --no-async-scheduling, or use --distributed-executor-backend mp."
        )


def check_hidden_states(target: torch.nn.Module, config: VllmConfig) -> None:
    """For a draft that reads the states of some of the target's layers."""
    assert config.speculative_config is not None
    model = config.model_config.architecture
    method = config.speculative_config.method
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
    step = config.parallel_config.decode_context_parallel_size  # It must divide them.
    return [size for size in range(step, heads + 1, step) if not any(_uneven(config, size))]


def _uneven(config: VllmConfig, tp_size: int) -> Iterator[str]:
    """Names each part of the target and the draft that this many ranks cannot share out."""
    models = {"model": config.model_config}
    spec = config.speculative_config
    if spec is not None and spec.uses_target_hidden_states:
        models["draft"] = spec.draft_model_config  # vLLM shards it as it does the target.
    for name, model in models.items():
        if model.is_moe and not config.parallel_config.enable_expert_parallel:
            yield from _uneven_experts(model, tp_size, config.parallel_config.data_parallel_size)
        for part, count in _sharded_sizes(model, tp_size).items():
            if count % tp_size:
                yield f"the {name}'s {count} {part}"


def _sharded_sizes(model: ModelConfig, tp_size: int) -> dict[str, int]:
    text_config = model.hf_text_config
    sizes = {"attention heads": model.model_arch_config.total_num_attention_heads}
    num_kv_heads = model.get_total_num_kv_heads() or 1
    if tp_size % num_kv_heads:  # Otherwise vLLM copies each to several ranks.
        sizes["key-value heads"] = num_kv_heads
    for kind in kinds_of(model):
        sizes |= kind.sharded_sizes(model)
    if not model.is_moe or getattr(text_config, "first_k_dense_replace", False):
        widths = _widths(getattr(text_config, "intermediate_size", None))
        sizes["MLP columns"] = next((width for width in widths if width % tp_size), 0)
    sizes["padded vocabulary rows"] = pad_vocab_size(model.get_vocab_size())
    return sizes


def _uneven_experts(model: ModelConfig, tp_size: int, dp_size: int) -> Iterator[str]:
    """Without expert parallelism, each expert is cut across the ranks of all replicas."""
    text_config = model.hf_text_config
    widths = _widths(getattr(text_config, "moe_intermediate_size", None))
    widths = widths or _widths(getattr(text_config, "intermediate_size", None))
    replicas = f" in {dp_size} data-parallel replicas" if dp_size > 1 else ""
    for width in widths:
        if width % (tp_size * dp_size):
            yield f"the {width} columns of each expert{replicas} without --enable-expert-parallel"


def _widths(saved: int | list[int] | None) -> list[int]:
    """Some families, such as Hunyuan, give a width for each layer."""
    if isinstance(saved, int):
        return [saved]
    return sorted(set(saved or ()))
