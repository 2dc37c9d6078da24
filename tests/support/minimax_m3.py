"""A tiny MiniMax-M3 and M3.1's draft, in the layout of their releases.

transformers reads the target back as its reference. The draft's is z-lab's model, built from
transformers' layers for M3.
"""

import functools
import json
import random
import re
import shutil
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers import AutoModelForImageTextToText, MiniMaxM3VLTextConfig, Qwen3Config
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as modeling

from tests.support import media, quantised, releases
from tests.support.checkpoints import EOS, MASK, VOCAB, favour, randomize
from tests.support.reference import BlockDraft

DRAFT_PREFIX = "language_model.model.dspark."
TEXT = dict(
    vocab_size=VOCAB,
    hidden_size=128,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=1,
    head_dim=128,
    max_position_embeddings=8192,
    rope_theta=5000000,
    rotary_dim=64,
    partial_rotary_factor=0.5,
    hidden_act="swigluoai",
    intermediate_size=64,
    shared_intermediate_size=64,
    dense_intermediate_size=128,
    num_local_experts=8,
    num_experts_per_tok=3,
    moe_layer_freq=[0, 1, 1],
    routed_scaling_factor=2.0,
    swiglu_alpha=1.702,
    swiglu_limit=1.5,  # Low enough to clamp.
    bos_token_id=None,
    eos_token_id=EOS,
)
PUBLISHED = dict(
    vocab_size=200064,
    hidden_size=6144,
    num_hidden_layers=60,
    num_attention_heads=64,
    num_key_value_heads=4,
    max_position_embeddings=1048576,
    intermediate_size=3072,
    shared_intermediate_size=3072,
    dense_intermediate_size=12288,
    num_local_experts=128,
    num_experts_per_tok=4,
    moe_layer_freq=[0] * 3 + [1] * 57,
)
DRAFT = dict(
    num_hidden_layers=2,
    rope_theta=10000,
    sliding_window=48,
    dspark_block_size=3,
    dspark_ffn_hidden_size=192,
    dspark_markov_rank=16,
    dspark_target_layer_ids=[0, 2],
)
PUBLISHED_DRAFT = dict(
    num_hidden_layers=5,
    sliding_window=4096,
    dspark_block_size=7,
    dspark_ffn_hidden_size=12288,
    dspark_markov_rank=256,
    dspark_target_layer_ids=[3, 17, 31, 45, 59],
)
TOWER_TENSORS = r"vision_tower|multi_modal_projector|patch_merge_mlp"
# ModelSlim's recipe (minimax_m3_w8a8.yaml). Only the routed experts' last matrices are int8.
W8A8 = {rf"index_|down_proj|{TOWER_TENSORS}": "FLOAT", r"_proj|\.experts\.": quantised.DYNAMIC}
W4A8 = {r"\.experts\.": quantised.W4A8, "down_proj": quantised.DYNAMIC} | W8A8
# Heads of 80, as published, of which 78 values turn. A small base turns neighbours far apart.
VISION = dict(
    hidden_size=320,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    rope_theta=100.0,
    vision_segment_max_frames=4,
)
PUBLISHED_VISION = dict(
    hidden_size=1280, intermediate_size=5120, num_hidden_layers=32, num_attention_heads=16
)
IMAGE, VIDEO = "]<]image[>[", "]<]video[>["
MARKERS = ("]<]start of image[>[", "]<]end of image[>[", IMAGE, VIDEO)
# vLLM would profile with 65,536 patches.
SMALL_DUMMIES = {
    "image": dict(count=4, width=168, height=168),
    "video": dict(count=1, width=168, height=168, num_frames=2),
}


def _save_config(folder, architecture, text, vision=None):
    config = dict(
        architectures=[architecture],
        model_type="minimax_m3_vl",
        torch_dtype="bfloat16",
        text_config=text,
        vision_config=VISION | (vision or {}),
        projector_hidden_size=text["hidden_size"],
        image_token_index=media.TOKEN_IDS["image_token_id"],
        video_token_index=media.TOKEN_IDS["video_token_id"],
    )
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def write_config(folder, blocks=3, dense_layers=1, sparse=None, vision=None, **overrides):
    """M3.1 has no `dense_layers` of attention. `sparse` overrides the indexer's settings."""
    text = TEXT | overrides
    num_layers = text["num_hidden_layers"]
    text["sparse_attention_config"] = dict(
        sparse_attention_freq=[int(index >= dense_layers) for index in range(num_layers)],
        sparse_block_size=128,
        sparse_index_dim=128,
        sparse_local_block=1,
        sparse_num_index_heads=text["num_key_value_heads"],
        sparse_topk_blocks=blocks,
    ) | (sparse or {})
    return _save_config(folder, "MiniMaxM3SparseForConditionalGeneration", text, vision)


def write_draft_config(target, **overrides):
    """Into the target's folder, as M3.1 has it. Returns the text's settings."""
    text = json.loads(Path(target, "config.json").read_text())["text_config"] | DRAFT | overrides
    num_layers = text["num_hidden_layers"]
    text.update(
        model_type="",
        moe_layer_freq=[0] * num_layers,
        layer_types=["sliding_attention"] * num_layers,
        sparse_attention_config=None,
        dspark_markov_head_type="vanilla",
        dspark_noise_token_id=MASK,
        dspark_use_dense_ffn=True,
        enable_confidence_head=True,
        confidence_head_with_markov=True,
    )
    _save_config(Path(target, "dspark"), "DSparkMiniMaxDraftModel", text)
    return text


def _mlp_shapes(name, hidden, width, parts=("gate_proj", "up_proj", "down_proj")):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return {f"{name}.{part}.weight": shape for part, shape in zip(parts, shapes, strict=True)}


def shapes_of(text, dense_layers):
    hidden, head = text["hidden_size"], text["head_dim"]
    heads, kv_heads = text["num_attention_heads"], text["num_key_value_heads"]
    shapes = {
        "lm_head.weight": (text["vocab_size"], hidden),
        "model.embed_tokens.weight": (text["vocab_size"], hidden),
        "model.norm.weight": (hidden,),
    }
    for index, is_routed in enumerate(text["moe_layer_freq"]):
        layer = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            "self_attn.q_proj.weight": (heads * head, hidden),
            "self_attn.k_proj.weight": (kv_heads * head, hidden),
            "self_attn.v_proj.weight": (kv_heads * head, hidden),
            "self_attn.o_proj.weight": (hidden, heads * head),
            "self_attn.q_norm.weight": (head,),
            "self_attn.k_norm.weight": (head,),
        }
        if index >= dense_layers:
            layer["self_attn.index_q_proj.weight"] = kv_heads * 128, hidden
            layer["self_attn.index_k_proj.weight"] = 128, hidden
            layer["self_attn.index_q_norm.weight"] = layer["self_attn.index_k_norm.weight"] = (128,)
        if is_routed:
            moe, width = "block_sparse_moe", text["intermediate_size"]
            layer[f"{moe}.gate.weight"] = text["num_local_experts"], hidden
            layer[f"{moe}.e_score_correction_bias"] = (text["num_local_experts"],)
            layer |= _mlp_shapes(f"{moe}.shared_experts", hidden, width)
            for expert in range(text["num_local_experts"]):
                layer |= _mlp_shapes(f"{moe}.experts.{expert}", hidden, width, ("w1", "w3", "w2"))
        else:
            layer |= _mlp_shapes("mlp", hidden, text["dense_intermediate_size"])
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"language_model.{name}": shape for name, shape in shapes.items()}


def tower_shapes(vision, text_width):
    width, inner = vision["hidden_size"], vision["intermediate_size"]
    tower = "vision_tower.vision_model"
    layers = {
        f"{tower}.pre_layrnorm": (width,),
        "multi_modal_projector.linear_1": (text_width, width),
        "multi_modal_projector.linear_2": (text_width, text_width),
        "patch_merge_mlp.linear_1": (text_width, 4 * text_width),
        "patch_merge_mlp.linear_2": (text_width, text_width),
    }
    block = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
    block |= {"mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    block |= {"layer_norm1": (width,), "layer_norm2": (width,)}
    for index in range(vision["num_hidden_layers"]):
        layers |= {f"{tower}.encoder.layers.{index}.{name}": shape for name, shape in block.items()}
    shapes = {f"{tower}.embeddings.patch_embedding.weight": (width, 3, 2, 14, 14)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def save_processor(folder):
    """The tests' tokenizer with MiniMax's markers. Both libraries' processors have its defaults."""
    template = media.TEMPLATE.replace(media.IMAGE, IMAGE).replace(media.VIDEO, VIDEO)
    media.tokenizer_with((*MARKERS, "<mm:think>", "</mm:think>"), template).save_pretrained(folder)
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        Path(folder, name).write_text(json.dumps(dict(patch_size=14)))


def _random_weight(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if re.search(r"(layrnorm|layer_norm\d)\.weight", name):
        return 1.5 + 0.2 * noise
    if name.endswith(".q_norm.weight"):  # Sharp attention, so that a wrong key changes the answer.
        return 2 + 0.6 * noise
    if len(shape) == 1:
        return 0.2 * noise
    return noise if "embed_tokens" in name else noise * noise[0].numel() ** -0.5


@functools.cache
def write(checkpoints, blocks=3, dense_layers=1, **overrides):
    """Returns the folder. Its own draft's reference is `checkpoints.models[folder, "dspark"]`."""
    path = checkpoints.root / f"minimax-m3-{len(checkpoints.models)}"
    folder = write_config(path, blocks, dense_layers, **overrides)
    generator = torch.Generator().manual_seed(1)
    shapes = shapes_of(TEXT | overrides, dense_layers) | tower_shapes(VISION, TEXT["hidden_size"])
    weights = {name: _random_weight(name, shape, generator) for name, shape in shapes.items()}
    favour(weights["language_model.lm_head.weight"])
    releases.save(weights, path / "model.safetensors")
    save_processor(folder)
    checkpoints.models[folder] = reference_of(folder)
    checkpoints.models[folder, "dspark"] = _write_draft(folder)
    return folder


def reference_of(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval().requires_grad_(False)


class Scene(media.Scene):
    """The two libraries resize differently, so sides must be multiples of 28 from 168 on."""

    @staticmethod
    @functools.cache
    def processor_of(folder):
        return transformers.MiniMaxM3VLProcessor(
            transformers.MiniMaxM3VLImageProcessor(),
            transformers.AutoTokenizer.from_pretrained(folder),
            transformers.MiniMaxM3VLVideoProcessor(),
        )

    def position_arguments(self, ids):
        return {}


class Draft(torch.nn.Module):
    def __init__(self, text):
        from dflash.model import DFlashDraftModel

        super().__init__()
        config = MiniMaxM3VLTextConfig(**text)
        self.layer_ids = config.dspark_target_layer_ids
        shared = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        shared += ("head_dim", "layer_types", "sliding_window")
        backbone = self.backbone = DFlashDraftModel(
            Qwen3Config(
                **{key: text[key] for key in shared},
                intermediate_size=1,
                use_sliding_window=True,
                is_causal=False,
                num_target_layers=len(self.layer_ids),
                dflash_config={"target_layer_ids": self.layer_ids},
            )
        )
        backbone.rotary_emb = modeling.MiniMaxM3VLRotaryEmbedding(config)
        for layer in backbone.layers:
            layer.mlp = modeling.MiniMaxM3VLDenseMLP(config, config.dspark_ffn_hidden_size)
        norms = [name for name, _ in backbone.named_modules() if name.endswith("norm")]
        for name in norms:
            size = len(backbone.get_submodule(name).weight)
            backbone.set_submodule(name, modeling.MiniMaxM3VLRMSNorm(size))
        self.markov_w1 = torch.nn.Embedding(VOCAB, config.dspark_markov_rank)
        self.markov_w2 = torch.nn.Linear(config.dspark_markov_rank, VOCAB, bias=False)
        randomize(self, seed=2)
        for name in norms:
            backbone.get_submodule(name).weight.sub_(1)

    def logits(self, target, context, drafted):
        import dflash.model

        rotate = dflash.model.apply_rotary_pos_emb

        def rotate_partly(query, key, cos, sin):
            width = cos.shape[-1]
            rotated = rotate(query[..., :width], key[..., :width], cos, sin)
            pairs = zip(rotated, (query, key), strict=True)
            return [torch.cat([start, whole[..., width:]], -1) for start, whole in pairs]

        def bias(previous, hidden):
            return self.markov_w2(self.markov_w1(previous))

        draft = BlockDraft(self.backbone, self.layer_ids, anchored=True, normed=False, bias=bias)
        with mock.patch.object(dflash.model, "apply_rotary_pos_emb", rotate_partly):
            return draft(target, context, drafted)

    def saved_tensors(self):
        width = self.backbone.config.hidden_size + self.markov_w1.embedding_dim
        yield "confidence_head.proj.weight", torch.full((1, width), 0.01)
        yield "confidence_head.proj.bias", torch.ones(1)
        for name, weight in self.state_dict().items():
            parts = name.split(".")
            if parts[0] != "backbone":
                yield f"markov_head.{name}", weight
            elif parts[1] != "layers":
                yield name.replace("backbone.norm", "final_norm").removeprefix("backbone."), weight
            else:
                name = ".".join([*parts[1:3], "decoder_layer", *parts[3:]])
                if "gate_up_proj" in name:
                    halves = name.replace("gate_up", "gate"), name.replace("gate_up", "up")
                    yield from zip(halves, weight.chunk(2), strict=True)
                else:
                    yield name, weight


def _write_draft(target):
    draft = Draft(write_draft_config(target))
    tensors = {DRAFT_PREFIX + name: weight for name, weight in draft.saved_tensors()}
    releases.save(tensors, Path(target, "dspark", "model.safetensors"))
    return draft


@torch.no_grad()
def write_rotated(checkpoints, source):
    """Under QuaRot alone, in fp32. Its draft has the final norm's weight, as the manual advises."""
    folder = quantised.new_folder(checkpoints, source)
    saved = quantised._saved_tensors(source)
    size = TEXT["hidden_size"]
    generator = torch.Generator().manual_seed(7)
    rotation = torch.linalg.qr(torch.randn(size, size, generator=generator))[0]
    norm_of_readers = {
        r"(?<=\d\.)self_attn\.(index_)?[qkv]_proj": "input_layernorm",
        r"(mlp|block_sparse_moe)\.(.*(w1|w3|gate_proj|up_proj)|gate)": "post_attention_layernorm",
        "lm_head": "model.norm",
    }
    tensors = {}
    for name, weight in saved.items():
        if re.search(quantised.FOLDED_NORMS, name):
            weight = torch.zeros(size)
        elif re.search(r"\.(o_proj|down_proj|w2)\.|patch_merge_mlp\.linear_2", name):
            weight = rotation.T @ weight
        elif "embed_tokens" in name:
            weight = weight @ rotation
        for reader, norm in norm_of_readers.items():
            if name.startswith("language_model") and re.search(reader, name):
                weight = weight * (1 + saved[re.sub(reader, norm, name)]) @ rotation
        tensors[name] = weight
    quantised.save_rotated(folder, tensors, rotation)
    shutil.copytree(f"{source}/dspark", folder / "dspark", dirs_exist_ok=True)
    final_norm = {"verifier_norm.weight": saved["language_model.model.norm.weight"]}
    releases.save(final_norm, folder / "dspark" / "final_norm.safetensors")
    checkpoints.models[str(folder)] = checkpoints.models[source]
    return str(folder)


def alike_prompts(lengths, seed=0):
    """Each block has two tokens of its own, so that its keys are alike.

    With random keys, nearly every block has one among the best, and a short or clipped ranking
    still finds the right blocks.
    """
    generator = random.Random(seed)
    prompts = []
    for length in lengths:
        tokens = generator.sample(range(256), 256)
        prompts.append([tokens[i // 128 * 2 + (generator.random() < 0.1)] for i in range(length)])
    return prompts


def type_of(name, recipe):
    """ModelSlim's type for a tensor."""
    return next((kind for pattern, kind in recipe.items() if re.search(pattern, name)), "FLOAT")


def _as_m31(name, matrix):
    return (releases.NVFP4 if ".experts." in name else releases.MXFP8).quantise(name, matrix)


MXFP8_AND_NVFP4 = releases.Format(
    releases.MXFP8.config
    | dict(group_size=16, moe_quant_algo="NVFP4", moe_quant_format="nvfp4-pack-quantized"),
    _as_m31,
)


def write_release(checkpoints, source, folder, format):
    """Returns the release, with its draft in MXFP8, and a reference that holds the draft's."""
    release = releases.write(source, folder, format, f"{releases.LEFT_OUT}|{TOWER_TENSORS}")
    shutil.rmtree(folder / "dspark")
    left_out = rf"{releases.LEFT_OUT}|\.fc\."
    draft = releases.write(f"{source}/dspark", folder / "dspark", releases.MXFP8, left_out)
    model = release.reference(checkpoints.models[source])
    model.draft = draft.reference(checkpoints.models[source, "dspark"])
    return release.folder, model
