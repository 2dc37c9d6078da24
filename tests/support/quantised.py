"""Any tiny float checkpoint as a quantised one, with a reference that rounds as it should.

Each writer returns a folder, and puts its reference into `checkpoints.models`. Serve it in fp16 or
bf16: the int8 operators take no fp32.
"""

import contextlib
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

from tests.support.checkpoints import edit_config
from tests.support.reference import Answer, random_prompts

DESCRIPTION = "quant_model_description.json"
DYNAMIC, STATIC, MIX = "W8A8_DYNAMIC", "W8A8", "W8A8_MIX"
W4A8 = "W4A8_DYNAMIC"
# ModelSlim itself wrote these, in `python -m tools.quantise`.
SMOOTHED = str(Path(__file__).parents[1] / "data/modelslim" / "smoothed")
ROTATED = str(Path(__file__).parents[1] / "data/modelslim" / "rotated")
FOUR_BIT = str(Path(__file__).parents[1] / "data/modelslim" / "four_bit")
ALL_DYNAMIC = {r"_proj": DYNAMIC}
UNSEEN_RANGE = -6.0, 5.0  # For a layer that calibration does not reach, such as a draft's.


def rounded_rows(x, largest=127):
    """Integer codes, in int8, and a scale for each row."""
    scale = (x.float().abs().amax(-1, keepdim=True) / largest).clamp(min=1e-12)
    return (x / scale).round().to(torch.int8), scale


def fake_rows(x, largest=127):
    codes, scale = rounded_rows(x, largest)
    return (codes * scale).to(x.dtype)


def _largest_code(kind):
    return 7 if kind == W4A8 else 127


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
        gated = experts._apply_gate(fake_rows(hidden) @ gate_up.T)
        share = (weights * (ids == index)).sum(-1, keepdim=True)
        result += share * (fake_rows(gated) @ down.T)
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
    codes, weight_scale = rounded_rows(weight, _largest_code(kind))
    tensors = {"weight": codes}
    if kind != STATIC:
        tensors |= {"weight_scale": weight_scale, "weight_offset": torch.zeros_like(weight_scale)}
    if kind == W4A8:
        tensors["weight"] = (codes[0::2] & 0x0F) | (codes[1::2] << 4)
        tensors["scale_bias"] = 8 * (codes * weight_scale).sum(1, keepdim=True)
    elif kind != DYNAMIC:
        deq_scale = scale * weight_scale[:, 0]
        quant_bias = (bias / deq_scale - codes.float().sum(1) * offset).round().int()
        if dtype == torch.float16:
            deq_scale = deq_scale.view(torch.int32).long()
        tensors |= {"input_scale": scale, "input_offset": offset}
        tensors |= {"deq_scale": deq_scale, "quant_bias": quant_bias}
    return tensors


def new_folder(checkpoints, source):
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
    model = copy.deepcopy(checkpoints.models[source])
    folder = new_folder(checkpoints, source)
    saved = dict(_single_experts(_saved_tensors(source)))
    modules = {_fingerprint(m.weight): m for m in model.modules() if hasattr(m, "weight")}
    layers = {
        name.removesuffix(".weight"): modules.get(_fingerprint(tensor))
        for name, tensor in saved.items()
        if name.endswith(".weight")
    }
    generator = torch.Generator().manual_seed(6)
    for name in layers:
        if not (biased and re.search(biased, name)):
            continue
        bias = 0.3 * torch.randn(len(saved[f"{name}.weight"]), generator=generator)
        saved[f"{name}.bias"] = bias + saved.get(f"{name}.bias", 0)
        layers[name].register_forward_hook(lambda _, __, output, bias=bias: output + bias)

    ranges = _input_ranges(model)
    largest_codes = {}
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
            tensors[f"{name}.{part}"] = tensor
            description[f"{name}.{part}"] = kind
        largest_codes[_fingerprint(weight)] = _largest_code(kind)
        if layer is not None:
            static = functools.partial(_fake_static, scale=scale, offset=offset)
            fake = static if kind == STATIC else fake_rows
            layer.weight.data = fake_rows(layer.weight)
            layer.register_forward_pre_hook(lambda _, x, fake=fake: (fake(x[0]), *x[1:]))
    for experts in model.modules():
        down = getattr(experts, "down_proj", None)
        if torch.is_tensor(down) and (largest := largest_codes.get(_fingerprint(down))):
            down.data = fake_rows(down, largest)
            experts.gate_up_proj.data = fake_rows(experts.gate_up_proj, largest)
            experts.forward = functools.partial(_fake_experts, experts)

    settings = dict(
        version="1.0.0", model_quant_type=STATIC, group_size=0, metadata={}, optional={}
    )
    (folder / DESCRIPTION).write_text(json.dumps(description | settings))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "quant_model_weights.safetensors")
    checkpoints.models[str(folder)] = model
    return str(folder)


CONVERSIONS = (
    "method in config.json",
    "description in config.json",
    "named by its type",
    "beside the FP8 original's config.json",
)


def as_saved_by(conversion, source, root):
    """A copy of a checkpoint of ModelSlim's, in one of the forms that it has also had."""
    folder = shutil.copytree(source, root / "converted")
    described = folder / DESCRIPTION
    in_config = {"quant_method": "ascend"}
    if conversion == "description in config.json":
        in_config = json.loads(described.read_text())
        described.unlink()
    elif conversion == "named by its type":  # As MindIE wants it.
        in_config = {"group_size": 0, "kv_quant_type": None, "fa_quant_type": None}
        described.rename(folder / "quant_model_description_w8a8_dynamic.json")
    elif conversion == "beside the FP8 original's config.json":
        in_config = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic")
        in_config["weight_block_size"] = [128, 128]
    return edit_config(source, folder, quantization_config=in_config)


@torch.no_grad()
def compressed(checkpoints, source, dynamic, strategy="channel", symmetric=True):
    """By compressed-tensors, whose fake-quantised layers are also the reference."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = copy.deepcopy(checkpoints.models[source])
    folder = new_folder(checkpoints, source)
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = LinearExperts(layer.mlp.experts)
    ranges = _input_ranges(model)
    inputs = dict(dynamic=dynamic, strategy="token" if dynamic else "tensor", symmetric=symmetric)
    scheme = dict(targets=["Linear"], weights=dict(strategy=strategy), input_activations=inputs)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)

    def calibrate(layer, base, low, high, arguments):
        found = calculate_qparams(low, high, arguments)
        for name, value in zip(("scale", "zero_point"), found, strict=True):
            getattr(layer, f"{base}_{name}").copy_(value)

    for layer in model.modules():
        if not hasattr(layer, "quantization_scheme"):
            continue
        over = dict(dim=1, keepdim=True) if strategy == "channel" else {}
        calibrate(layer, "weight", *layer.weight.aminmax(**over), layer.quantization_scheme.weights)
        if not dynamic:
            low, high = map(torch.tensor, ranges[layer])
            calibrate(layer, "input", low, high, layer.quantization_scheme.input_activations)
        layer.quantization_status = quantization.QuantizationStatus.FROZEN
    checkpoints.models[str(folder)] = model
    model = copy.deepcopy(model)  # Compression works in place.
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file({k: v.clone() for k, v in model.state_dict().items()}, folder / "model.safetensors")
    compressor.update_config(str(folder))
    return str(folder)


class LinearExperts(torch.nn.ModuleList):
    """As llm-compressor remakes experts, so that each matrix is a linear layer."""

    def __init__(self, fused):
        super().__init__()
        for gate_up, down in zip(fused.gate_up_proj, fused.down_proj, strict=True):
            expert = torch.nn.Module()
            self.append(expert)
            for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                layer = torch.nn.Linear(*weight.T.shape, bias=False)
                layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
                expert.add_module(f"{name}_proj", layer)

    def forward(self, x, ids, weights):
        outputs = (e.down_proj(F.silu(e.gate_proj(x)) * e.up_proj(x)) for e in self)
        return sum((weights * (ids == i)).sum(-1, keepdim=True) * y for i, y in enumerate(outputs))


# The matrices that read the residual stream, and the norm that each of them follows.
READERS = {
    r"self_attn\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa)(?=\.weight)": "input_layernorm",
    r"self_attn\.indexer\.(wk|weights_proj)(?=\.weight)": "input_layernorm",
    r"mlp\.(gate|[\w.]*(gate|up)_proj)(?=\.weight)": "post_attention_layernorm",
    "lm_head": "model.norm",
    r"shared_head\.head": "shared_head.norm",
}
FOLDED_NORMS = r"(input|post_attention)_layernorm|(model|shared_head)\.norm|\.[eh]norm"


def save_rotated(folder, tensors, rotation, **settings):
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "quant_model_weights.safetensors")
    (folder / "optional").mkdir()
    save_file({"global_rotation": rotation.contiguous()}, folder / "optional/quarot.safetensors")
    optional = {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}
    described = dict.fromkeys(tensors, "FLOAT") | {"optional": optional} | settings
    (folder / DESCRIPTION).write_text(json.dumps(described))


@torch.no_grad()
def rotated(checkpoints, source):
    """A model under QuaRot alone. It stays in fp32, so drafts can be compared exactly.

    An MTP layer is rotated as by msmodelslim/model/glm_5/quarot.py.
    """
    folder = new_folder(checkpoints, source)
    saved = _saved_tensors(source)
    saved.setdefault("lm_head.weight", saved["model.embed_tokens.weight"])
    size = len(saved["model.norm.weight"])
    generator = torch.Generator().manual_seed(7)
    rotation = torch.linalg.qr(torch.randn(size, size, generator=generator))[0]
    tensors = {}
    for name, weight in saved.items():
        if re.search(FOLDED_NORMS, name):
            weight = torch.ones(size)
        elif re.search("o_proj|down_proj", name):
            weight = rotation.T @ weight
        elif "embed_tokens" in name:
            weight = weight @ rotation
        elif "eh_proj" in name:
            norms = torch.cat([saved[name.replace("eh_proj", norm)] for norm in ("enorm", "hnorm")])
            weight = rotation.T @ (weight * norms) @ torch.block_diag(rotation, rotation)
        for reader, norm in READERS.items():
            if re.search(reader, name):
                weight = weight * saved[re.sub(reader, norm, name)] @ rotation
        tensors[name] = weight
    settings = {}
    # ModelSlim saves the rotated final norm for no other model.
    if checkpoints.models[source].config.model_type == "glm_moe_dsa":
        final_norm = rotation.T * saved["model.norm.weight"] @ rotation
        save_file({"rot.weight": final_norm.contiguous()}, folder / "rot.safetensors")
        settings["is_rot_used"] = True
    save_rotated(folder, tensors, rotation, **settings)
    edit_config(source, folder, tie_word_embeddings=False)
    checkpoints.models[str(folder)] = checkpoints.models[source]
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


@torch.no_grad()
def _scored_with_fp16_results(model, prompts, answers):
    """One rounding moves an int8 code, and that an expert: no fp16 run can come closer."""
    layers = [m for m in model.modules() if hasattr(m, "weight") and not hasattr(m, "top_k")]
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, y: y.half().float()))
        scored = []
        for prompt, answer in zip(prompts, answers, strict=True):
            logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
            steps = zip(logits.log_softmax(-1).tolist(), answer.logprobs, strict=True)
            scored.append(Answer(answer, [{t: row[t] for t in top} for row, top in steps]))
    return scored


def assert_within_fp16_noise(model, prompts, answers):
    """Our errors against the rounding reference are at most twice its own in fp16."""
    in_fp16 = _scored_with_fp16_results(model, prompts, answers)
    ours = logprob_errors(model, prompts, answers)
    floor = logprob_errors(model, prompts, in_fp16)
    print(f"From the rounding reference: ours {ours}, its own {floor}")
    assert (ours <= 2 * floor).all()
