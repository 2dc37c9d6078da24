"""Each test shows upstream's fault or missing seam. When one fails, review or delete its patch."""

import ast
import inspect
import os
import pkgutil
import re
import subprocess
import textwrap
from pathlib import Path

import pytest
import torch
import vllm
from vllm import EngineArgs
from vllm.platforms import current_platform
from vllm.transformers_utils.configs.speculators.algos import SUPPORTED_SPECULATORS_TYPES
from vllm.usage.usage_lib import UsageContext
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_ascend import patches
from vllm_ascend.patches import (
    batch_defaults,
    cuda_names,
    delta_warm_up,
    draft_formats,
    draft_request_sizes,
    environment_table,
    graph_capture,
    launcher_cxx20,
    layer_check,
    placeholder_metrics,
    thinking_warm_up,
    unchanged_uploads,
)

VLLM = Path(vllm.__file__).parent


def source(*paths):
    return "".join((VLLM / path).read_text() for path in paths)


def test_every_patch_is_applied_and_has_a_test():
    names = {module.name for module in pkgutil.iter_modules(patches.__path__)}
    applied = {*patches.ON_CARD, *patches.EVERYWHERE, *patches.IN_WORKER}
    assert names == applied
    tests = "".join(file.read_text() for file in Path(__file__).parent.glob("test_*.py"))
    assert [name for name in names if f"def test_{name}(" not in tests] == []


def test_batch_defaults(configure, target):
    config = configure(target)
    speculation = {"method": "ngram", "num_speculative_tokens": 8}
    arguments = EngineArgs(target, speculative_config=speculation, enable_chunked_prefill=True)
    batch_defaults.set_batch_defaults(
        arguments, UsageContext.OPENAI_API_SERVER, config.model_config, config.parallel_config
    )
    assert arguments.max_num_batched_tokens < arguments.max_num_seqs * 9
    patched = configure(target, speculative_config=speculation).scheduler_config
    assert patched.max_num_batched_tokens > patched.max_num_seqs * 9


def test_environment_table(monkeypatch):
    monkeypatch.setattr(vllm.envs, "environment_variables", dict(vllm.envs.environment_variables))
    known = {name: os.environ[name] for name in vllm.envs.environment_variables.keys() & os.environ}
    monkeypatch.setattr(os, "environ", known | {"VLLM_ASCEND_SIM_NEW": "8"})
    with pytest.raises(ValueError, match="VLLM_ASCEND_SIM_NEW"):
        current_platform.validate_environ(hard_fail=True)
    environment_table.apply()
    current_platform.validate_environ(hard_fail=True)
    assert vllm.envs.VLLM_ASCEND_SIM_NEW == "8"


@pytest.mark.parametrize(("users", "macros"), [("", "202002L MINE"), ("c++ -DMINE=1", "202002L 1")])
def test_launcher_cxx20(monkeypatch, users, macros):
    """The contract's `launcher` part shows triton-ascend's fault."""
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"], "CC": users})
    for _ in range(2):  # A worker inherits its parent's.
        launcher_cxx20.apply()
    command = [os.environ["CC"], "-std=c++17", "-E", "-P", "-xc++", "-"]
    output = subprocess.check_output(command, input="__cplusplus MINE", env=os.environ, text=True)
    assert output.strip() == macros


def test_draft_formats(configure, checkpoints, target):
    from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig

    saved = {"aux_hidden_state_layer_ids": [1], "mask_token_id": 0, "block_size": 4}
    saved["sliding_window_non_causal"] = False
    upstream, patched = {}, {}
    draft_formats.CONVERTERS["dflash"](saved, upstream)
    SUPPORTED_SPECULATORS_TYPES["dflash"](config_dict=saved, pre_trained_config=patched)
    assert upstream["dflash_config"]["causal"] and "block_size" not in str(upstream)
    assert patched["speculators"] == saved

    speculation = checkpoints.speculation("dflash", target)
    spec = configure(target, speculative_config=speculation).speculative_config
    assert draft_formats.resolve_class(spec, DFlashSpeculatorConfig) is DFlashSpeculatorConfig
    assert type(spec.speculator_config) is not DFlashSpeculatorConfig


def test_delta_warm_up():
    assert "_warm_causal_conv1d_fwd_kernel" in inspect.getsource(delta_warm_up.upstream)


def test_draft_graph_sizes():
    """tests/ut/deployment/plan holds the patched managers to the plan."""
    from vllm.config import CompilationConfig
    from vllm.config.compilation import decode_cudagraph_capture_max_tokens

    sizes = CompilationConfig(max_cudagraph_capture_size=8, max_decode_cudagraph_capture_tokens=16)
    assert decode_cudagraph_capture_max_tokens(sizes) == 8


def test_draft_request_sizes():
    assert "max_num_active_seqs" not in inspect.getsource(draft_request_sizes.one_row_sizes)


def test_placeholder_metrics():
    upstream, patched = SpecDecodingStats.new(3), SpecDecodingStats.new(3)
    placeholder_metrics.observe(upstream, 0, 0, 0)
    patched.observe_draft_stats_per_req(0, 0, 0)
    patched.observe_draft_stats_per_req(3, 1, 3)
    assert (upstream.num_drafts, patched.num_drafts, patched.num_draft_tokens) == (1, 1, 3)


def test_aligned_cache():
    from vllm_ascend.patches import aligned_cache

    assert "return torch.zeros(buf_size" in inspect.getsource(aligned_cache.upstream)
    assert "= _allocate_kv_cache_buffer(raw_size" in source("v1/worker/utils.py")


def test_cuda_names():
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.worker import (
        MooncakeStoreWorker,
    )

    text = source("v1/worker/gpu/model_runner.py", "v1/worker/gpu/cudagraph_utils.py")
    text += source("compilation/breakable_cudagraph.py", "v1/worker/gpu/pp_utils.py")
    text += inspect.getsource(vllm.distributed.parallel_state.graph_capture)
    text += textwrap.dedent(inspect.getsource(MooncakeStoreWorker.wait_for_save))
    calls = (ast.unparse(n.func) for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Call))
    called = {name.removeprefix("torch.cuda.") for name in calls if name.startswith("torch.cuda.")}
    assert called == set(cuda_names.NAMES)


def test_graph_capture():
    assert re.search(
        r"assert isinstance\([^)]*Communicator", inspect.getsource(graph_capture.upstream)
    )


def test_layer_check():
    assert "current_platform" not in inspect.getsource(layer_check.create_model)
    assert "self.create_model(" in source("model_executor/model_loader/base_loader.py")


def test_no_uva():
    from vllm.utils.platform_utils import is_uva_available

    assert is_uva_available()
    with pytest.raises(NotImplementedError):
        current_platform.get_accelerator_view_from_cpu_tensor(torch.ones(1))
    assert "UvaBuffer if is_uva_available() else NonUvaBuffer" in source(
        "v1/worker/gpu/buffer_utils.py"
    )


def test_unchanged_uploads():
    from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor

    patches.apply("no_uva", "unchanged_uploads")
    stock, ours = (UvaBackedTensor(3, torch.int32) for _ in range(2))
    assert unchanged_uploads.upload(stock) is not unchanged_uploads.upload(stock)
    assert ours.copy_to_uva() is ours.copy_to_uva()
    for values in ([1, 2, 3], [1, 2, 4], [1, 2, 4], [1, 2, 3]):
        ours.np[:] = values
        assert ours.copy_to_uva().tolist() == values
    assert ours.copy_to_uva(2).tolist() == [1, 2]


def test_thinking_warm_up():
    patches.apply("thinking_warm_up")
    stock, ours = thinking_warm_up.stock_params(), vllm.SamplingParams.for_sampler_warmup()
    assert stock.thinking_token_budget is None
    assert (ours.thinking_token_budget, ours.top_k) == (1, stock.top_k)


def test_weak_ref():
    from vllm.utils.torch_utils import weak_ref_tensor

    assert "torch.ops._C.weak_ref_tensor(" in inspect.getsource(weak_ref_tensor)
    patches.apply("weak_ref")
    tensor = torch.ones(1 << 20, device="npu")
    address, before = tensor.data_ptr(), torch.npu.memory_allocated()
    tensor = weak_ref_tensor(tensor)
    assert tensor.data_ptr() == address and torch.npu.memory_allocated() < before


def test_adaptive_confidence():
    """Upstream still arms placeholders, which worker/runner.py undoes."""
    from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager
    from vllm.v1.worker.gpu.states import RequestState

    patches.apply("no_uva")
    requests = RequestState(2, 16, 16, 3, 8, torch.device("npu"))
    requests.add_request("new", 1, [5], 0, 4)
    slot = requests.req_id_to_index["new"]
    adaptive = AdaptiveVerificationManager(requests, torch.zeros(3, device="npu"), 1, 16)
    adaptive.add_request(slot)
    assert requests.draft_tokens[slot].tolist() == [0, 0, 0]
    assert adaptive._confidence_probs[slot].tolist() == [1, 1, 1]
    patches.apply("adaptive_confidence")
    adaptive.clear_confidence(slot)
    assert adaptive._confidence_probs[slot].tolist() == [0, 0, 0]
    assert not adaptive._stale_confidences[adaptive._stale_idx].np[slot].any()
