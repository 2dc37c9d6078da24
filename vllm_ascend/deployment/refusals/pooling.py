"""What a server of embeddings or scores cannot have, and what no other can."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_ascend.models.families import family_of


def causes(config: VllmConfig) -> Iterator[str]:
    model = config.model_config
    if model.runner_type != "pooling":
        if model.pooler_config is not None:
            yield (
                f"--pooler-config is given, but {model.model} is served to generate text. "
                "Add --runner pooling, or remove it."
            )
        return
    if model.attn_type == "encoder_only":
        yield (
            f"The model {model.model} ({model.architecture}) is an encoder, whose attention looks "
            "both ways, which is not supported on Ascend. Use a decoder, such as Qwen3-Embedding "
            "or Qwen3-Reranker."
        )
    if (family := family_of(model)) and family.defers_last_norm:
        yield (
            f"Pooling is not supported on Ascend for {family.name}: vLLM would pool its states "
            "before their last norm. Use another decoder, such as Qwen3-Embedding."
        )
    if config.speculative_config is not None:
        yield "A pooling model generates no tokens to draft. Remove --speculative-config."
    if config.kv_transfer_config is not None:
        yield (
            "KV connectors are not supported on Ascend for a pooling model. Remove "
            "--kv-transfer-config and --kv-offloading-size."
        )
