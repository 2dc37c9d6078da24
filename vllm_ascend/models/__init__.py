"""What is particular to a family of models. families.py has a row for each."""

from vllm_ascend.models.families import model_classes


def register() -> None:
    from vllm import ModelRegistry

    for architecture, model_class in model_classes().items():
        ModelRegistry.register_model(architecture, model_class)
