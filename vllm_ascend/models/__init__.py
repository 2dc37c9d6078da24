"""What is particular to a family of models."""


def register_families() -> None:
    from vllm import ModelRegistry

    # vLLM's default for Llama is its Transformers backend, which would miss our rotary kernel.
    ModelRegistry.register_model(
        "LlamaForCausalLM", "vllm.model_executor.models.llama:LlamaForCausalLM"
    )
