"""The tensor-parallel sizes that a model's shape allows. vLLM's layers would only assert them."""

from collections.abc import Iterator

from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size


def causes(config: VllmConfig) -> Iterator[str]:
    size = config.parallel_config.tensor_parallel_size
    if uneven := list(_uneven(config, size)):
        sizes = " or ".join(map(str, tensor_parallel_sizes(config)))
        fix = f"Use {sizes}." if sizes else "Change --data-parallel-size."
        yield f"--tensor-parallel-size {size} cannot share out {' or '.join(uneven)}. {fix}"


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
        if model.is_hybrid:
            parts["delta key heads"] = getattr(shape, "linear_num_key_heads", 0)
        if not model.is_moe and isinstance(width := getattr(shape, "intermediate_size", 0), int):
            parts["MLP columns"] = width
        width, dp = getattr(shape, "moe_intermediate_size", 0), parallel.data_parallel_size
        if model.is_moe and not parallel.enable_expert_parallel and width % (size * dp):
            replicas = f" in {dp} data-parallel replicas" * (dp > 1)
            yield f"the {width} columns of each expert{replicas} without --enable-expert-parallel"
        parts["padded vocabulary rows"] = pad_vocab_size(model.get_vocab_size())
        yield from (f"the {name}'s {n} {part}" for part, n in parts.items() if n % size)
