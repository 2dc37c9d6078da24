from types import SimpleNamespace

from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.v1.worker.gpu.lora_utils import LoraState, get_num_active_loras_for_dispatch

from vllm_ascend.patches import adapter_files


def test_adapter_files():
    request = SimpleNamespace(lora_request=LoRARequest("name", 1, "folder"))
    assert adapter_files.lora_hash_keys(request) == [("lora", "name", "folder")]


def test_idle_adapters():
    assert get_num_active_loras_for_dispatch(LoRAConfig(), LoraState(1), [], dummy_run=True) > 0
