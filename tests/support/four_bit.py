"""W4A16 checkpoints that compressed-tensors packs, and Kimi-K2.5 in the form of its release."""

import copy
import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support import quantised
from tests.support.checkpoints import EOS
from tests.support.kimi import write_picture_settings

# Only routed experts are left to quantise, as in Kimi's releases.
IGNORED = [
    "lm_head",
    "re:.*self_attn.*",
    "re:.*shared_experts.*",
    r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
]
# One of each kind of tensor that the release holds beside its language model.
VISION_TENSORS = (
    "vision_tower.patch_embed.proj.weight",
    "vision_tower.encoder.blocks.0.wqkv.weight",
    "vision_tower.encoder.blocks.0.mlp.fc0.bias",
    "mm_projector.pre_norm.weight",
    "mm_projector.proj.0.weight",
    "mm_projector.proj.2.bias",
)


def w4a16_config(ignore=IGNORED, **weights):
    weights = (
        dict(type="int", num_bits=4, strategy="group", group_size=32, symmetric=True) | weights
    )
    return dict(
        quant_method="compressed-tensors",
        format="pack-quantized",
        config_groups={"group_0": dict(targets=["Linear"], weights=weights)},
        ignore=ignore,
    )


@torch.no_grad()
def packed(checkpoints, source, group_size=32, dtype=torch.bfloat16):
    """The reference is the source's model, with its experts as compressed-tensors rounds them."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    reference, model = (copy.deepcopy(checkpoints.models[source]) for _ in range(2))
    routed = [name for name, _ in model.named_modules() if name.endswith(".experts")]
    for name in routed:
        model.set_submodule(name, quantised.LinearExperts(model.get_submodule(name)))
    config = quantization.QuantizationConfig(**w4a16_config(group_size=group_size))
    quantization.apply_quantization_config(model, config)

    def calibrated(layer):
        """Returns the fake-quantised weight."""
        arguments = layer.quantization_scheme.weights
        low, high = layer.weight.unflatten(1, (-1, group_size)).aminmax(dim=2)
        scale, zero_point = calculate_qparams(low, high, arguments)
        layer.weight_scale.copy_(scale.bfloat16())
        layer.quantization_status = quantization.QuantizationStatus.FROZEN
        return quantization.fake_quantize(layer.weight, layer.weight_scale, zero_point, arguments)

    for name in routed:
        fused = reference.get_submodule(name)
        for index, expert in enumerate(model.get_submodule(name)):
            gate_up = calibrated(expert.gate_proj), calibrated(expert.up_proj)
            fused.gate_up_proj[index] = torch.cat(gate_up)
            fused.down_proj[index] = calibrated(expert.down_proj)

    folder = quantised.new_folder(checkpoints, source)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor.clone()
        for name, tensor in model.state_dict().items()
    }
    save_file(tensors, folder / "model.safetensors")
    compressor.update_config(str(folder))
    checkpoints.models[str(folder)] = reference
    return str(folder)


def write_kimi_k25_config(folder):
    """Nests a Kimi-K2's settings as the release does, with the older keys for rotary embedding."""
    path = Path(folder, "config.json")
    text_config = json.loads(path.read_text())
    text_config.update(model_type="kimi_k2", num_nextn_predict_layers=0)
    rope = dict(text_config.pop("rope_parameters"))
    rope["type"] = rope.pop("rope_type")
    text_config.update(rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    if "quantization_config" in text_config:
        text_config["quantization_config"] = w4a16_config()
    config = dict(
        architectures=["KimiK25ForConditionalGeneration"],
        model_type="kimi_k25",
        dtype="bfloat16",
        eos_token_id=EOS,
        tie_word_embeddings=False,
        use_unified_vision_chunk=True,
        text_config=text_config,
        vision_config=dict(vt_num_hidden_layers=1, text_hidden_size=text_config["hidden_size"]),
    )
    path.write_text(json.dumps(config))
    write_picture_settings(folder)


def as_kimi_k25(folder):
    """Changes a quantised Kimi-K2 in place, and returns its folder."""
    write_kimi_k25_config(folder)
    (file,) = Path(folder).glob("*.safetensors")
    tensors = {f"language_model.{name}": t.clone() for name, t in load_file(file).items()}
    save_file(tensors | {name: torch.ones(4, 4) for name in VISION_TENSORS}, file)
    if (description := Path(folder, quantised.DESCRIPTION)).exists():
        described = json.loads(description.read_text()).items()
        nested = {f"language_model.{key}" if "." in key else key: kind for key, kind in described}
        description.write_text(json.dumps(nested | dict.fromkeys(VISION_TENSORS, "FLOAT")))
    return folder


@torch.no_grad()
def rotated_w4a8(checkpoints, source):
    """QuaRot and then W4A8 experts, the MTP layer's too, as GLM-5 is published.

    Its reference is the source's, whose experts become the rounded ones with the rotation undone.
    That rounds no input.
    """
    folder = Path(quantised.rotated(checkpoints, source))
    rotation = load_file(folder / "optional/quarot.safetensors")["global_rotation"]
    saved = quantised._saved_tensors(source)
    tensors = load_file(folder / "quant_model_weights.safetensors")
    description = json.loads((folder / quantised.DESCRIPTION).read_text())
    target, draft = copy.deepcopy((checkpoints.models[source], checkpoints.models[source, "mtp"]))
    layers = [*target.model.layers, draft.args[0].layers[0].mtp_block]

    for name, weight in list(tensors.items()):
        found = re.fullmatch(r"(model\.layers\.(\d+))\.mlp\.experts\.(\d+)\.(\w+)\.weight", name)
        if not found:
            continue
        prefix, layer, expert, matrix = found.groups()
        parts = quantised._layer_tensors(quantised.W4A8, weight, 0, None, None, torch.bfloat16)
        for part, tensor in parts.items():
            tensors[name.removesuffix("weight") + part] = tensor
            description[name.removesuffix("weight") + part] = quantised.W4A8

        rounded = quantised.fake_rows(weight, largest=7)
        experts = layers[int(layer)].mlp.experts
        if matrix == "down_proj":
            experts.down_proj[int(expert)] = rotation @ rounded
        else:
            gate, up = experts.gate_up_proj[int(expert)].chunk(2)
            norm = saved[f"{prefix}.post_attention_layernorm.weight"]
            (gate if matrix == "gate_proj" else up).copy_(rounded @ rotation.T / norm)

    save_file(tensors, folder / "quant_model_weights.safetensors")
    description.update(version="1.0.0", group_size=0)
    (folder / quantised.DESCRIPTION).write_text(json.dumps(description))
    checkpoints.models[str(folder)] = target
    checkpoints.models[str(folder), "mtp"] = draft
    return str(folder)
