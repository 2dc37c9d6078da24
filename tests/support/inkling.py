"""A tiny Inkling in the layout of its releases, which transformers reads back as the reference."""

import functools
import json
import re
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    InklingFeatureExtractor,
    InklingForConditionalGeneration,
    InklingImageProcessor,
    InklingProcessor,
    PreTrainedTokenizerFast,
)
from transformers.models.inkling.modeling_inkling import InklingRMSNorm
from vllm.renderers.inkling_encoding import SPECIAL_TOKEN_SPELLINGS

from tests.support import releases
from tests.support.checkpoints import EOS, favour

NUM_MODULES = 8
LOCAL_MODULES = [0, 2, 4, 5, 6, 7]
GLOBAL_LAYERS = 2  # Of the target's four. Two modules are global too.
# Keys are far from 223 tokens on. A block of the convolutions' history has 42 rows.
TEXT = dict(
    model_max_length=32768,
    torch_dtype="bfloat16",
    hidden_size=256,
    num_hidden_layers=4,
    vocab_size=320,
    unpadded_vocab_size=300,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    swa_num_attention_heads=4,
    swa_num_key_value_heads=2,
    swa_head_dim=64,
    d_rel=16,
    rel_extent=96,
    sliding_window_size=40,
    local_layer_ids=[0, 2],
    log_scaling_n_floor=50,
    log_scaling_alpha=0.2,
    sconv_kernel_size=4,
    dense_mlp_idx=1,
    dense_intermediate_size=128,
    intermediate_size=64,
    n_routed_experts=8,
    num_experts_per_tok=3,
    n_shared_experts=2,
    route_scale=2.0,
    logits_mup_width_multiplier=4.0,
)
# The sizes of Inkling-Small.
SMALL = dict(
    model_max_length=1048576,
    hidden_size=4096,
    num_hidden_layers=42,
    vocab_size=201024,
    unpadded_vocab_size=200058,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    swa_num_attention_heads=32,
    swa_num_key_value_heads=8,
    swa_head_dim=128,
    rel_extent=1024,
    sliding_window_size=512,
    local_layer_ids=[index for index in range(42) if index % 6 != 5],
    dense_mlp_idx=2,
    dense_intermediate_size=16384,
    intermediate_size=2048,
    n_routed_experts=256,
    num_experts_per_tok=6,
)


def write_config(folder, chain_norm=False, **text):
    config = dict(
        architectures=["InklingForConditionalGeneration"],
        model_type="inkling_mm_model",
        eos_token_id=EOS,
        text_config=TEXT | text,
        audio_config=dict(decoder_dmodel=256, n_mel_bins=4, mel_vocab_size=4),
        vision_config=dict(decoder_dmodel=256, patch_size=2, n_layers=4),
        mtp_config=dict(
            num_nextn_predict_layers=NUM_MODULES,
            chain_hidden_post_norm=chain_norm,
            local_layer_ids=LOCAL_MODULES,
        ),
    )
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def _tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", *SPECIAL_TOKEN_SPELLINGS])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def _layer_shapes(text, is_window, is_dense):
    hidden, head = text["hidden_size"], text["head_dim"]
    heads, kv_width = text["num_attention_heads"], text["num_key_value_heads"] * head
    extent = text["sliding_window_size" if is_window else "rel_extent"]
    shapes = {
        "attn_norm.weight": (hidden,),
        "mlp_norm.weight": (hidden,),
        "attn.wq_du.weight": (heads * head, hidden),
        "attn.wk_dv.weight": (kv_width, hidden),
        "attn.wv_dv.weight": (kv_width, hidden),
        "attn.wr_du.weight": (heads * text["d_rel"], hidden),
        "attn.wo_ud.weight": (hidden, heads * head),
        "attn.q_norm.weight": (head,),
        "attn.k_norm.weight": (head,),
        "attn.k_sconv.weight": (kv_width, 1, 4),
        "attn.v_sconv.weight": (kv_width, 1, 4),
        "attn.rel_logits_proj.proj": (text["d_rel"], extent),
        "attn_sconv.weight": (hidden, 1, 4),
        "mlp_sconv.weight": (hidden, 1, 4),
    }
    if is_dense:
        width = text["dense_intermediate_size"]
        return shapes | {
            "mlp.w13_dn.weight": (2 * width, hidden),
            "mlp.w2_md.weight": (hidden, width),
            "mlp.global_scale": (1,),
        }
    width = text["intermediate_size"]
    routed, shared = text["n_routed_experts"], text["n_shared_experts"]
    return shapes | {
        "mlp.gate.weight": (routed + shared, hidden),
        "mlp.gate.bias": (routed,),
        "mlp.gate.global_scale": (1,),
        "mlp.experts.w13_weight": (routed, 2 * width, hidden),
        "mlp.experts.w2_weight": (routed, hidden, width),
        "mlp.shared_experts.shared_w13_weight": (shared, 2 * width, hidden),
        "mlp.shared_experts.shared_w2_weight": (shared, hidden, width),
    }


def shapes_of(text, chain_norm=False):
    hidden = text["hidden_size"]
    shapes = {
        "model.llm.embed.weight": (text["vocab_size"], hidden),
        "model.llm.unembed.weight": (text["vocab_size"], hidden),
        "model.llm.embed_norm.weight": (hidden,),
        "model.llm.norm.weight": (hidden,),
        "model.audio.final_norm.weight": (hidden,),
        "model.visual.final_norm.weight": (hidden,),
    }
    for index in range(text["num_hidden_layers"]):
        layer = _layer_shapes(text, index in text["local_layer_ids"], index < text["dense_mlp_idx"])
        shapes |= {f"model.llm.layers.{index}.{name}": shape for name, shape in layer.items()}
    for index in range(NUM_MODULES):
        prefix = f"model.mtp.layers.{index}"
        layer = _layer_shapes(text, index in LOCAL_MODULES, is_dense=True)
        shapes |= {f"{prefix}.transformer_block.{name}": shape for name, shape in layer.items()}
        shapes[f"{prefix}.hidden_norm.weight"] = shapes[f"{prefix}.embed_norm.weight"] = (hidden,)
        shapes[f"{prefix}.input_proj.weight"] = hidden, 2 * hidden
    if chain_norm:
        shapes["model.mtp.chain_norm.weight"] = (hidden,)
    return shapes


def _random_weight(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if name.endswith("q_norm.weight"):  # Sharp attention, so that a wrong key changes the answer.
        return 12 * (1 + 0.2 * noise)
    if name.endswith(("norm.weight", "global_scale")):
        return 1 + 0.2 * noise
    if name.endswith(("proj.proj", "sconv.weight", "gate.bias")):
        return 0.3 * noise
    return noise * shape[-1] ** -0.5


@functools.cache
def write(checkpoints, chain_norm=False, **overrides):
    """Returns the folder. `checkpoints.models` has its reference, whose `draft` is MTP's."""
    path = checkpoints.root / f"inkling-{len(checkpoints.models)}"
    folder = write_config(path, chain_norm, **overrides)
    text = TEXT | overrides
    generator = torch.Generator().manual_seed(1)
    shapes = shapes_of(text, chain_norm)
    weights = {name: _random_weight(name, shape, generator) for name, shape in shapes.items()}
    head = weights["model.llm.unembed.weight"]
    favour(head)
    head *= text["logits_mup_width_multiplier"]
    head[text["unpadded_vocab_size"] :] *= 1000  # These would win, were they scored.
    releases.save(weights, Path(folder, "model.safetensors"))
    processor = InklingProcessor(InklingFeatureExtractor(), InklingImageProcessor(), _tokenizer())
    processor.save_pretrained(folder)  # vLLM reads it even to refuse a picture.
    model = checkpoints.models[folder] = reference_of(folder)
    checkpoints.models[folder, "mtp"] = model.draft.logits
    return folder


def _from_pretrained(folder):
    model, report = InklingForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not [name for name in report["missing_keys"] if ".layers." in name]
    return model.eval().requires_grad_(False)


def reference_of(folder):
    model = _from_pretrained(folder)
    model.draft = Mtp(folder)
    return model


class Mtp(torch.nn.Module):
    """transformers' decoder layers, joined as vLLM's modules are."""

    def __init__(self, folder):
        super().__init__()
        weights = load_file(f"{folder}/model.safetensors")
        text = json.loads(Path(folder, "config.json").read_text())["text_config"]
        # transformers reads the modules' blocks as the layers of a dense model.
        text.update(num_hidden_layers=NUM_MODULES, dense_mlp_idx=NUM_MODULES)
        text.update(local_layer_ids=LOCAL_MODULES, log_scaling_n_floor=None)
        blocks = {
            re.sub(r"mtp(\.layers\.\d+)\.transformer_block", r"llm\1", name): weight
            for name, weight in weights.items()
            if "transformer_block" in name or ".layers." not in name
        }
        with tempfile.TemporaryDirectory() as holder:
            releases.save(blocks, Path(write_config(holder, **text), "model.safetensors"))
            self.blocks = _from_pretrained(holder).model.language_model.layers

        def loaded(module, name):
            module.weight.data = weights[f"model.mtp.{name}.weight"].clone()
            return module.requires_grad_(False)

        def each(name, make):
            names = (f"layers.{index}.{name}" for index in range(NUM_MODULES))
            return torch.nn.ModuleList(loaded(make(), name) for name in names)

        hidden = text["hidden_size"]
        self.hidden_norms = each("hidden_norm", lambda: InklingRMSNorm(hidden))
        self.embed_norms = each("embed_norm", lambda: InklingRMSNorm(hidden))
        self.projections = each("input_proj", lambda: torch.nn.Linear(2 * hidden, hidden, False))
        self.chain_norm = torch.nn.Identity()
        if "model.mtp.chain_norm.weight" in weights:
            self.chain_norm = loaded(InklingRMSNorm(hidden), "chain_norm")

    def logits(self, target, context, drafted, modules=range(NUM_MODULES)):
        """Each module reads the states of the one before, and tokens one further ahead."""
        config, decoder = target.config.text_config, target.model.language_model
        num_rows = len(context) - 1
        states = decoder(torch.tensor([context[:-1]]), use_cache=False).last_hidden_state
        embeddings = decoder.embed_tokens(torch.tensor([[*context, *drafted]]))
        distance = torch.arange(num_rows)[:, None] - torch.arange(num_rows)
        last_states = []
        for ahead, index in enumerate(modules[: len(drafted)], start=1):
            tokens = self.embed_norms[index](embeddings[:, ahead : ahead + num_rows])
            joined = torch.cat([self.hidden_norms[index](states), tokens], dim=-1)
            reach = config.sliding_window_size if index in LOCAL_MODULES else num_rows
            mask = torch.where((distance >= 0) & (distance < reach), 0.0, -torch.inf)
            states = self.blocks[index](self.projections[index](joined), attention_mask=mask)
            states = self.chain_norm(states)
            last_states.append(states[0, -1])
        logits = target.lm_head(torch.stack(last_states) / config.logits_mup_width_multiplier)
        return logits[:, : config.unpadded_vocab_size]


def after_prompts(drafts, prompts):
    """Within a prompt the modules read its own next tokens, and nothing verifies their drafts."""
    return {
        context: draft
        for context, draft in drafts.items()
        if not any(tuple(prompt[: len(context)]) == context for prompt in prompts)
    }


def write_nvfp4(source, folder):
    """Returns the release and its reference. As published, the first routed layer stays whole."""
    folder, plain = Path(folder), Path(f"{folder}-dequantised")
    for target in (folder, plain):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(f"{source}/model.safetensors")
    whole = f"model.llm.layers.{TEXT['dense_mlp_idx']}.mlp.experts"
    matrices, companions = dict(weights), {}
    for name in [name for name in weights if ".experts." in name and not name.startswith(whole)]:
        experts = [releases.MODELOPT.quantise(name, matrix) for matrix in weights[name]]
        saved, values = zip(*experts, strict=True)
        companions[f"{name}.original_shape"] = torch.tensor(weights[name].shape)
        companions[f"{name}.input_amax"] = torch.ones(1)
        companions[f"{name}.scale"] = torch.stack([each["weight_scale"] for each in saved])
        companions[f"{name}.scale2"] = torch.stack([each["weight_scale_2"] for each in saved])
        matrices[name] = torch.stack([each["weight"] for each in saved])
        weights[name] = torch.stack(values)
    releases.save(matrices, folder / "model-0.safetensors")
    releases.save(companions, folder / "model-1.safetensors")
    releases.save(weights, plain / "model.safetensors")
    mark_as_nvfp4(folder, whole)
    return str(folder), reference_of(plain)


def mark_as_nvfp4(folder, whole_experts):
    settings = dict(
        quant_algo="NVFP4",
        group_size=16,
        exclude_modules=["model.llm.unembed", whole_experts, "model.llm.layers.3.mlp.gate"],
        modelopt_quant_config={},
    )
    Path(folder, "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
