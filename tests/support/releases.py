"""Any tiny float checkpoint as a release in FP8 or FP4.

transformers and compressed-tensors quantise each matrix, and their dequantisation is the reference.
"""

import copy
import functools
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support import noise, quantised
from tests.support.checkpoints import edit_config

BLOCK = 128
# What releases leave in 16 bits, besides whatever is no matrix.
LEFT_OUT = (
    r"embed|head|visual|gate\.weight|eh_proj|weights_proj|in_proj_(a|b|ba)\.|conv1d|hc_|compressor"
    r"|tid2eid|markov|mtp\.fc"
)


@dataclass(frozen=True)
class Format:
    config: dict
    # From a name and a matrix to the saved tensors, by their last names, and what they stand for.
    quantise: Callable
    file: str = "config.json"


def _whole_blocks(matrix):
    return F.pad(matrix, (0, -matrix.shape[-1] % BLOCK, 0, -matrix.shape[-2] % BLOCK))


def _block_fp8(name, matrix, scale_fmt="float", scale_dtype=torch.float32):
    """transformers takes only whole blocks. Zeros change no block's scale."""
    tool = SimpleNamespace(quantization_config=FineGrainedFP8Config(scale_fmt=scale_fmt))
    codes, scales = Fp8Quantize(tool).convert({"m.weight": _whole_blocks(matrix)}).values()
    scales = scales.to(scale_dtype)
    values = Fp8Dequantize(tool)._dequantize_one(codes, scales, torch.float32)
    kept = ..., slice(matrix.shape[-2]), slice(matrix.shape[-1])
    return {"weight": codes[kept], "weight_scale_inv": scales}, values[kept]


def _compressed(name, matrix, preset, saved_format):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    weights = scheme.weights
    state = {"weight": matrix}
    if weights.strategy == "block":
        blocks = _whole_blocks(matrix).unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
        peaks = blocks.abs().amax((1, 3))
    elif weights.strategy == "tensor":
        peaks = matrix.abs().max()
    else:
        peaks = matrix.unflatten(1, (-1, weights.group_size or matrix.shape[1])).abs().amax(2)
    if weights.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
        state["input_global_scale"] = torch.tensor([300.0])
    elif not scheme.input_activations.dynamic:
        state["input_scale"] = torch.tensor([0.01])
    state["weight_scale"], _ = calculate_qparams(
        -peaks, peaks, weights, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(saved_format)
    saved = compressor.compress(state, scheme)
    return saved, compressor.decompress(saved, scheme)["weight"].detach().float()


def _compressed_format(preset, saved_format, **settings):
    group = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
    config = dict(
        quant_method="compressed-tensors",
        format=saved_format,
        config_groups={"group_0": group},
        ignore=["lm_head"],
        **settings,
    )
    return Format(config, functools.partial(_compressed, preset=preset, saved_format=saved_format))


def _modelopt(name, matrix):
    """ModelOpt packs NVFP4 as compressed-tensors does, and saves the second scale's inverse."""
    saved, values = NVFP4.quantise(name, matrix)
    tensors = {
        "weight": saved["weight_packed"],
        "weight_scale": saved["weight_scale"],
        "weight_scale_2": 1 / saved["weight_global_scale"][0],
        "input_scale": torch.tensor(0.01),
    }
    if cached := re.search(r"\.([kv])_proj", name):
        tensors[f"{cached[1]}_scale"] = torch.tensor(0.5)
    return tensors, values


def _mxfp8(name, matrix):
    """MiniMax saves compressed-tensors' exponents under DeepSeek's name."""
    saved, values = _compressed(name, matrix, "MXFP8", "mxfp8-quantized")
    return {"weight": saved["weight"], "weight_scale_inv": saved["weight_scale"]}, values


def _deepseek_v4(name, matrix):
    if ".experts." not in name:
        saved, values = _block_fp8(name, matrix, "ue8m0", torch.float8_e8m0fnu)
        return {"weight": saved["weight"], "scale": saved["weight_scale_inv"]}, values
    saved, _ = MXFP4.quantise(name, matrix)
    codes = saved["weight_packed"].view(torch.int8)
    scales = saved["weight_scale"].view(torch.float8_e8m0fnu)
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "scale": scales}, values


FP8_CONFIG = dict(
    quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[BLOCK, BLOCK]
)
UE8M0_CONFIG = FP8_CONFIG | dict(scale_fmt="ue8m0")
FP8_CACHE = dict(num_bits=8, type="float", strategy="tensor", dynamic=False, symmetric=True)

FP8 = Format(FP8_CONFIG, _block_fp8)
UE8M0 = Format(UE8M0_CONFIG, functools.partial(_block_fp8, scale_fmt="ue8m0"))
QWEN = Format(FP8_CONFIG, functools.partial(_block_fp8, scale_dtype=torch.bfloat16))
MINIMAX = Format(
    FP8_CONFIG
    | dict(fmt="float8_e4m3fn", modules_to_not_convert=["gate", "e_score_correction_bias"]),
    _block_fp8,
)
MXFP8 = Format(
    dict(quant_method="mxfp8", weight_block_size=[1, 32], ignored_layers=["lm_head"]), _mxfp8
)
DEEPSEEK_V4 = Format(UE8M0_CONFIG, _deepseek_v4)
BY_BLOCK = _compressed_format("FP8_BLOCK", "float-quantized")
BY_CHANNEL = _compressed_format("FP8_DYNAMIC", "float-quantized")
BY_TENSOR = _compressed_format("FP8", "float-quantized", kv_cache_scheme=FP8_CACHE)
MXFP4 = _compressed_format("MXFP4", "mxfp4-pack-quantized")
NVFP4 = _compressed_format("NVFP4", "nvfp4-pack-quantized")
MODELOPT = Format(
    dict(
        producer=dict(name="modelopt", version="0.33.0"),
        quantization=dict(quant_algo="NVFP4", kv_cache_quant_algo="FP8", group_size=16),
    ),
    _modelopt,
    file="hf_quant_config.json",
)


def _uneven(matrix, generator):
    """A random matrix's blocks would all have about one scale, and so hide a wrong one."""
    *experts, rows, columns = _whole_blocks(matrix).shape
    factors = torch.rand(*experts, rows // BLOCK, columns // BLOCK, generator=generator)
    factors = (0.3 + 1.2 * factors).repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
    return matrix * factors[..., : matrix.shape[-2], : matrix.shape[-1]]


def _saved_name(name, part):
    if name.endswith(".weight"):
        return name.removesuffix("weight") + part
    return name + part.removeprefix("weight")  # Fused experts have no ".weight".


def _key(matrix):
    return matrix.shape, quantised._fingerprint(matrix)


@dataclass
class Release:
    folder: str
    dequantised: str  # A folder with the same model in fp32.
    _values: dict  # What each matrix of the source has become.

    @torch.no_grad()
    def reference(self, module):
        """A copy of the source's model, or of its draft, that has the dequantised weights."""
        module = copy.deepcopy(module)
        for weight in module.parameters():
            if weight.ndim < 2:
                continue
            for matrix in weight.view(-1, *weight.shape[-2:]):
                for part in (matrix, *matrix.chunk(2)):  # The experts' gate and up are joined.
                    if _key(part) in self._values:
                        part.copy_(self._values[_key(part)])
        return module


@torch.no_grad()
def write(source, folder, format, left_out=LEFT_OUT, fused=False, uneven=True):
    """Each matrix's scales go into another file than its own, by turns an earlier and a later."""
    folder, plain = Path(folder), Path(f"{folder}-dequantised")
    for target in (folder, plain):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = quantised._saved_tensors(source)
    if not fused:
        tensors = dict(quantised._single_experts(tensors))
    generator = torch.Generator().manual_seed(8)
    files = {}, {}, {}
    values = {}
    for index, (name, original) in enumerate(tensors.items()):
        if original.ndim < 2 or re.search(left_out, name):
            files[1][name] = original
            continue
        matrix = _uneven(original, generator) if uneven else original.float()
        saved, tensors[name] = format.quantise(name, matrix)
        for part, tensor in saved.items():
            file = 1 if part in ("weight", "weight_packed") else 2 * (index % 2)
            files[file][_saved_name(name, part)] = tensor
        shape = -1, *original.shape[-2:]
        for old, new in zip(original.view(shape), tensors[name].reshape(shape), strict=True):
            values |= {_key(old): new, _key(old.T): new.T}
    for number, saved in enumerate(files):
        save(saved, folder / f"model-{number}.safetensors")
    save(tensors, plain / "model.safetensors")
    if format.file == "config.json":
        edit_config(source, folder, quantization_config=format.config)
    else:
        (folder / format.file).write_text(json.dumps(format.config))
    return Release(str(folder), str(plain), values)


def save(tensors, path):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)


def edited(source, folder, change):
    """A copy in one file. `change(name, tensor)` gives each tensor, or None to leave it out."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    changed = {name: change(name, t) for name, t in quantised._saved_tensors(source).items()}
    save({name: t for name, t in changed.items() if t is not None}, folder / "model.safetensors")
    return str(folder)


class Judge(noise.Judge):
    """Errors are from the dequantised release. The yardstick is that with int8 experts, in bf16."""

    @torch.no_grad()
    def __init__(self, reference):
        twin = copy.deepcopy(reference)
        for experts in twin.modules():
            if torch.is_tensor(getattr(experts, "gate_up_proj", None)):
                for weight in (experts.gate_up_proj, experts.down_proj):
                    weight.copy_(quantised.fake_rows(weight))
                experts.forward = functools.partial(quantised._fake_experts, experts)
        self._models = reference, noise._rounding_to(torch.bfloat16, twin)
