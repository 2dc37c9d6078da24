"""The table of families agrees with the tests, and with vLLM's registry."""

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import ModelRegistry

from tests.support import families, latent, routed
from vllm_ascend.models.families import FAMILIES, model_classes


def test_every_family_of_text_models_is_compared_with_transformers():
    tables = families.SERVED, families.MORE_OPTIONS, latent.FAMILIES, routed.FAMILIES
    model_types = {model_type for table in tables for model_type, _ in table.values()}
    model_types |= {"qwen3_next", "deepseek_v4", "kimi_linear"}  # These have their own files.
    compared = {MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type] for model_type in model_types}
    compared.add("Qwen4ExpForCausalLM")  # In test_qwen4.py.
    compared.add("MiniMaxM3SparseForCausalLM")  # In test_minimax_m3.py.
    compared.add("InklingForConditionalGeneration")  # Its text, in test_inkling.py.
    assert compared == {key for key, family in FAMILIES.items() if not family.tower}


def test_vllm_loads_each_class_that_the_table_names():
    for architecture, name in model_classes().items():
        model_class = ModelRegistry.models[architecture].load_model_cls()
        assert f"{model_class.__module__}:{model_class.__name__}" == name
