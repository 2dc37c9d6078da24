"""The software NPU: a PyTorch device named `npu`, and a `torch_npu` module that drives it."""

import functools
import importlib.machinery
import os
import sys
import types

import torch

from vllm_ascend.sim import aten, flash_attn, graphs, hccl, native, npu, ops, profiler, streams
from vllm_ascend.sim.ops.attention import update_in_graph
from vllm_ascend.sim.triton import backend

DEFAULT_GIB = 4
_libraries: list[torch.library.Library] = []  # Their registrations die with them.


def _library(namespace: str, kind: str) -> torch.library.Library:
    _libraries.append(torch.library.Library(namespace, kind))
    return _libraries[-1]


def _memory_bytes() -> int:
    text = os.environ.get("VLLM_ASCEND_SIM_GIB") or str(DEFAULT_GIB)
    if not text.replace(".", "", 1).isdigit():
        raise ValueError(f"VLLM_ASCEND_SIM_GIB={text!r} is not a number of GiB, such as 8.")
    return int(float(text) * 2**30)


def _training_attention(*args: object, **kwargs: object) -> None:
    """transformers imports this name whenever it finds torch_npu."""
    raise NotImplementedError("The software NPU has no npu_fusion_attention.")


@functools.cache
def install(chip: str) -> None:
    """Makes this process's `npu` device a software A2 or A3."""
    if chip not in npu._MODELS:
        raise ValueError(f"VLLM_ASCEND_SIM={chip!r} is not a chip. Set it to a2 or a3.")
    if "torch_npu" in sys.modules:
        raise RuntimeError(
            "The software NPU cannot replace a torch_npu that is already loaded. "
            "Unset VLLM_ASCEND_SIM, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 as well."
        )
    memory = _memory_bytes()
    os.environ.setdefault("VLLM_ASCEND_DRIVER_VERSION", graphs.DRIVER)
    native.compiler()
    library = native.build()
    torch.ops.load_library(str(library))
    npu._model = npu._MODELS[chip]
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)
    streams.serve_device_guard(_library("npu_sim", "FRAGMENT"))
    torch.ops.npu_sim.set_capacity(memory)
    torch.ops.npu_sim.start(npu.device_count())
    aten.bind(_library("aten", "IMPL"))
    os.register_at_fork(before=npu._note_initialization)
    hccl.register()
    backend.register(library)

    torch_npu = types.ModuleType("torch_npu")
    vars(torch_npu).update(
        ops.define(_library("npu", "DEF")),
        npu=npu,
        profiler=profiler,
        npu_fusion_attention=_training_attention,
        _C=types.SimpleNamespace(
            _distributed_c10d=types.SimpleNamespace(ProcessGroupHCCL=hccl.ProcessGroupHCCL),
            _weak_ref_tensor=torch.ops.npu_sim.weak_alias.default,
            _construct_storage_from_data_pointer=torch._C._construct_storage_from_data_pointer,
            _npu_fused_infer_attention_score_out_graph=update_in_graph,
        ),
        __spec__=importlib.machinery.ModuleSpec("torch_npu", None),
        __version__="2.14.0+software",
    )
    sys.modules.update(torch_npu=torch_npu, flash_attn_npu_3=flash_attn)
