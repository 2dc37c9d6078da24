"""A tiny DeepSeek-V4 under its published tensor names, with heads of the published sizes.

transformers runs the target. The two drafts are its decoder layers, joined by us as DeepSeek's
published inference code joins its own.
"""

import copy
import functools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM, DeepseekV4Model
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4RMSNorm,
    apply_rotary_pos_emb,
)

from tests.support import noise
from tests.support.checkpoints import EOS, MASK, VOCAB, byte_tokenizer, favour, randomize
from tests.support.mtp_layers import randomize_routing_bias
from tests.support.quantised import DESCRIPTION, _single_experts

TINY = dict(
    vocab_size=VOCAB,
    hidden_size=128,
    num_hidden_layers=3,
    compress_ratios=[0, 4, 128],
    num_hash_layers=1,
    num_attention_heads=2,
    o_groups=2,
    q_lora_rank=64,
    o_lora_rank=32,
    index_n_heads=16,
    n_routed_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=64,
    swiglu_limit=1.0,  # So that it often clamps.
    topk_method="noaux_tc",
    max_position_embeddings=4096,
    rope_scaling=dict(
        type="yarn", factor=16, original_max_position_embeddings=256, beta_fast=32, beta_slow=1
    ),
    eos_token_id=EOS,
    bos_token_id=None,
)
# Short texts then pass the window and the top-k many times, and prefixes are cached by 256 tokens.
SHORT_REACH = dict(sliding_window=24, index_topk=8, compress_rate_hca=16)
DSPARK = dict(
    dspark_target_layer_ids=[1, 2],
    dspark_block_size=3,
    dspark_noise_token_id=MASK,
    dspark_markov_rank=16,
    n_mtp_layers=2,
)
# ModelSlim's lab_practice for DeepSeek-V4-Flash.
RECIPE = {r"wo_[ab]|compressor|weights_proj|gate$": "FLOAT", "attn|ffn": "W8A8_DYNAMIC"}
PUBLISHED_NAMES = {
    r"^model\.": "",
    "^embed_tokens": "embed",
    "^lm_head": "head",
    r"hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"compressor\.indexer\.(scorer\.|(?=q_b))": "indexer.",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    r"([qo]_[ab]|kv)_proj": r"w\1",
    "self_attn": "attn",
    "mlp": "ffn",
    "q_a_norm": "q_norm",
    "sinks": "attn_sink",
    "position_bias": "ape",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "e_score_correction_bias": "bias",
}


def published(model):
    """Its tensors as DeepSeek names them. transformers' own saving misnames a few."""
    tensors = {}
    for name, tensor in _single_experts(model.state_dict()):
        for old, new in PUBLISHED_NAMES.items():
            name = re.sub(old, new, name)
        tensors[name] = tensor.clone()
    return tensors


def _randomized(model, seed):
    randomize_routing_bias(randomize(model, seed), seed)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            order = torch.rand(VOCAB, model.config.n_routed_experts, generator=generator).argsort()
            tensor.copy_(order[:, : tensor.shape[1]])
        elif name.endswith(("sinks", "position_bias")):  # Large enough to matter.
            tensor.copy_(torch.randn(tensor.shape, generator=generator) + 2)
        elif "kv_norm" in name:
            tensor *= 2  # Sharp attention, so that a wrong key changes the answer.
    return model


def _windowed_layers(config, count):
    config = copy.deepcopy(config)
    config.layer_types = ["sliding_attention"] * count
    config.mlp_layer_types = ["moe"] * count
    config.num_hidden_layers = count
    return DeepseekV4Model(config)


def streams_after(target, tokens, layers):
    found = {}
    hooks = [
        target.model.layers[n].register_forward_hook(lambda _, __, y, n=n: found.update({n: y}))
        for n in layers
    ]
    target.model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return [found[n] for n in layers]


class Mtp(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        self.model = _windowed_layers(config, 1)
        self.enorm = DeepseekV4RMSNorm(size)
        self.hnorm = DeepseekV4RMSNorm(size)
        self.e_proj = torch.nn.Linear(size, size, bias=False)
        self.h_proj = torch.nn.Linear(size, size, bias=False)

    def logits(self, target, context, drafted):
        (streams,) = streams_after(target, context[:-1], [-1])
        tokens = context[1:]
        layer = self.model.layers[0]
        steps, outputs = [], []
        for token in drafted:
            embeddings = target.model.embed_tokens(torch.tensor([tokens]))
            embeddings[:, 0] = 0  # As vLLM does. DeepSeek's code does not.
            embedded = self.e_proj(self.enorm(embeddings))
            given = embedded[:, :, None] + self.h_proj(self.hnorm(streams))
            with (
                layer.register_forward_pre_hook(lambda *_, given=given: (given,)),
                layer.register_forward_hook(lambda _, __, y: outputs.append(y[:, -1:])),
            ):
                hidden = self.model(inputs_embeds=embeddings, use_cache=False).last_hidden_state
            steps.append(target.lm_head(hidden[0, -1]))
            streams = torch.cat([streams, outputs[-1]], dim=1)
            tokens = [*tokens, token]
        return torch.stack(steps)


class DSpark(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        rank = config.dspark_markov_rank
        self.model = _windowed_layers(config, config.n_mtp_layers)
        num_taps = len(config.dspark_target_layer_ids)
        self.main_proj = torch.nn.Linear(size * num_taps, size, bias=False)
        self.main_norm = DeepseekV4RMSNorm(size)
        self.markov_head = torch.nn.ModuleDict(
            dict(
                markov_w1=torch.nn.Embedding(VOCAB, rank),
                markov_w2=torch.nn.Linear(rank, VOCAB, bias=False),
            )
        )
        self.confidence_head = torch.nn.ModuleDict(
            dict(proj=torch.nn.Linear(size + rank, 1, bias=False))
        )

    def logits(self, target, context, drafted):
        """The block's rows see each other, and the keys of the target's states in one window."""
        config = self.model.config
        anchor = len(context) - 1
        states = streams_after(target, context[:-1], config.dspark_target_layer_ids)
        features = torch.cat([streams.mean(2) for streams in states], dim=-1)
        main = self.main_norm(self.main_proj(features))
        angles = self.model.rotary_emb(main, torch.arange(anchor)[None], "main")

        def after_context(keys, values, layer, **_):
            attention = self.model.layers[layer].self_attn
            earlier = apply_rotary_pos_emb(
                attention.kv_norm(attention.kv_proj(main))[None], *angles
            )
            return [torch.cat([earlier[:, :, -config.sliding_window :], keys], dim=2)]

        block = torch.tensor([[context[-1], *[MASK] * (len(drafted) - 1)]])
        hidden = self.model(
            inputs_embeds=target.model.embed_tokens(block),
            position_ids=anchor + torch.arange(len(drafted))[None],
            attention_mask={"sliding_attention": None},
            cache=SimpleNamespace(update=after_context),
        ).last_hidden_state[0]
        previous = self.markov_head.markov_w1(torch.tensor([context[-1], *drafted[:-1]]))
        return target.lm_head(hidden) + self.markov_head.markov_w2(previous)


def _draft_tensors(draft):
    """The first stage holds what comes before the layers, and the last what follows them."""
    last = len(draft.model.layers) - 1
    for name, tensor in published(draft).items():
        if name.startswith("layers."):
            yield name.replace("layers.", "mtp.", 1), tensor
        elif name != "embed.weight":
            stage = 0 if name.startswith("main_") else last
            yield f"mtp.{stage}.{name}", tensor


@functools.cache
def write(checkpoints, draft="mtp", short=True, seed=1, **overrides):
    """Returns the folder. The draft's reference is `checkpoints.models[folder, draft]`."""
    folder = str(checkpoints.root / f"v4-{len(checkpoints.models)}")
    options = dict(TINY)
    if short:
        options |= SHORT_REACH
    if draft == "dspark":
        options |= DSPARK
    options |= overrides
    config = DeepseekV4Config(**copy.deepcopy(options), attn_implementation="eager")
    model = _randomized(DeepseekV4ForCausalLM(config), seed)
    favour(model.lm_head.weight)
    draft_class = DSpark if draft == "dspark" else Mtp
    module = _randomized(draft_class(config), seed + 1)
    byte_tokenizer().save_pretrained(folder)
    names = dict(model_type="deepseek_v4", architectures=["DeepseekV4ForCausalLM"])
    Path(folder, "config.json").write_text(json.dumps(options | names))
    save_file(published(model) | dict(_draft_tensors(module)), f"{folder}/model.safetensors")
    checkpoints.models[folder] = model
    checkpoints.models[folder, draft] = module.logits
    return folder


def write_w8a8(checkpoints, source, draft):
    """In bf16, with the final norms folded into the heads, as ModelSlim's rotation leaves them."""
    module = checkpoints.models[source, draft].__self__
    folder = noise.write_w8a8(checkpoints, source, module, RECIPE, torch.bfloat16)
    path = Path(folder, "quant_model_weights.safetensors")
    described = Path(folder, DESCRIPTION)
    saved = {name: tensor.clone() for name, tensor in load_file(path).items()}
    head = saved["head.weight"]
    stages = ["", "mtp.0." if draft == "mtp" else "mtp.1."]
    own = {f"{stage}head.weight": head * saved[f"{stage}norm.weight"] for stage in stages}
    own |= {f"{stage}norm.weight": torch.ones_like(head[0]) for stage in stages}
    if draft == "dspark":  # Only the draft reads this row, so the target's copy will not do.
        own["mtp.0.embed.weight"] = saved["embed.weight"].clone()
        saved["embed.weight"][MASK] *= -1
    save_file(saved | own, path)
    described.write_text(
        json.dumps(json.loads(described.read_text()) | dict.fromkeys(own, "FLOAT"))
    )
    return folder


def speculation(method, tokens=3, **options):
    """Probabilistic drafts keep their logits, for tests to compare."""
    return dict(
        method=method, num_speculative_tokens=tokens, draft_sample_method="probabilistic", **options
    )
