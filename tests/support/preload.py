"""What every engine would import anyway. Importing it must not initialise the device."""

import contextlib
import gc

import vllm.entrypoints.llm  # noqa: F401
import vllm.v1.engine.async_llm  # noqa: F401
import vllm.v1.engine.core  # noqa: F401
from vllm.plugins import load_general_plugins

load_general_plugins()

import vllm_ascend.kernels.overrides  # noqa: E402, F401
import vllm_ascend.spec_decode.drafts  # noqa: E402, F401
import vllm_ascend.worker.worker  # noqa: E402, F401

with contextlib.suppress(ImportError):
    import tilelang  # noqa: F401  vLLM's JIT monitor imports it if it is installed.
gc.freeze()
