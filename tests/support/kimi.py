"""Tiny Kimi-Linear and Kimi-K3, saved as Moonshot publishes them, with their references.

Kimi-Linear's reference is transformers' model, loaded from the saved files. transformers lacks K3,
so its additions are written here around that model's layers.
"""

import functools
import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import KimiLinearConfig, KimiLinearForCausalLM
from transformers.models.kimi_linear import modeling_kimi_linear as hf

from tests.support.checkpoints import EOS, VOCAB, byte_tokenizer, favour, randomize

KDA = dict(
    kda_layers=[1, 2, 4],  # Counted from 1.
    full_attn_layers=[3, 5],
    num_heads=6,
    head_dim=32,
    short_conv_kernel_size=4,
)
LINEAR = dict(
    vocab_size=VOCAB,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=5,
    num_attention_heads=4,
    num_key_value_heads=4,
    kv_lora_rank=512,
    q_lora_rank=None,
    qk_nope_head_dim=32,
    qk_rope_head_dim=64,
    v_head_dim=32,
    mla_use_nope=True,
    linear_attn_config=KDA,
    hidden_act="silu",
    first_k_dense_replace=1,
    num_experts=8,
    num_experts_per_token=3,
    num_shared_experts=1,
    moe_intermediate_size=64,
    moe_renormalize=True,
    num_expert_group=1,
    topk_group=1,
    routed_scaling_factor=2.446,
    rms_norm_eps=1e-5,
    max_position_embeddings=32768,
    tie_word_embeddings=False,
    eos_token_id=EOS,
    bos_token_id=None,
    pad_token_id=None,
)
K3 = LINEAR | dict(
    q_lora_rank=64,
    mla_use_output_gate=True,
    linear_attn_config=KDA | dict(use_full_rank_gate=True, gate_lower_bound=-5.0),
    attn_res_block_size=2,
    hidden_act="situ",
    # Lower than the published 4 and 25, so that a tiny model's values reach them.
    activation_situ_beta=1.5,
    activation_situ_linear_beta=2.5,
    routed_expert_hidden_size=64,
    latent_moe_use_norm=True,
    num_shared_experts=2,
    routed_scaling_factor=1.0,
)


def _layers(count):
    """Every fourth layer is latent, and so is the last."""
    latent = [*range(4, count, 4), count]
    others = [layer for layer in range(1, count) if layer not in latent]
    return dict(full_attn_layers=latent, kda_layers=others)


_PUBLISHED = dict(
    vocab_size=163840, qk_nope_head_dim=128, v_head_dim=128, max_position_embeddings=1048576
)
PUBLISHED_LINEAR = (LINEAR | _PUBLISHED) | dict(
    hidden_size=2304,
    intermediate_size=9216,
    num_hidden_layers=27,
    num_attention_heads=32,
    num_key_value_heads=32,
    linear_attn_config=KDA | _layers(27) | dict(num_heads=32, head_dim=128),
    num_experts=256,
    num_experts_per_token=8,
    moe_intermediate_size=1024,
)
PUBLISHED_K3 = (K3 | _PUBLISHED) | dict(
    hidden_size=7168,
    intermediate_size=33792,
    num_hidden_layers=93,
    num_attention_heads=96,
    num_key_value_heads=96,
    q_lora_rank=1536,
    linear_attn_config=K3["linear_attn_config"] | _layers(93) | dict(num_heads=96, head_dim=128),
    attn_res_block_size=12,
    activation_situ_beta=4.0,
    activation_situ_linear_beta=25.0,
    num_experts=896,
    num_experts_per_token=16,
    moe_intermediate_size=3072,
    routed_expert_hidden_size=3584,
)
TOWER = dict(
    vt_num_hidden_layers=1,
    vt_hidden_size=64,
    vt_intermediate_size=64,
    vt_num_attention_heads=2,
    qkv_hidden_size=256,
)
# K3's own tokenizer mode needs Moonshot's code.
ENGINE_OPTIONS = dict(language_model_only=True, tokenizer_mode="hf")
# As in the W4A8 release, the gates stay floats beside the int8 matrices that vLLM merges them with.
RECIPE = {
    r"\.experts\.": "W4A8_DYNAMIC",
    r"self_attn\.([qkvo]_proj|q_[ab]_proj|kv_a_proj)": "W8A8_DYNAMIC",
    r"routed_expert_(down|up)_proj|(shared_experts|mlp)\.\w+_proj": "W8A8_DYNAMIC",
}
A_LOG_ENTRIES = 128  # K3's release pads the vector.


@functools.cache
def write(checkpoints, kind="k3", kda=(), **overrides):
    """`kind` is "linear", "k3", or "k3-text", which is K3's language model saved alone.

    `overrides` are keys of the text configuration, and `kda` pairs for its `linear_attn_config`.
    The reference is `checkpoints.models[folder]`. Its hidden states are K3's running sums.
    """
    folder = Path(checkpoints.root, f"kimi-{kind}-{len(checkpoints.models)}")
    folder.mkdir()
    text = (LINEAR if kind == "linear" else K3) | overrides
    text["linear_attn_config"] = text["linear_attn_config"] | dict(kda)
    model = build(kind, text)
    _randomize(model)
    write_config(folder, kind, text)
    prefix = "language_model." if kind == "k3" else ""
    weights = {prefix + name: weight for name, weight in published_weights(model)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if kind == "linear":
        model = KimiLinearForCausalLM.from_pretrained(folder).requires_grad_(False)
    checkpoints.models[str(folder)] = model
    return str(folder)


def build(kind, text):
    model = KimiLinearForCausalLM(KimiLinearConfig(**text | dict(hidden_act="silu")))
    if kind != "linear":
        _extend_to_k3(model)
    return model


def write_config(folder, kind, text, dtype="float32"):
    """Everything but the weights."""
    config = text | dict(
        model_type="kimi_linear", architectures=["KimiLinearForCausalLM"], dtype=dtype
    )
    if kind == "k3":
        config = dict(
            model_type="kimi_k3",
            architectures=["KimiK3ForConditionalGeneration"],
            text_config=config,
            vision_config=TOWER,
            media_placeholder_token_id=VOCAB - 1,
            eos_token_id=EOS,
            tie_word_embeddings=False,
            dtype=dtype,
        )
        write_picture_settings(folder)
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save_pretrained(folder)


def write_picture_settings(folder):
    """vLLM reads this file even if it serves only text."""
    pictures = dict(merge_kernel_size=2, temporal_merge_kernel_size=4, patch_size=14)
    pictures.update(image_mean=[0.5] * 3, image_std=[0.5] * 3)
    Path(folder, "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": pictures}))


def _randomize(model):
    """Most channels decay slowly, so that a stale state shows. A few forget at once."""
    generator = torch.Generator().manual_seed(2)
    for name, weight in randomize(model, seed=1).state_dict().items():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-0.3, 0.5, weight.numel()).view_as(weight))
        elif name.endswith("dt_bias"):
            weight.uniform_(-8, -4, generator=generator)
            weight[::16] = 6
        elif name.endswith("e_score_correction_bias"):
            weight.normal_(std=0.1, generator=generator)
    favour(model.lm_head.weight)


def published_weights(model, first_expert_only=False):
    """The reference's tensors, in the names and shapes of Moonshot's files."""
    is_k3 = isinstance(model.model.norm, _OutputNorm)
    for name, weight in model.state_dict().items():
        name = name.replace("forget_gate.", "").replace("g_b_proj.full_rank", "g_proj")
        name = name.replace("norm.output_attn", "output_attn")
        layer = re.match(r"model\.layers\.(\d+)\.mlp\.", name)
        if layer and model.config.mlp_layer_types[int(layer[1])] == "sparse":
            name = name.replace(".mlp.", ".block_sparse_moe.")
        parent = name.rpartition(".")[0]
        if first_expert_only and parent.endswith(".experts"):
            weight = weight[:1]
        if name.endswith("conv1d.weight"):
            for part, taps in zip("qkv", weight.chunk(3), strict=True):
                yield name.replace("conv1d", f"{part}_conv1d"), taps.clone()
        elif name.endswith("experts.gate_up_proj"):
            for expert, both in enumerate(weight):
                for part, half in zip(("w1", "w3"), both.chunk(2), strict=True):
                    yield f"{parent}.{expert}.{part}.weight", half.clone()
        elif name.endswith("experts.down_proj"):
            for expert, matrix in enumerate(weight):
                yield f"{parent}.{expert}.w2.weight", matrix.clone()
        elif name.endswith("A_log") and is_k3:
            padding = A_LOG_ENTRIES - weight.numel()
            yield name, nn.functional.pad(weight.flatten(), (0, padding), value=3.0)
        else:
            yield name, weight.clone()


# K3's additions


def _extend_to_k3(model):
    config = model.config
    blocks = []  # The sums of the finished blocks of layers, in the current forward pass.
    for index in range(config.num_hidden_layers):
        model.model.layers[index] = _Layer(config, index, blocks)
    model.model.norm = _OutputNorm(config, blocks)


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def _norm(config, width=None):
    return hf.KimiLinearRMSNorm(width or config.hidden_size, config.rms_norm_eps)


def mixture(sums, norm, projection):
    """The sums, weighted by a softmax of the projections of their normed forms."""
    stacked = torch.stack(sums).float()
    normed = nn.functional.rms_norm(stacked, stacked.shape[-1:], eps=norm.variance_epsilon)
    scores = normed @ (norm.weight.float() * projection.weight.float()).T
    return (scores.softmax(dim=0) * stacked).sum(dim=0).to(sums[0].dtype)


def situ(config, gate, up):
    beta, linear_beta = config.activation_situ_beta, config.activation_situ_linear_beta
    clipped = beta * torch.tanh(gate.float() / beta) * gate.float().sigmoid()
    return (clipped * linear_beta * torch.tanh(up.float() / linear_beta)).to(gate.dtype)


class _Mlp(hf.KimiLinearMLP):
    def forward(self, x):
        return self.down_proj(situ(self.config, self.gate_proj(x), self.up_proj(x)))


class _RoutedExperts(nn.Module):
    """It has the members of transformers' experts that the quantised references use."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        narrow, width = config.routed_expert_hidden_size, config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(config.num_experts, 2 * width, narrow))
        self.down_proj = nn.Parameter(torch.empty(config.num_experts, narrow, width))

    def _apply_gate(self, gate_up):
        return situ(self.config, *gate_up.chunk(2, dim=-1))

    def forward(self, rows, chosen, weights):
        activated = self._apply_gate(torch.einsum("td,end->ten", rows, self.gate_up_proj))
        results = torch.einsum("ten,edn->ted", activated, self.down_proj)
        picked = results.take_along_dim(chosen[..., None], dim=1)
        return (picked * weights[..., None]).sum(dim=1).to(rows.dtype)


class _Experts(hf.KimiLinearMoE):
    """The routed experts work in a narrower space than the router and the shared ones."""

    def __init__(self, config):
        super().__init__(config)
        narrow, width = config.routed_expert_hidden_size, config.moe_intermediate_size
        self.experts = _RoutedExperts(config)
        self.shared_experts = _Mlp(config, width * config.n_shared_experts)
        self.routed_expert_down_proj = _linear(config.hidden_size, narrow)
        self.routed_expert_norm = _norm(config, narrow)
        self.routed_expert_up_proj = _linear(narrow, config.hidden_size)

    def forward(self, x):
        _, weights, chosen = self.gate(x)
        routed = self.experts(self.routed_expert_down_proj(x).flatten(0, 1), chosen, weights)
        routed = self.routed_expert_up_proj(self.routed_expert_norm(routed))
        return routed.view_as(x) + self.shared_experts(x)


class _BoundedDecay(hf.KimiLinearForgetGate):
    def __init__(self, config):
        super().__init__(config)
        self.lower_bound = config.linear_attn_config["gate_lower_bound"]

    def forward(self, x):
        dt = self.f_b_proj(self.f_a_proj(x)).float() + self.dt_bias.float()
        by_head = dt.unflatten(-1, (self.num_heads, self.head_dim))
        return self.lower_bound * torch.sigmoid(self.A_log.float().exp() * by_head)


class _Kda(hf.KimiLinearDeltaAttention):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.forget_gate = _BoundedDecay(config)
        self.g_a_proj = nn.Identity()
        self.g_b_proj = nn.Sequential()
        self.g_b_proj.add_module("full_rank", _linear(config.hidden_size, self.qkv_dim))


class _GatedAttention(hf.KimiLinearAttention):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.g_proj = _linear(config.hidden_size, self.o_proj.in_features)

    def forward(self, hidden_states, **options):
        gate = self.g_proj(hidden_states).sigmoid()
        with self.o_proj.register_forward_pre_hook(
            lambda _, inputs: inputs[0] * gate, prepend=True
        ):
            return super().forward(hidden_states, **options)[0]


class _Layer(hf.KimiLinearDecoderLayer):
    """It takes and returns the running sum of its block of layers."""

    def __init__(self, config, index, blocks):
        super().__init__(config, index)
        self.index, self.blocks = index, blocks
        self.starts_block = index % config.attn_res_block_size == 0
        is_kda = self.block_type == "linear_attention"
        self.self_attn = _Kda(config, index) if is_kda else _GatedAttention(config, index)
        self.mlp = _Experts(config) if config.mlp_layer_types[index] == "sparse" else _Mlp(config)
        self.self_attention_res_norm, self.mlp_res_norm = _norm(config), _norm(config)
        self.self_attention_res_proj = _linear(config.hidden_size, 1)
        self.mlp_res_proj = _linear(config.hidden_size, 1)

    def forward(self, total, attention_mask=None, cache=None, **_):
        if self.index == 0:
            self.blocks.clear()
        sums = [*self.blocks, total]
        x = mixture(sums, self.self_attention_res_norm, self.self_attention_res_proj)
        if self.starts_block:
            self.blocks.append(total)
            total = 0
        x = self.input_layernorm(x)
        total = total + self.self_attn(x, attention_mask=attention_mask, cache=cache)
        x = mixture([*self.blocks, total], self.mlp_res_norm, self.mlp_res_proj)
        return total + self.mlp(self.post_attention_layernorm(x))


class _OutputNorm(hf.KimiLinearRMSNorm):
    def __init__(self, config, blocks):
        super().__init__(config.hidden_size, config.rms_norm_eps)
        self.blocks = blocks
        self.output_attn_res_norm = _norm(config)
        self.output_attn_res_proj = _linear(config.hidden_size, 1)

    def forward(self, total):
        sums = [*self.blocks, total]
        return super().forward(mixture(sums, self.output_attn_res_norm, self.output_attn_res_proj))
