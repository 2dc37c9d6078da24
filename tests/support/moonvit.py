"""Tiny MoonViT towers for Kimi-K2.5 and K3, saved as Moonshot publishes them.

transformers has K2.5's. K3's differences, from Moonshot's modeling_kimi_k3.py, are written here
around it: RMS norms, no biases, wider heads, bilinear positions and another projector.
"""

import copy
import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import nn

from tests.support import four_bit, kimi, latent, quantised
from tests.support.checkpoints import SHAPE, byte_tokenizer, randomize
from tests.support.kimi_views import View

MARKERS = ("<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>")
FIRST_MARKER = 300
PAD = FIRST_MARKER + 2
K25_IMAGE = f"{MARKERS[0]}image{MARKERS[1]}{MARKERS[2]}{MARKERS[3]}"
K3_IMAGE = "<|kimi_image_placeholder|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}" + K25_IMAGE
    + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}\n{% endfor %}assistant:"
)  # fmt: skip
WIDTH = SHAPE["hidden_size"]
TABLE_SIDE = 8
# Heads of 72 and 128, as in the published towers. A token covers 8 by 8 pixels.
K25 = dict(
    num_hidden_layers=2, hidden_size=144, num_attention_heads=2, intermediate_size=112, patch_size=4
)
K3 = K25 | dict(hidden_size=64, num_attention_heads=3, intermediate_size=96)
K3_HEAD_SIZE = 128
PUBLISHED = {
    "kimi_k25": dict(hidden_size=1152, num_attention_heads=16, intermediate_size=4304),
    "kimi_k3": dict(hidden_size=1024, num_attention_heads=12, intermediate_size=4096),
}
MEAN, STD = [0.4, 0.5, 0.6], [0.3, 0.2, 0.25]


def picture_settings(patch_size, most_patches):
    settings = dict(
        patch_size=patch_size,
        merge_kernel_size=2,
        temporal_merge_kernel_size=4,
        in_patch_limit=most_patches,
        in_patch_limit_each_frame=most_patches // 4,
        in_patch_limit_video=None,
        patch_limit_on_one_side=512,
        fixed_output_tokens=None,
        image_mean=MEAN,
        image_std=STD,
    )
    return json.dumps({"media_proc_cfg": settings})


@functools.cache
def tokenizer():
    saved = byte_tokenizer().backend_tokenizer.to_str()
    for number, marker in enumerate(MARKERS, FIRST_MARKER):
        saved = saved.replace(f"<{number}>", marker)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(saved), eos_token="<eos>", chat_template=TEMPLATE
    )


class _K3Projector(nn.Module):
    def __init__(self, merged_width):
        super().__init__()
        self.in_proj = nn.Linear(merged_width, merged_width, bias=False)
        self.out_proj = nn.Linear(merged_width, WIDTH, bias=False)
        self.post_norm = nn.RMSNorm(WIDTH, eps=1e-5)

    def forward(self, patches):
        merged = self.in_proj(patches.flatten(1))
        return self.post_norm(self.out_proj(nn.functional.gelu(merged)))


def _extend_to_k3(model):
    tower = model.vision_tower
    width = tower.config.hidden_size
    heads_width = tower.config.num_attention_heads * K3_HEAD_SIZE
    tower.patch_embed.pos_emb.interpolation_mode = "bilinear"
    for layer in tower.layers:
        layer.norm1, layer.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        layer.attn.head_dim, layer.attn.scaling = K3_HEAD_SIZE, K3_HEAD_SIZE**-0.5
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.attn, name, nn.Linear(width, heads_width))
        layer.attn.proj = nn.Linear(heads_width, width)
    tower.final_layernorm = nn.RMSNorm(width)
    for module in tower.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.bias = None
    model.mm_projector = _K3Projector(4 * width)


def _published(name):
    """transformers reverses its renaming in all but these."""
    name = name.removeprefix("model.").replace("encoder.patch_embed.", "patch_embed.")
    return name.replace("pos_emb.position_embeddings", "pos_emb.weight")


def build(is_k3, sizes):
    """transformers' model, of which only the tower counts, and that tower's published tensors."""
    vision = sizes | dict(pos_emb_height=TABLE_SIDE, pos_emb_width=TABLE_SIDE)
    if is_k3:
        vision["head_dim"] = K3_HEAD_SIZE
    config = transformers.Kimi_K25Config(
        vision_config=vision,
        text_config=SHAPE | dict(model_type="llama", num_hidden_layers=0),
        projection_hidden_size=sizes["hidden_size"],
    )
    whole = transformers.Kimi_K25ForConditionalGeneration(config)
    if is_k3:
        _extend_to_k3(whole.model)
    for name, weight in randomize(whole, seed=4).named_parameters():
        if name.endswith("position_embeddings"):
            weight *= 8  # So that the way of resampling them shows.
        elif name.endswith("patch_embed.proj.weight"):
            weight /= 8
    with tempfile.TemporaryDirectory() as folder:
        whole.save_pretrained(folder)
        saved = load_file(f"{folder}/model.safetensors").items()
        named = {_published(name): tensor.clone() for name, tensor in saved}
    tensors = {n: t for n, t in named.items() if n.startswith(("vision_tower.", "mm_projector."))}
    return whole.model, tensors


def add_tower(checkpoints, folder, most_patches=1024, **sizes):
    """Changes a K2.5 or K3 in place. The tower's reference is `models[folder, "tower"]`."""
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    is_k3 = config["model_type"] == "kimi_k3"
    sizes = (K3 if is_k3 else K25) | sizes
    checkpoints.models[folder, "tower"], tensors = build(is_k3, sizes)

    vision = {f"vt_{key}": size for key, size in sizes.items() if key != "patch_size"}
    vision.update(patch_size=sizes["patch_size"])
    vision.update(init_pos_emb_height=TABLE_SIDE, init_pos_emb_width=TABLE_SIDE)
    if is_k3:
        vision["qkv_hidden_size"] = sizes["num_attention_heads"] * K3_HEAD_SIZE
    path.write_text(json.dumps(config | dict(vision_config=vision, media_placeholder_token_id=PAD)))
    settings = picture_settings(sizes["patch_size"], most_patches)
    Path(folder, "preprocessor_config.json").write_text(settings)
    tokenizer().save_pretrained(folder)

    (file,) = Path(folder).glob("*.safetensors")
    others = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(others | tensors, file)
    if Path(folder, quantised.DESCRIPTION).exists():
        latent.add_to_description(folder, dict.fromkeys(tensors, "FLOAT"))
    return folder


def describe_published(folder):
    """Gives a configuration its published tower and limits. Returns about the tower's bytes."""
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    is_k3 = config["model_type"] == "kimi_k3"
    sizes = PUBLISHED[config["model_type"]] | dict(num_hidden_layers=27)
    vision = {f"vt_{key}": size for key, size in sizes.items()}
    width = heads_width = sizes["hidden_size"]
    if is_k3:
        heads_width = vision["qkv_hidden_size"] = sizes["num_attention_heads"] * K3_HEAD_SIZE
    path.write_text(json.dumps(config | dict(vision_config=vision, media_placeholder_token_id=PAD)))
    settings = picture_settings(14, most_patches=65536 if is_k3 else 16384)
    Path(folder, "preprocessor_config.json").write_text(settings)
    tokenizer().save_pretrained(folder)
    block = width * (4 * heads_width + 2 * sizes["intermediate_size"])
    return 2 * (27 * block + 4 * width * (4 * width + config["text_config"]["hidden_size"]))


@functools.cache
def write(checkpoints, family, **tower):
    """`family` is "k2.5" or "k3". The language model's reference is `models[folder]`."""
    is_k3 = family == "k3"
    source = kimi.write(checkpoints) if is_k3 else latent.write(checkpoints, "kimi")
    folder = str(checkpoints.root / f"seeing-{len(checkpoints.models)}")
    shutil.copytree(source, folder)
    checkpoints.models[folder] = checkpoints.models[source]
    if not is_k3:
        four_bit.as_kimi_k25(folder)
    return add_tower(checkpoints, folder, **tower)


class Scene(View):
    """A prompt with its pictures. Each `{}` of the text is one, or for K2.5 a list of frames."""

    def __init__(self, checkpoints, folder, text, pictures=(), mixtures=False):
        super().__init__(checkpoints.models[folder], mixtures)
        tower = checkpoints.models[folder, "tower"]
        is_k3 = isinstance(tower.mm_projector, _K3Projector)
        self._features = [_features(tower, picture) for picture in pictures]

        shown = []
        for picture, features in zip(pictures, self._features, strict=True):
            size = f" {picture.width}x{picture.height}" if is_k3 else ""
            pads = MARKERS[2] * len(features)
            shown.append(f"{MARKERS[0]}image{size}{MARKERS[1]}{pads}{MARKERS[3]}")
        self.prompt = tokenizer().encode(text.format(*shown))

        placeholder = K3_IMAGE if is_k3 else K25_IMAGE
        self.request = {"prompt": text.format(*[placeholder] * len(pictures))}
        if pictures and is_k3:
            self.request["multi_modal_data"] = {"image": list(pictures)}
        elif pictures:
            self.request["multi_modal_data"] = {"vision_chunk": list(map(_chunk, pictures))}

    def seen_by(self, model):
        """The same features in front of another language model."""
        twin = copy.copy(self)
        View.__init__(twin, model, self._mixtures)
        return twin

    def embed(self, ids):
        embeddings = super().embed(ids)
        if self._features:
            rows = (torch.tensor(self.prompt) == PAD).nonzero()[:, 0]
            embeddings[0, rows] = torch.cat(self._features)
        return embeddings


def _chunk(picture):
    if isinstance(picture, list):
        return {"type": "video_chunk", "video_chunk": picture}
    return {"type": "image", "image": picture}


@torch.no_grad()
def _features(tower, picture):
    frames = picture if isinstance(picture, list) else [picture]
    processor = transformers.Kimi_K25ImageProcessor(
        patch_size=tower.vision_tower.config.patch_size, image_mean=MEAN, image_std=STD
    )
    inputs = processor(frames, return_tensors="pt")
    grid = torch.tensor([[len(frames), *inputs.image_grid_thw[0, 1:]]])
    (features,) = tower.get_image_features(inputs.pixel_values, grid).pooler_output
    return features
