"""Any tiny float checkpoint as a quantised one, with a reference that rounds as it should.

Each writer returns a folder, and puts its reference into `checkpoints.models`. Serve it in fp16 or
bf16: the int8 operators take no fp32.
"""

import copy
import functools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.reference import random_prompts

DESCRIPTION = "quant_model_description.json"
DYNAMIC, STATIC, MIX = "W8A8_DYNAMIC", "W8A8", "W8A8_MIX"
ALL_DYNAMIC = {r"_proj": DYNAMIC}
UNSEEN_RANGE = -6.0, 5.0  # For a layer that calibration does not reach, such as a draft's.


def rounded_rows(x):
    """int8 codes and a scale for each row."""
    scale = (x.float().abs().amax(-1, keepdim=True) / 127).clamp(min=1e-12)
    return (x / scale).round().to(torch.int8), scale


def fake_rows(x):
    codes, scale = rounded_rows(x)
    return (codes * scale).to(x.dtype)


def _fake_static(x, scale, offset):
    return ((x / scale + offset).round().clamp(-128, 127) - offset) * scale


def _fingerprint(weight):
    """Finds a module's tensor in a checkpoint, whatever transformers has renamed."""
    return tuple(weight.detach().float().flatten()[:16].tolist())


def _single_experts(tensors):
    """ModelSlim stores each expert by itself."""
    for name, tensor in tensors.items():
        parent, _, last = name.rpartition(".")
        if parent.endswith("experts") and tensor.dim() == 3:
            parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for index, expert in enumerate(tensor):
                for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                    yield f"{parent}.{index}.{part}.weight", weight
        else:
            yield name, tensor


def _fake_experts(experts, hidden, ids, weights):
    result = torch.zeros_like(hidden)
    for index, (gate_up, down) in enumerate(
        zip(experts.gate_up_proj, experts.down_proj, strict=True)
    ):
        gate, up = (fake_rows(hidden) @ gate_up.T).chunk(2, -1)
        share = (weights * (ids == index)).sum(-1, keepdim=True)
        result += share * (fake_rows(F.silu(gate) * up) @ down.T)
    return result


def _input_ranges(model):
    ranges = {}

    def note(layer, inputs):
        ranges[layer] = min(inputs[0].min().item(), 0), max(inputs[0].max().item(), 0)

    linears = [m for m in model.modules() if isinstance(m, torch.nn.Linear)]
    hooks = [layer.register_forward_pre_hook(note) for layer in linears]
    if model.can_generate():
        model(torch.tensor(random_prompts([48] * 8, seed=99)))
    for hook in hooks:
        hook.remove()
    return ranges


def _layer_tensors(kind, weight, bias, scale, offset, dtype):
    codes, weight_scale = rounded_rows(weight)
    tensors = {"weight": codes}
    if kind != STATIC:
        tensors |= {"weight_scale": weight_scale, "weight_offset": torch.zeros_like(weight_scale)}
    if kind != DYNAMIC:
        deq_scale = scale * weight_scale[:, 0]
        quant_bias = (bias / deq_scale - codes.float().sum(1) * offset).round().int()
        if dtype == torch.float16:
            deq_scale = deq_scale.view(torch.int32).long()
        tensors |= {"input_scale": scale, "input_offset": offset}
        tensors |= {"deq_scale": deq_scale, "quant_bias": quant_bias}
    return tensors


def _new_folder(checkpoints, source):
    folder = checkpoints.root / f"quantised-{len(checkpoints.models)}"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    return folder


def _saved_tensors(source):
    return {k: v for file in Path(source).glob("*.safetensors") for k, v in load_file(file).items()}


@torch.no_grad()
def modelslim(checkpoints, source, types=ALL_DYNAMIC, biased=None, dtype=torch.float16):
    """In ModelSlim's format.

    `types` maps patterns to types. The first that is found in a matrix's name decides, and any
    other tensor is FLOAT. The norms and linear layers that `biased` matches gain a bias.
    """
    model, folder = copy.deepcopy(checkpoints.models[source]), _new_folder(checkpoints, source)
    saved = dict(_single_experts(_saved_tensors(source)))
    modules = {_fingerprint(m.weight): m for m in model.modules() if hasattr(m, "weight")}
    layers = {
        name.removesuffix(".weight"): modules.get(_fingerprint(tensor))
        for name, tensor in saved.items()
        if name.endswith(".weight")
    }
    generator = torch.Generator().manual_seed(6)
    for name in (name for name in layers if biased and re.search(biased, name)):
        bias = 0.3 * torch.randn(len(saved[f"{name}.weight"]), generator=generator)
        saved[f"{name}.bias"] = bias + saved.get(f"{name}.bias", 0)
        layers[name].register_forward_hook(lambda _, __, output, bias=bias: output + bias)

    ranges, quantised = _input_ranges(model), set()
    tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in saved.items()}
    description = dict.fromkeys(saved, "FLOAT")
    for name, layer in layers.items():
        weight = saved[f"{name}.weight"]
        kind = next((kind for pattern, kind in types.items() if re.search(pattern, name)), "FLOAT")
        if kind == "FLOAT" or weight.dim() != 2:
            continue
        low, high = ranges.get(layer, UNSEEN_RANGE)
        scale = torch.tensor([(high - low) / 255]).to(dtype).float()
        offset = (-low / scale).round() - 128
        bias = saved.get(f"{name}.bias", 0)
        for part, tensor in _layer_tensors(kind, weight, bias, scale, offset, dtype).items():
            tensors[f"{name}.{part}"], description[f"{name}.{part}"] = tensor, kind
        quantised.add(_fingerprint(weight))
        if layer is not None:
            static = functools.partial(_fake_static, scale=scale, offset=offset)
            fake = static if kind == STATIC else fake_rows
            layer.weight.data = fake_rows(layer.weight)
            layer.register_forward_pre_hook(lambda _, x, fake=fake: (fake(x[0]), *x[1:]))
    for experts in model.modules():
        down = getattr(experts, "down_proj", None)
        if torch.is_tensor(down) and _fingerprint(down) in quantised:
            down.data, experts.gate_up_proj.data = fake_rows(down), fake_rows(experts.gate_up_proj)
            experts.forward = functools.partial(_fake_experts, experts)

    settings = dict(
        version="1.0.0", model_quant_type=STATIC, group_size=0, metadata={}, optional={}
    )
    (folder / DESCRIPTION).write_text(json.dumps(description | settings))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "quant_model_weights.safetensors")
    checkpoints.models[str(folder)] = model
    return str(folder)


@torch.no_grad()
def logprob_errors(model, prompts, answers):
    """The median and the ninth decile of each token's worst error in its top log-probabilities."""
    errors = []
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
        for expected, top in zip(logits.log_softmax(-1), answer.logprobs, strict=True):
            errors.append((expected[list(top)] - torch.tensor([*top.values()])).abs().max().item())
    return np.quantile(errors, [0.5, 0.9])
