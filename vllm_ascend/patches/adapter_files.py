"""Keys cached blocks by an adapter's contents, and turns away a request whose adapter has gone.

Cause: vLLM knows an adapter only by its name and path. Retrained in the same folder, it would
reuse its old blocks, from the card, the host or a store. Deleted, it could end the engine.
Remove when vLLM's hashes cover an adapter's contents, and a failed load fails only its requests.
"""

from vllm.lora.request import LoRARequest
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from vllm_ascend.lora import files

add_lora = EngineCore.add_lora
preprocess_add_request = EngineCore.preprocess_add_request
lora_hash_keys = kv_cache_utils._gen_lora_extra_hash_keys


def _add_and_note(self: EngineCore, lora_request: LoRARequest) -> bool:
    is_added = add_lora(self, lora_request)
    files.note_loaded(lora_request)
    return is_added


def _preprocess_and_admit(self: EngineCore, request: EngineCoreRequest) -> tuple[Request, int]:
    config = self.vllm_config.lora_config
    if config is None or request.lora_request is None:
        return preprocess_add_request(self, request)
    assert config.max_cpu_loras is not None
    try:
        files.admit(request.lora_request, config.max_cpu_loras)
    except Exception:
        if self.mm_receiver_cache is not None and request.mm_features:
            # The front end counts on this cache, whatever becomes of the request.
            self.mm_receiver_cache.get_and_update_features(request.mm_features)
        raise
    request.block_hashes = None  # A front end would know only the path.
    return preprocess_add_request(self, request)


def _keys_with_contents(request: Request) -> list[tuple[str, str, str]]:
    if request.lora_request is None:
        return []
    digest = files.digest_of(request.lora_request)
    return [(tag, name, digest) for tag, name, _ in lora_hash_keys(request)]


def apply() -> None:
    EngineCore.add_lora = _add_and_note
    EngineCore.preprocess_add_request = _preprocess_and_admit
    kv_cache_utils._gen_lora_extra_hash_keys = _keys_with_contents
