"""A tiny GLM-5.3-Flash as transformers saves it, and an MTP layer made of transformers' modules."""

import copy
import functools
import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers import Glm5NextConfig, Glm5NextForConditionalGeneration
from transformers.models.glm5_next import modeling_glm5_next as modeling

from tests.support import media, noise, quantised, releases
from tests.support.checkpoints import EOS, VOCAB, favour, randomize
from tests.support.mtp_layers import randomize_routing_bias

GROUP_SIZE = 4
TOP_K = 24  # In tokens, so six groups.
TINY = dict(
    vocab_size=VOCAB,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=4,
    layer_types=["linear_attention", "deepseek_sparse_attention"] * 2,
    mlp_layer_types=["dense", "sparse", "sparse", "sparse"],
    linear_attn_config=dict(num_heads=6, head_dim=32, gate_lower_bound=-4.0),
    num_attention_heads=6,
    num_key_value_heads=6,
    q_lora_rank=64,
    qk_nope_head_dim=32,
    v_head_dim=48,
    index_n_heads=16,  # With fewer heads, many scores tie at zero.
    index_kpool=GROUP_SIZE,
    index_topk=TOP_K,
    index_share_for_mtp_iteration=True,
    n_routed_experts=12,
    num_experts_per_tok=3,
    moe_intermediate_size=64,
    swiglu_limit=1.0,  # So that it often clamps.
    num_nextn_predict_layers=1,
    max_position_embeddings=8192,
    pad_token_id=None,
    eos_token_id=EOS,
)
# What the published configuration has besides the defaults of transformers' class.
PUBLISHED = dict(
    index_kpool=GROUP_SIZE,
    index_share_for_mtp_iteration=True,
    num_nextn_predict_layers=1,
    first_k_dense_replace=3,
    linear_attn_config=dict(num_heads=64, head_dim=128),
)
PUBLISHED_TOWER = dict(out_hidden_size=4096)
# A token covers 8 by 8 pixels.
TOWER = dict(
    depth=2,
    hidden_size=128,
    num_heads=2,
    intermediate_size=96,
    patch_size=4,
    out_hidden_size=TINY["hidden_size"],
    projection_intermediate_size=64,
    swiglu_limit=1.0,
)
MARKERS = dict(
    image_start_token_id="<|begin_of_image|>",
    image_token_id="<|image|>",
    image_end_token_id="<|end_of_image|>",
    video_start_token_id="<|begin_of_video|>",
    video_token_id="<|video|>",
    video_end_token_id="<|end_of_video|>",
)
IMAGE = "".join([*MARKERS.values()][:3])
# We have not seen ModelSlim's recipe. This has every matrix in int8 that GLM-5's has, and KDA's.
RECIPE = {r"visual|kv_b_proj|\.wk|weights_proj|\.[fg]_[ab]_proj|\.b_proj|\.gate$": "FLOAT"}
RECIPE |= {"self_attn|mlp": quantised.DYNAMIC}
LAYERS = "model.language_model.layers"
RELEASE_NAMES = {r"\.forget_gate": "", r"(attn|ffn)_hc\.": r"hc_\1_"}
MODELSLIM_NAMES = {
    r"\.(?=f_[ab]_proj|dt_bias|A_log)": ".forget_gate.",
    r"hc_(attn|ffn)_": r"\1_hc.",
}


def configuration(text, tower=TOWER):
    token_ids = {name: number for number, name in enumerate(MARKERS, 300)}
    config = Glm5NextConfig(text_config=copy.deepcopy(text), vision_config=dict(tower), **token_ids)
    config.architectures = ["Glm5NextForConditionalGeneration"]
    config._attn_implementation = "eager"
    return config


def save_processor(folder, config, **limits):
    template = media.TEMPLATE.replace(media.IMAGE, IMAGE)
    patch_size = config.vision_config.patch_size
    transformers.Glm5NextProcessor(
        transformers.Glm5NextImageProcessor(patch_size=patch_size, **limits),
        media.tokenizer_with(MARKERS.values(), template),
        transformers.Glm5NextVideoProcessor(patch_size=patch_size),
        chat_template=template,
    ).save_pretrained(folder)


class Scene:
    """A prompt with its pictures, one for each `{}`. It stands for the model in `reference`."""

    drafts_among = media.Scene.drafts_among

    def __init__(self, target, folder, text, pictures):
        text = text.format(*[IMAGE] * len(pictures))
        self.request = {"prompt": text, "multi_modal_data": {"image": pictures}}
        inputs = media.Scene.processor_of(folder)(text=[text], images=pictures, return_tensors="pt")
        self.prompt = inputs["input_ids"][0].tolist()
        self._pixels = {name: inputs[name] for name in ("pixel_values", "image_grid_thw")}
        self._target = target
        self.model = functools.partial(target.model, **self._pixels)
        self.lm_head = target.lm_head
        self.get_input_embeddings = target.get_input_embeddings

    def __call__(self, ids):
        return self._target(ids, **self._pixels)


class Mtp(torch.nn.Module):
    """Under the checkpoint's names. Its layers are joined as in every GLM's MTP layer."""

    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        norm = functools.partial(modeling.Glm5NextTextRMSNorm, size, config.rms_norm_eps)
        self.enorm, self.hnorm = norm(), norm()
        self.eh_proj = torch.nn.Linear(2 * size, size, bias=False)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.self_attn = modeling.Glm5NextTextAttention(config, layer_idx=0)
        self.mlp = modeling.Glm5NextTextMoE(config)
        self.shared_head = torch.nn.ModuleDict(dict(norm=norm()))

    def forward(self, embeddings, states):
        hidden = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(states)], dim=-1))
        token_counts = torch.arange(hidden.shape[1] + 1)[None]
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), token_counts)[0]
        return self.shared_head.norm(hidden + self.mlp(self.post_attention_layernorm(hidden)))

    def logits(self, target, context, drafted, shares_choice=True):
        """If it shares its choice, the rows after the anchor's attend to the anchor's keys."""
        anchor = len(context) - 2

        def repeat(module, inputs, chosen):
            if shares_choice:
                chosen[:, anchor + 1 :] = chosen[:, anchor, None]

        states = target.model(torch.tensor([context[:-1]])).last_hidden_state
        tokens, steps = context[1:], []
        with self.self_attn.indexer.register_forward_hook(repeat):
            for token in drafted:
                embeddings = target.get_input_embeddings()(torch.tensor([tokens]))
                embeddings[:, 0] = 0  # As vLLM does at position 0.
                last = self(embeddings, states)[:, -1:]
                steps.append(target.lm_head(last)[0, 0])
                states = torch.cat([states, last], dim=1)
                tokens = [*tokens, token]
        return torch.stack(steps)


def _randomized(model, seed):
    randomize_routing_bias(randomize(model, seed), seed)
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            weight -= 5  # States then decay slowly, so that a stale one shows.
        elif name.endswith("compress_ape"):
            weight *= 8  # Large enough to matter beside the gates.
        elif name.endswith("q_b_proj.weight"):
            weight *= 2  # Sharp attention, so that a wrong key changes the answer.
    return model


def _renamed(name, names):
    for old, new in names.items():
        name = re.sub(old, new, name)
    return name


def published_weights(model, mtp):
    """Each expert and each of KDA's three convolutions by itself, as in the release."""
    weights = model.state_dict()
    prefix = f"{LAYERS}.{model.config.text_config.num_hidden_layers}."
    weights |= mtp.state_dict(prefix=prefix)
    for name, weight in quantised._single_experts(weights):
        if name.endswith(".conv1d.weight"):
            for part, taps in zip("qkv", weight.chunk(3), strict=True):
                yield name.replace("conv1d", f"{part}_conv1d"), taps
        else:
            yield _renamed(name, RELEASE_NAMES), weight


@functools.cache
def write(checkpoints, seed=1, kda_heads=(6, 32), published_tower=False, **overrides):
    """Returns the folder. The MTP layer's reference is `checkpoints.models[folder, "mtp"]`."""
    folder = str(checkpoints.root / f"glm5-next-{len(checkpoints.models)}")
    kda = TINY["linear_attn_config"] | dict(num_heads=kda_heads[0], head_dim=kda_heads[1])
    tower = TOWER
    if published_tower:  # Two of its blocks.
        tower = dict(depth=2, out_hidden_size=TINY["hidden_size"])
    config = configuration(TINY | dict(linear_attn_config=kda) | overrides, tower)
    model = _randomized(Glm5NextForConditionalGeneration(config), seed)
    model.model.visual.patch_embed.proj.weight /= 8
    favour(model.lm_head.weight)
    mtp = _randomized(Mtp(model.model.language_model.config), seed + 1)
    config.save_pretrained(folder)
    most_tokens = 1024 if published_tower else media.MOST_TOKENS
    save_processor(folder, config, min_image_tokens=1, max_image_tokens=most_tokens)
    releases.save(dict(published_weights(model, mtp)), f"{folder}/model.safetensors")
    checkpoints.models[folder] = model
    checkpoints.models[folder, "mtp"] = mtp.logits
    return folder


def mtp_of(checkpoints, folder):
    return checkpoints.models[folder, "mtp"].__self__


def write_w8a8(checkpoints, source):
    """In bf16, under ModelSlim's names, and with the final norms folded as its rotation folds them.

    The rotation itself is the identity. test_mtp_checkpoints.py has GLM-5 under a real one.
    """
    mtp = mtp_of(checkpoints, source)
    folder = Path(noise.write_w8a8(checkpoints, source, mtp, RECIPE, torch.bfloat16))
    path, described = folder / "quant_model_weights.safetensors", folder / quantised.DESCRIPTION
    saved = {name: tensor.clone() for name, tensor in load_file(path).items()}
    shared_head = f"{LAYERS}.{TINY['num_hidden_layers']}.shared_head"
    norms = {"lm_head": "model.language_model.norm", f"{shared_head}.head": f"{shared_head}.norm"}
    folded = {"rot.weight": saved["model.language_model.norm.weight"].diag()}
    for head, norm in norms.items():
        folded[f"{head}.weight"] = saved["lm_head.weight"] * saved[f"{norm}.weight"]
        folded[f"{norm}.weight"] = torch.ones_like(saved[f"{norm}.weight"])
    rotation_file = "optional/quarot.safetensors"
    (folder / "optional").mkdir()
    releases.save({"global_rotation": torch.eye(len(folded["rot.weight"]))}, folder / rotation_file)
    description = json.loads(described.read_text()) | dict.fromkeys(folded, "FLOAT")
    description["optional"] = {"quarot": {"rotation_map": {"global_rotation": rotation_file}}}
    description["is_rot_used"] = True

    def as_modelslim(by_name):
        return {_renamed(name, MODELSLIM_NAMES): value for name, value in by_name.items()}

    releases.save(as_modelslim(saved | folded), path)
    described.write_text(json.dumps(as_modelslim(description)))
    return str(folder)


def keeping_one_group_fewer(model):
    poorer = copy.deepcopy(model)
    for indexer in poorer.modules():
        if isinstance(indexer, modeling.Glm5NextTextIndexer):
            indexer.index_topk -= GROUP_SIZE
    return poorer
