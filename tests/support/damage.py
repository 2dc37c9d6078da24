"""Checkpoints with tensors taken out or put in, and what a worker says when it loads them."""

import shutil
import tempfile

from safetensors.torch import load_file, save_file


def tensors_of(folder):
    return load_file(f"{folder}/model.safetensors")


def damaged(source, root, without=None, extra=None):
    """A copy, without the tensors whose names contain `without`."""
    folder = tempfile.mkdtemp(dir=root)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = tensors_of(source)
    kept = {name: t for name, t in tensors.items() if not (without and without in name)}
    assert (len(kept) < len(tensors)) == bool(without)
    save_file(kept | (extra or {}), f"{folder}/model.safetensors")
    return folder


def complaints(engine, action):
    """Each rank's error from action(worker), or an empty string."""

    def attempt(worker):
        try:
            action(worker)
        except ValueError as error:
            return str(error)
        return ""

    return engine.on_workers(attempt)


def loading(target, **options):
    """An action that loads another model, or its draft, without another engine."""

    def load(worker):
        from vllm import EngineArgs
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import get_model

        parallel = worker.parallel_config
        config = EngineArgs(
            target,
            dtype="bfloat16",
            max_model_len=64,
            enforce_eager=True,
            skip_tokenizer_init=True,
            tensor_parallel_size=parallel.tensor_parallel_size,
            **options,
        ).create_engine_config()
        spec = config.speculative_config
        with set_current_vllm_config(config):
            get_model(vllm_config=config, model_config=spec and spec.draft_model_config)

    return load
