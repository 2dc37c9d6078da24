"""The manual's commands for DeepSeek-V4-Flash, at its published size, through `plan`."""

import json
import re
import shlex

import pytest
import torch
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

from tests.support import deepseek_v4
from tests.support.manual import section
from tests.support.planning import run_plan
from tools.bench.context import V4_RATIOS
from tools.bench.models import describe_v4

PAGE = section("models.md", "DeepSeek-V4")
COMMANDS = {
    (chip.lower(), "dspark" if "dspark" in line else "mtp"): shlex.split(line)[3:]
    for chip, lines in re.findall(r"an (A\d) node:\s+```sh\n(.*?)```", PAGE, re.DOTALL)
    for line in lines.replace("\\\n", "").splitlines()
}
# transformers' defaults are the published sizes, but for these.
FLASH = dict(
    compress_ratios=V4_RATIOS,
    topk_method="noaux_tc",
    rope_scaling=deepseek_v4.TINY["rope_scaling"] | dict(original_max_position_embeddings=65536),
)
DSPARK = dict(dspark_target_layer_ids=[40, 41, 42], dspark_markov_rank=256, n_mtp_layers=3)
INT8 = r"experts|(q_a|q_b|attn\.kv)_proj"
SPLIT = r"attn\.(q_b|o_a|o_b)_proj|embed_tokens|lm_head|shared_experts"


def share_of_a_rank(tp, dp):
    """By hand, from transformers' parameters."""
    with torch.device("meta"):
        model = DeepseekV4ForCausalLM(DeepseekV4Config(**json.loads(json.dumps(FLASH))))
    total = 2 * model.config.max_position_embeddings * 64 * 4  # The two rotary tables.
    for name, weight in model.named_parameters():
        size = weight.numel() * (1 if re.search(INT8, name) else 4 if "hc" in name else 2)
        total += size / (tp * dp if ".experts." in name else tp if re.search(SPLIT, name) else 1)
    return total / 2**30


@pytest.mark.parametrize(
    ("chip", "draft"),
    [
        ("a3", "dspark"),
        *(
            pytest.param(*case, marks=pytest.mark.nightly)
            for case in (("a2", "mtp"), ("a2", "dspark"), ("a3", "mtp"))
        ),
    ],
)
def test_the_command_fits_and_its_weights_add_up(tmp_path, chip, draft):
    own = deepseek_v4.DSPARK | DSPARK if draft == "dspark" else {}
    names = dict(model_type="deepseek_v4", architectures=["DeepseekV4ForCausalLM"])
    config = FLASH | own | names | dict(num_hidden_layers=43, dtype="bfloat16")
    (tmp_path / "config.json").write_text(json.dumps(config))
    describe_v4(tmp_path, own.get("n_mtp_layers", 1))
    flags = COMMANDS[chip, draft]
    facts = run_plan(tmp_path, "--chip", chip, "--skip-tokenizer-init", *flags)
    assert isinstance(facts, dict), facts
    tp, dp = (int(flags[flags.index(flag) + 1]) if flag in flags else 1 for flag in ("-tp", "-dp"))
    print(chip, draft, facts["memory"], facts["limits"], share_of_a_rank(tp, dp))
    assert facts["memory"]["weights_gib"] == pytest.approx(share_of_a_rank(tp, dp), rel=0.01)
    assert not facts["limits"]
    if chip == "a3":  # A request of a million tokens, against its entries in bf16 alone.
        entries = 2 * (V4_RATIOS.count(4) * (512 + 128) / 4 + V4_RATIOS.count(128) * 512 / 128)
        taken = facts["memory"]["kv_cache_gib"] * 2**30 / facts["memory"]["kv_cache_tokens"]
        assert entries < taken < 1.2 * entries
