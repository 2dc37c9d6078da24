"""What every engine would import anyway. Importing it must not initialise the device."""

import contextlib
import gc
import importlib

import torch

# As in the CPU build that a card uses. The CUDA build's own answers would forbid forking.
torch.cuda.is_available = lambda: False
torch.cuda._is_in_bad_fork = lambda: False

for name in ("vllm.entrypoints.llm", "vllm.v1.engine.async_llm", "vllm.v1.engine.core"):
    importlib.import_module(name)
importlib.import_module("vllm.plugins").load_general_plugins()
for name in ("kernels.runner.overrides", "models.drafts", "models.mtp", "worker.worker"):
    importlib.import_module(f"vllm_ascend.{name}")
with contextlib.suppress(ImportError):
    importlib.import_module("tilelang")  # vLLM's JIT monitor does, if it is installed.
gc.freeze()
