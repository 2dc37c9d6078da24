"""Fills vLLM's cache of what each model class supports.

vLLM would start a process for each class that the tests meet, and each would import vLLM anew.
"""

import tests.conftest  # noqa: F401

if __name__ == "__main__":
    from vllm.model_executor.models.registry import ModelRegistry, _ModelInfo

    from vllm_ascend import models
    from vllm_ascend.deployment import support

    served = support.FAMILIES | support.MEDIA_FAMILIES | models.DRAFTS | models.MTP_DRAFTS
    for name in (*served, "DSparkDraftModel", "Qwen3_5ForCausalLM", "TransformersForCausalLM"):
        model = ModelRegistry.models[name]
        facts = _ModelInfo.from_model_cls(model.load_model_cls())
        model._save_modelinfo_to_cache(facts, model._get_module_hash())
