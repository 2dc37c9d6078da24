"""Gives `vllm-ascend plan` and an engine the same deployment."""

import contextlib
import io
import json
import os
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.engine import Engine
from vllm_ascend.cli.plan import command as plan

REFUSAL = "`vllm serve` would refuse this: "


def flags_of(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None:
            yield from (f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value))


def run_plan(*arguments):
    """The facts, or the sentence of the refusal."""
    facts, refusal = plan_and_refusal(*arguments)
    return refusal or facts


def plan_and_refusal(*arguments):
    """A command that does not fit has both: its facts are the proposal."""
    out, errors = io.StringIO(), io.StringIO()
    # The command quiets vLLM's log through variables, which later servers would inherit.
    with (
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
    ):
        status = plan.main(["--json", *map(str, arguments)])
    _, start, rest = out.getvalue().partition("{\n")
    facts = json.loads(start + rest) if start else None
    if status == 0:
        return facts, None
    assert status == 1
    return facts, errors.getvalue().split(REFUSAL)[1].strip()


class Deployment:
    """Takes the options of vllm.LLM. `gib` is how much of this machine's card it may use."""

    def __init__(self, model, gib=1.5, **options):
        self.model = model
        self.card = torch.npu.mem_get_info()[1] / 2**30
        usual = dict(
            max_model_len=512,
            max_num_seqs=8,
            max_num_batched_tokens=512,  # vllm.LLM's default budget is not the server's.
            kv_cache_memory_bytes=None,
            gpu_memory_utilization=gib / self.card,
            dtype="bfloat16",
        )
        self.options = usual | options

    def plan(self):
        return run_plan(self.model, *flags_of(self.options), "--card-gib", self.card)

    def start(self):
        return Engine(self.model, **self.options)


def write_config(folder, kind, **options):
    """Saves only config.json. Returns transformers' model, on the meta device."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **options))
    model.config.update(dict(architectures=[type(model).__name__], dtype="bfloat16"))
    model.config.save_pretrained(folder)
    return model
