"""The manual's commands for Inkling-Small, at its published size, through `plan`."""

import math
import re
import shlex

import pytest

from tests.support import inkling
from tests.support.manual import section
from tests.support.marks import nightly
from tests.support.planning import run_plan

(LINES,) = re.findall(r"```sh\n(.*?)```", section("models.md", "Inkling-Small"), re.DOTALL)
COMMANDS = {
    "nvfp4" if "NVFP4" in line else "bf16": shlex.split(line)[3:]
    for line in LINES.replace("\\\n", "").splitlines()
}
WHOLE = r"norm|gate\.|global_scale|input_proj|rel_logits"


def gib_of_a_rank(part, release, tp_size, dp_size):
    """By hand, from the shapes of the release's tensors."""
    total = 0
    for name, shape in inkling.shapes_of(inkling.TEXT | inkling.SMALL).items():
        if name.startswith(part):
            is_routed = ".experts." in name
            is_int8 = is_routed and release == "nvfp4" and ".layers.2." not in name
            size = math.prod(shape) * (1 if is_int8 else 2)
            if is_routed:
                size /= dp_size
            total += size if re.search(WHOLE, name) else size / tp_size
    return total / 2**30


@pytest.mark.parametrize("release", ["nvfp4", nightly("bf16")])
def test_the_command_fits_and_its_weights_add_up(tmp_path, release):
    inkling.write_config(tmp_path, **inkling.SMALL)
    if release == "nvfp4":
        inkling.mark_as_nvfp4(tmp_path, whole_experts="model.llm.layers.2.mlp.experts")
    flags = COMMANDS[release]
    facts = run_plan(tmp_path, "--skip-tokenizer-init", *flags)
    assert isinstance(facts, dict), facts
    print(release, facts["memory"], facts["limits"])
    sizes = [int(flags[flags.index(flag) + 1]) if flag in flags else 1 for flag in ("-tp", "-dp")]
    for line, part in (("weights_gib", "model.llm."), ("draft_gib", "model.mtp.")):
        expected = gib_of_a_rank(part, release, *sizes)
        assert facts["memory"][line] == pytest.approx(expected, rel=0.01)
    assert not facts["limits"]
