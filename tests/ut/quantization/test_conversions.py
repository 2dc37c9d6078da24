"""ModelSlim's savers, old and new, put the description in different places."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import latent, quantised
from tests.support.planning import run_plan
from tests.support.quantised import CONVERSIONS, DESCRIPTION, SMOOTHED, as_saved_by


def planned_weights(folder, *flags):
    plan = run_plan(folder, "--card-gib", 61, "--max-model-len", 512, *flags)
    assert isinstance(plan, dict), plan
    return plan["memory"]["weights_gib"]


@pytest.fixture(scope="module")
def int8_weights():
    return planned_weights(SMOOTHED)


@pytest.mark.parametrize("flags", [(), ("--quantization", "ascend")], ids=["no flag", "flag"])
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_every_conversion_builds_the_same_model(tmp_path, int8_weights, conversion, flags):
    assert planned_weights(as_saved_by(conversion, SMOOTHED, tmp_path), *flags) == int8_weights


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_every_conversion_is_checked_against_its_tensors(tmp_path, conversion):
    source = shutil.copytree(SMOOTHED, tmp_path / "source")
    wrong = {"model.layers.0.mlp.down_proj.weight": "FLOAT"}
    (source / DESCRIPTION).write_text(
        json.dumps(json.loads((source / DESCRIPTION).read_text()) | wrong)
    )
    assert "is FLOAT, but holds I8" in run_plan(as_saved_by(conversion, source, tmp_path))


def test_the_method_without_any_description(configure, tmp_path):
    Path(folder := as_saved_by("method in config.json", SMOOTHED, tmp_path), DESCRIPTION).unlink()
    with pytest.raises(ValueError, match=f"has no {DESCRIPTION}"):
        configure(folder)


@pytest.mark.parametrize("remote_code", [False, True])
def test_deepseek_under_mindies_model_type(checkpoints, configure, tmp_path, remote_code):
    source = quantised.modelslim(checkpoints, latent.write(checkpoints, "v3"), latent.RECIPE)
    path = Path(folder := as_saved_by("named by its type", source, tmp_path), "config.json")
    changes = {"model_type": "deepseekv2"}
    if remote_code:  # The conversion names this file, and lacks it.
        changes["auto_map"] = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    mtp = {"method": "mtp", "num_speculative_tokens": 1}
    config = configure(folder, speculative_config=mtp, trust_remote_code=remote_code)
    target, draft = config.model_config, config.speculative_config.draft_model_config
    assert target.hf_config.model_type == "deepseek_v3" and target.use_mla
    assert draft.architecture == "DeepSeekMTPModel"
    assert target.quantization == draft.quantization == "ascend"
