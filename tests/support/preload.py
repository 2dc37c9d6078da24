"""What every engine would import anyway. Importing it must not initialise the device."""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import time

import torch
from triton.runtime.cache import triton_key

import vllm_ascend

# As in the CPU build that a card uses. The CUDA build's own answers would forbid forking.
torch.cuda.is_available = lambda: False
torch.cuda._is_in_bad_fork = lambda: False

for name in ("vllm.entrypoints.llm", "vllm.v1.engine.async_llm", "vllm.v1.engine.core"):
    importlib.import_module(name)
importlib.import_module("vllm.plugins").load_general_plugins()
for name in ("models.drafts", "models.mtp", "worker.worker"):
    importlib.import_module(f"vllm_ascend.{name}")
with contextlib.suppress(ImportError):
    importlib.import_module("tilelang")  # vLLM's JIT monitor does, if it is installed.
# A process does each of these once. One hashes Triton's library, and one searches every module.
triton_key()
importlib.import_module("vllm_ascend.kernels.runner.overrides").register()

if vllm_ascend.software_chip():
    # vLLM's processes spin on this while they wait. Here up to eight ranks share two cores.
    os.sched_yield = functools.partial(time.sleep, 0.001)

# Freezing would not last: vLLM thaws and collects after each capture, which would walk and copy
# all that was imported. Python crashes if it frees a function that it no longer tracks, so a list
# keeps it all, and an extra reference keeps the list when the interpreter exits.
gc_untrack = importlib.import_module("vllm.utils.gc_utils").gc_untrack
gc.collect()
imported = gc_untrack([gc_untrack(each) for each in gc.get_objects()])
ctypes.pythonapi.Py_IncRef(ctypes.py_object(imported))
