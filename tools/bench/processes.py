"""An engine needs a process to itself."""

import gc
import importlib
import multiprocessing
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Forks once vLLM is imported, which saves most of a start."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    warnings.simplefilter("ignore", FutureWarning)
    importlib.import_module("vllm.plugins").load_general_plugins()
    for name in ("vllm.entrypoints.llm", "vllm_ascend.worker.worker"):
        importlib.import_module(name)
    gc.freeze()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()
