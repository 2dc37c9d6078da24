"""The stated readers of each family, against a record of who really read each result.

fusions.json was made by watching every use of each norm's and SwiGLU's result in a real engine's
first pass. It lists the results that int8 layers alone read:

- `fused`: one operator can compute and quantise it.
- `shared`: none can, but several layers read it, so it must be quantised only once.
- `alone`: none can, and one layer reads it, so it makes no difference who quantises it.
"""

import json
from pathlib import Path

import pytest
from vllm.distributed.parallel_state import single_pp_stage
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from tests.ut.quantization.w8a8_models import MODELS
from vllm_ascend import patches
from vllm_ascend.deployment.memory.meta import META, on_meta
from vllm_ascend.quantization.fusion import fusions

RECORD = json.loads(Path(__file__).with_name("fusions.json").read_text())


def fused_names(config):
    patches.apply(*patches.IN_WORKER)
    with on_meta(config) as config:
        models = {"target": get_model(vllm_config=config)}
        if config.speculative_config is not None:
            proposer = init_speculator(config, META, None)
            with single_pp_stage():
                DraftModelSpeculator.load_model(proposer, models["target"])
            models["draft"] = proposer.model
    found = set()
    for role, model in models.items():
        names = {module: name for name, module in model.named_modules(prefix=role)}
        found |= {names[producer] for producer, _ in fusions(model)}
    return found


@pytest.mark.parametrize("name", MODELS)
def test_each_family_fuses_what_only_int8_layers_read(checkpoints, configure, name):
    target, speculation = MODELS[name](checkpoints)
    found = fused_names(configure(target, speculative_config=speculation, max_model_len=256))
    record = RECORD[name]
    assert found - {*record.get("alone", [])} == {
        *record.get("fused", []),
        *record.get("shared", []),
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [("deepseek-v3, mtp", [0, 1]), ("qwen3.5-moe, mtp", [])],
)
def test_a_norm_whose_rows_are_gathered_next_is_not_fused(checkpoints, configure, name, expected):
    """DeepSeek's rows are first split in layer 1, its first layer of experts."""
    target, _ = MODELS[name](checkpoints)
    parallel = dict(tensor_parallel_size=2, data_parallel_size=2, enable_expert_parallel=True)
    config = configure(target, max_model_len=256, **parallel)
    assert config.parallel_config.use_sequence_parallel_moe
    norms = [path for path in fused_names(config) if path.endswith("input_layernorm")]
    assert sorted(int(path.split(".")[-2]) for path in norms) == expected
