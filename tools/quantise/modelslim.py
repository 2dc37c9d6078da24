"""Runs ModelSlim on the CPU, in a process with the transformers that it was written for."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml

from tools.kernel_check.toolchain import BUILD, unpack

FOLDER = BUILD / "modelslim"
PACKAGES = (
    "msmodelslim==26.1.0",
    "transformers==4.51.0",
    "tokenizers==0.21.4",
    "huggingface-hub==0.36.0",
    "accelerate==1.15.0",
    "scipy==1.17.1",
    "easydict==1.13",
    "wcmatch==12.0.1",
    "bracex==3.2.2",
    "pygtrie==2.6.2",
)
Step = dict[str, Any]


def linear(scope: str, *include: str) -> Step:
    """A step of a recipe. `scope` is per_tensor, per_token or pd_mix."""
    int8 = {"dtype": "int8", "method": "minmax"}
    weight = int8 | {"scope": "per_channel", "symmetric": True}
    act = int8 | {"scope": scope, "symmetric": scope == "per_token"}
    return {"type": "linear_quant", "qconfig": {"act": act, "weight": weight}, "include": include}


def _install() -> None:
    stamp = FOLDER / "packages.txt"
    wanted = "\n".join(PACKAGES)
    if not stamp.exists() or stamp.read_text() != wanted:
        unpack(FOLDER, *PACKAGES)
        stamp.write_text(wanted)


def own_recipe(file: str, renamed: dict[str, str]) -> list[Step]:
    """The steps of one of ModelSlim's recipes, with some of the layers' names replaced."""
    _install()
    text = (FOLDER / "msmodelslim/lab_practice" / file).read_text()
    for old, new in renamed.items():
        text = text.replace(old, new)
    return yaml.safe_load(text)["spec"]["process"]


def quantise(
    source: Path,
    folder: Path,
    steps: list[Step],
    calibration: list[list[int]],
    scored: list[list[int]] | None = None,
) -> None:
    """With `scored`, it also saves what its fake-quantised model makes of those tokens."""
    _install()
    folder.mkdir(mode=0o750, parents=True, exist_ok=True)
    job = json.dumps([str(source), str(folder), steps, calibration, scored])
    environment = os.environ | {"PYTHONPATH": f"{FOLDER}{os.pathsep}{BUILD.parent}"}
    subprocess.run(
        [sys.executable, "-m", __name__], input=job, text=True, env=environment, check=True
    )


def _run(source: str, folder: str, steps: list[Step], calibration: list, scored: list) -> None:
    import msmodelslim
    import torch
    from msmodelslim.core.const import DeviceType
    from msmodelslim.core.context import ContextFactory, ContextManager
    from msmodelslim.core.quant_service.modelslim_v1.quant_config import load_specific_config
    from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Config
    from msmodelslim.core.runner.generated_runner import GeneratedRunner
    from msmodelslim.model.qwen3.model_adapter import Qwen3ModelAdapter
    from msmodelslim.model.qwen3_moe.model_adapter import Qwen3MoeModelAdapter
    from safetensors.torch import save_file

    msmodelslim.set_logger_level("error")
    has_experts = "num_experts" in Path(source, "config.json").read_text()

    # Llama's layers have Qwen3's names.
    class Adapter(Qwen3MoeModelAdapter if has_experts else Qwen3ModelAdapter):
        def _load_tokenizer(self, **options: Any) -> None:
            """The data comes as tokens."""

        def handle_dataset(self, dataset: list, device: Any = None) -> list:
            return [[torch.tensor([tokens])] for tokens in dataset]

    adapter = Adapter("Qwen3", Path(source))
    model = adapter.init_model(DeviceType.CPU)
    runner = GeneratedRunner(adapter)
    for step in load_specific_config({"process": steps}).process:
        runner.add_processor(step)
    runner.add_processor(AscendV1Config(save_directory=folder))
    # Its own layers give fp32, which a CPU will not multiply by 16-bit weights.
    torch.set_autocast_dtype("cpu", model.dtype)
    torch.set_autocast_enabled("cpu", True)
    with ContextManager(ContextFactory().create()):
        runner.run(model, calibration, DeviceType.CPU)
    if scored:
        tokens = torch.tensor(scored)
        with torch.no_grad():
            logprobs = model(tokens).logits.float().log_softmax(-1)
        # The reference needs a folder of its own, or vLLM would take it for weights.
        Path(folder, "reference").mkdir()
        reference = {"tokens": tokens, "logprobs": logprobs.half()}
        save_file(reference, Path(folder, "reference", "logprobs.safetensors"))


if __name__ == "__main__":
    _run(*json.load(sys.stdin))
