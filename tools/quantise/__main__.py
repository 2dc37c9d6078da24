"""Rewrites tests/data/modelslim: `python -m tools.quantise [NAME ...]`."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM

from tests.support.checkpoints import Checkpoints
from tests.support.reference import random_prompts
from tools.quantise.modelslim import linear, own_recipe, quantise

DATA = Path(__file__).parents[2] / "tests/data/modelslim"
SHIFTED = {"type": "iter_smooth", "symmetric": False, "enable_subgraph_type": ["norm-linear"]}
RECIPES = {
    # Every type, and norms with a bias. Layer 1's down_proj stays FLOAT.
    "smoothed": (
        "qwen3",
        "float16",
        [
            SHIFTED | {"alpha": 0.5},
            linear("per_tensor", "*.0.*_proj", "*.1.*.o_proj"),
            linear("pd_mix", "*.1.*.q_proj", "*.1.*.k_proj", "*.1.*.v_proj"),
            linear("per_token", "*.1.*.gate_proj", "*.1.*.up_proj"),
        ],
    ),
    "rotated": (
        "qwen3_moe",
        "bfloat16",
        [{"type": "quarot"}, linear("per_tensor", "*attn*"), linear("per_token", "*.experts.*")],
    ),
    # The recipe for Qwen3-30B-A3B, rotated. It leaves the last layers' experts in W8A8.
    "four_bit": (
        "qwen3_moe",
        "bfloat16",
        [
            {"type": "quarot"},
            *own_recipe("qwen3_moe/qwen3-30b-w4a8-v1.yaml", {"layers.41.": "layers.1."}),
        ],
    ),
}
SIZES = {"four_bit": {"moe_intermediate_size": 128}}  # So that two ranks can share an expert.


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoints = Checkpoints(Path(scratch))
        for name in sys.argv[1:] or RECIPES:
            kind, dtype, steps = RECIPES[name]
            shutil.rmtree(DATA / name, ignore_errors=True)
            source = Path(scratch, name)
            original = checkpoints.target(kind, num_hidden_layers=2, **SIZES.get(name, {}))
            AutoModelForCausalLM.from_pretrained(original, dtype=dtype).save_pretrained(source)
            config = json.loads((source / "config.json").read_text())
            older = {"rope_theta": config["rope_parameters"]["rope_theta"], "torch_dtype": dtype}
            if experts := config.pop("num_local_experts", None):
                older["num_experts"] = experts
            (source / "config.json").write_text(json.dumps(config | older, indent=1))
            calibration = random_prompts([64] * 8, seed=1)
            scored = random_prompts([40] * 3, seed=2)
            quantise(source, DATA / name, steps, calibration, scored)


main()
