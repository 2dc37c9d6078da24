"""tests/e2e/test_images.py shows the wrong text that this patch prevents."""

import inspect
from pathlib import Path

import vllm
from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration as Model

from vllm_ascend.patches import deepstack_reset


def test_deepstack_reset():
    assert "_clear_deepstack_input_embeds" in inspect.getsource(Model.forward)
    assert "_num_tokens" in inspect.getsource(Model._clear_deepstack_input_embeds)
    assert "_clear_deepstack" not in inspect.getsource(deepstack_reset._embed)
    runner = Path(vllm.__file__).parent / "v1/worker/gpu"
    assert not any("deepstack" in file.read_text() for file in runner.rglob("*.py"))
