"""Fills vLLM's cache of what each model class supports.

vLLM would start a process for each class that the tests meet, and each would import vLLM anew.
"""

import tests.conftest  # noqa: F401

if __name__ == "__main__":
    from vllm.model_executor.models.registry import ModelRegistry, _ModelInfo

    from vllm_ascend.models.families import FAMILIES, model_classes

    unlisted = ("Qwen3_5ForCausalLM", "TransformersForCausalLM")
    for architecture in (*FAMILIES | model_classes(), *unlisted):
        model = ModelRegistry.models[architecture]
        facts = _ModelInfo.from_model_cls(model.load_model_cls())
        model._save_modelinfo_to_cache(facts, model._get_module_hash())
