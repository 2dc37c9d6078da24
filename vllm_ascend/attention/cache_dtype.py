"""`--kv-cache-dtype int8`, a value that vLLM takes only once a plugin has registered it."""

import torch
from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
from vllm.v1.kv_cache_interface import KVQuantMode

INT8 = "int8"


class Int8Handler:
    name = INT8

    def torch_dtype(self) -> torch.dtype:
        return torch.int8

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM  # The layer lays its rows out, and none of vLLM's kernels do.


def register() -> None:
    if not is_known_kv_cache_dtype(INT8):
        register_kv_cache_dtype(INT8)(Int8Handler)
