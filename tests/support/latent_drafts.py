"""Tiny drafts with latent attention, laid out as TorchSpec saves Kimi's.

TorchSpec is not on PyPI, so the references are ours: transformers' DeepSeek-V3 attention in z-lab's
backbones, and in one layer of EAGLE3.
"""

import functools
from dataclasses import dataclass

import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from tests.support import trainers
from tests.support.checkpoints import DRAFT_SHAPE, MASK, VOCAB, WINDOWED, randomize
from tests.support.reference import BlockDraft, target_states

WIDTH = DRAFT_SHAPE["hidden_size"]
LAYER_IDS = [0, 1]
# Unlike the targets in its heads and its YaRN.
YARN = dict(
    rope_type="yarn",
    rope_theta=5e4,
    factor=32.0,
    original_max_position_embeddings=256,
    beta_fast=32.0,
    beta_slow=1.0,
    mscale=1.0,
    mscale_all_dim=1.0,
)
SHAPE = dict(
    vocab_size=VOCAB,
    hidden_size=WIDTH,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    q_lora_rank=32,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    rms_norm_eps=1e-6,
    max_position_embeddings=8192,
    rope_parameters=YARN,
)


class Attention(deepseek.DeepseekV3Attention):
    def __init__(self, rope_parameters=YARN, input_size=WIDTH):
        settings = SHAPE | dict(hidden_size=input_size, rope_parameters=dict(rope_parameters))
        config = DeepseekV3Config(**settings, attn_implementation="eager")
        super().__init__(config, layer_idx=0)
        self.o_proj = torch.nn.Linear(self.o_proj.in_features, WIDTH, bias=False)
        self.rotary_emb = deepseek.DeepseekV3RotaryEmbedding(config)
        self.sliding_window = None

    def forward(self, hidden_states, target_hidden=None, **_):
        """Takes z-lab's arguments. The context's rows attend too, and are then dropped."""
        from dflash.model import _attention_mask

        rows = hidden_states
        if target_hidden is not None:
            rows = torch.cat([target_hidden, hidden_states], dim=1)
        seen = _attention_mask(
            rows, rows, is_causal=self.is_causal, sliding_window=self.sliding_window
        )
        angles = self.rotary_emb(rows, torch.arange(rows.shape[1])[None])
        output, _ = super().forward(rows, angles, torch.where(seen, 0, -torch.inf))
        return output[:, -hidden_states.shape[1] :], None


class StateNorms(torch.nn.ModuleList):
    def __init__(self, count):
        super().__init__(deepseek.DeepseekV3RMSNorm(WIDTH) for _ in range(count))

    def forward(self, states):
        parts = states.chunk(len(self), dim=-1)
        return torch.cat([norm(part) for norm, part in zip(self, parts, strict=True)], dim=-1)


def _sharpened(model, seed):
    for name, weight in randomize(model, seed).named_parameters():
        if "q_b_proj" in name:
            weight *= 2
    return model


class Eagle3Layers(torch.nn.Module):
    def __init__(self, eagle31):
        super().__init__()
        self.embed_tokens = torch.nn.Embedding(VOCAB, WIDTH)
        self.fc_norm = StateNorms(3) if eagle31 else torch.nn.Identity()
        self.fc = torch.nn.Linear(3 * WIDTH, WIDTH, bias=False)
        self.midlayer = torch.nn.Module()
        self.midlayer.self_attn = Attention(input_size=2 * WIDTH)
        self.midlayer.mlp = deepseek.DeepseekV3MLP(DeepseekV3Config(**SHAPE))
        for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
            setattr(self.midlayer, name, deepseek.DeepseekV3RMSNorm(WIDTH))
        self.norm = deepseek.DeepseekV3RMSNorm(WIDTH)
        self.lm_head = torch.nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens, states):
        layer = self.midlayer
        embeddings = layer.input_layernorm(self.embed_tokens(tokens))
        rows = torch.cat([embeddings, layer.hidden_norm(states)], dim=-1)
        states = states + layer.self_attn(rows)[0]
        return states + layer.mlp(layer.post_attention_layernorm(states))


@dataclass
class Eagle3:
    model: Eagle3Layers
    layer_ids: list[int]
    norm_output: bool

    def __call__(self, target, context, drafted):
        """Each further draft takes the layer's own last state."""
        model = self.model
        numbers = [layer + 1 for layer in self.layer_ids]
        states = model.fc(model.fc_norm(target_states(target, context[:-1], numbers, normed=False)))
        tokens = context[1:]
        steps = []
        for token in drafted:
            last = model(torch.tensor([tokens]), states)[:, -1:]
            steps.append(model.lm_head(model.norm(last))[0, 0])
            states = torch.cat([states, model.norm(last) if self.norm_output else last], dim=1)
            tokens = [*tokens, token]
        return torch.stack(steps)


def eagle3(folder, target, layer_ids=(0, 1, 2), eagle31=False, **settings):
    """EAGLE 3.1 norms each of the target's states, and its own."""
    model = _sharpened(Eagle3Layers(eagle31), seed=5)
    model.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
    model.lm_head.weight.copy_(1.5 * target.lm_head.weight)
    rope = dict(YARN)
    rope["type"] = rope.pop("rope_type")
    config = SHAPE | dict(
        architectures=["Eagle3DeepseekV2ForCausalLM"],
        model_type="kimi_k2",
        num_hidden_layers=1,
        draft_vocab_size=VOCAB,
        rope_theta=rope.pop("rope_theta"),
        rope_scaling=rope,
        eagle_config={"eagle_aux_hidden_state_layer_ids": list(layer_ids)},
    )
    del config["rope_parameters"], config["max_position_embeddings"]
    if eagle31:
        config.update(fc_norm=True, norm_output=True)
    trainers.save(folder, config | settings, model.state_dict())
    return Eagle3(model, list(layer_ids), norm_output=eagle31)


def _make_latent(backbone, rope_parameters=YARN):
    for seed, layer in enumerate(backbone.layers):
        attention = _sharpened(Attention(rope_parameters), seed)
        attention.is_causal = layer.self_attn.is_causal
        attention.sliding_window = layer.self_attn.sliding_window
        layer.self_attn = attention
    return backbone


def dspark(folder, target, layer_ids=LAYER_IDS, causal=False, **settings):
    """The causal one also norms each state, and has the YaRN whose two gains cancel."""
    draft, _ = trainers.block_draft(layer_ids, "vanilla", normed=False, is_causal=causal)
    config = SHAPE | dict(
        architectures=["K3DSparkModel"],
        model_type="k3_dspark",
        num_target_layers=len(layer_ids),
        target_hidden_size=WIDTH,
        target_num_hidden_layers=target.config.num_hidden_layers,
        target_layer_ids=layer_ids,
        mask_token_id=MASK,
        markov_rank=trainers.RANK,
        enable_confidence_head=True,
        confidence_head_with_markov=True,
    )
    model = draft.backbone
    if causal:
        _make_latent(model, YARN | dict(mscale_all_dim=0.0, attention_factor=1.0))
        model.fc_norm = randomize(StateNorms(len(layer_ids)), seed=8)
        for norm in model.fc_norm:
            norm.weight.mul_(2).add_(1)
        model.fc.register_forward_pre_hook(lambda _, inputs: model.fc_norm(*inputs))
        rope = YARN | dict(mscale_all_dim=0.0, attn_factor=0.7426255848312643)
        config.update(full_attention_causal=True, fc_norm=True, rope_parameters=rope)
    else:
        _make_latent(model)

    own_names = {"fc": "context_proj", "hidden_norm": "context_norm", "norm": "final_norm"}
    tensors = {"embed_tokens.weight": target.get_input_embeddings().weight}
    for name, tensor in model.state_dict().items():
        module, _, rest = name.partition(".")
        tensors[f"{own_names.get(module, module)}.{rest}"] = tensor
    trainers.save(folder, config | settings, tensors)
    return draft


def dflash(folder, target, layer_ids=LAYER_IDS, architecture="DFlashDraftModel", **options):
    """Its first layer has a window, and neither is causal."""
    windows = WINDOWED | dict(is_causal=False)
    options.update(block_size=4, mask_token_id=MASK)
    model = _make_latent(trainers.backbone(layer_ids, architecture, **windows, **options))
    config = SHAPE | windows | dict(architectures=[architecture], model_type="qwen3")
    config["dflash_config"] = options | dict(attention_mode="mla", target_layer_ids=layer_ids)
    trainers.save(folder, config, model.state_dict())
    return BlockDraft(model, layer_ids)


WRITERS = {
    "eagle3": eagle3,
    "eagle3-normed": functools.partial(eagle3, eagle31=True, model_type="deepseek_v3"),
    "dspark": dspark,
    "dspark-causal": functools.partial(dspark, causal=True),
    "dflash": dflash,
    "dflash2": functools.partial(
        dflash,
        architecture="DFlash2DraftModel",
        conv_kernel_size=2,
        conv_group_size=16,
        selector_rank=16,
        selector_top_k=4,
    ),
}


def speculation(checkpoints, kind, target, tokens=3, **settings):
    """A speculative_config, which leaves the method to the checkpoint, and the reference."""
    folder = checkpoints.root / f"draft-{len(checkpoints.models)}"
    reference = WRITERS[kind](folder, checkpoints.models[target], **settings)
    checkpoints.models[str(folder)] = reference
    config = dict(
        model=str(folder), num_speculative_tokens=tokens, draft_sample_method="probabilistic"
    )
    return config, reference
