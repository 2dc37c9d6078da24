"""What every engine would import anyway. Importing it must not initialise the device."""

import contextlib
import gc
import importlib

import torch

# As in the CPU build that a card uses. The CUDA build's own answer would forbid forking.
torch.cuda.is_available = lambda: False

for name in ("vllm.entrypoints.llm", "vllm.v1.engine.async_llm", "vllm.v1.engine.core"):
    importlib.import_module(name)
importlib.import_module("vllm.plugins").load_general_plugins()
for name in ("kernels.runner.overrides", "models.drafts", "models.mtp", "worker.worker"):
    importlib.import_module(f"vllm_ascend.{name}")
# vLLM would start an interpreter to inspect each of these, which takes as long as an engine.
registry, v4 = importlib.import_module("vllm").ModelRegistry, "vllm_ascend.models.deepseek_v4"
for name, lazy in list(registry.models.items()):
    if getattr(lazy, "module_name", None) == v4:
        registry.register_model(name, getattr(importlib.import_module(v4), lazy.class_name))
with contextlib.suppress(ImportError):
    importlib.import_module("tilelang")  # vLLM's JIT monitor does, if it is installed.
gc.freeze()
