"""Let vLLM 0.36.0 start under triton-ascend 3.2.

Cause: that release is built on Triton 3.2, and vLLM uses names that came later. It imports
`triton.experimental.gluon` and `triton.language.core._aggregate` for other vendors' kernels, and
its compile monitor needs `triton.knobs` at the end of every warm-up. triton-ascend also refuses
more than 65,535 programs in a launch unless told to fold them onto the cores, and vLLM's samplers
launch one per 1,024 logits: 440 rows of Qwen3's vocabulary are enough.

Remove each stand-in once the oldest triton-ascend that we support has the name. A name that
exists is never touched.
"""

import importlib
import importlib.util
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any


def apply() -> None:
    """Supply what the installed triton-ascend lacks. Any other Triton is left alone."""
    if importlib.util.find_spec("triton") is None:
        return
    import triton
    from triton.backends import backends

    if "ascend" not in backends:
        return
    os.environ.setdefault("TRITON_ALL_BLOCKS_PARALLEL", "1")

    for name in ("experimental", "experimental.gluon", "experimental.gluon.language"):
        _add_if_missing(f"triton.{name}")
    if not hasattr(triton.language.core, "_aggregate"):
        triton.language.core._aggregate = _refuse_aggregate
    if knobs := _add_if_missing("triton.knobs"):
        _forward_compile_hook(knobs, triton.JITFunction)


def _add_if_missing(name: str) -> ModuleType | None:
    """Register an empty module under `name` and return it, unless one can be imported."""
    try:
        importlib.import_module(name)
    except ImportError:
        module = sys.modules[name] = ModuleType(name)
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
        return module
    return None


def _refuse_aggregate(cls: type) -> type:
    raise NotImplementedError(f"{cls.__name__} is a Triton aggregate, which triton-ascend lacks")


def _forward_compile_hook(knobs: Any, jit_function: Any) -> None:
    """Make the monitor's hook fire from where Triton 3.2 keeps it, so it still reports."""
    knobs.autotuning = SimpleNamespace(print=False)
    knobs.runtime = SimpleNamespace(jit_post_compile_hook=jit_function.compiled_hook)

    def forward(**details: Any) -> Any:
        hook = knobs.runtime.jit_post_compile_hook
        return hook(**details) if hook else None

    jit_function.compiled_hook = forward
