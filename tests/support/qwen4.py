"""A tiny Qwen4 with MTP, whose indexer keeps 8 groups and whose n-gram table has shards."""

import copy
import functools
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

from tests.support import hybrids, latent, media, quantised
from tests.support.checkpoints import EXPERTS, SHAPE, byte_tokenizer, favour

LINEAR, SPARSE = hybrids.LINEAR, "indexed_attention"
INDEX_SIZE = 128
TEXT = {key: value for key, value in SHAPE.items() if key != "intermediate_size"} | EXPERTS
TEXT |= dict(
    num_hidden_layers=3,
    layer_types=[LINEAR, SPARSE, LINEAR],
    num_attention_heads=6,  # Three for each KV head, which the operator needs padded.
    head_dim=256,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    output_gate_type="sigmoid",
    shared_expert_intermediate_size=64,
    hc_lowrank=24,
    indexer_n_heads=4,
    indexer_kv_heads=1,
    indexer_head_dim=INDEX_SIZE,
    indexer_compress_ratio=4,
    indexer_budget=32,
    ple_layer_ids=[1],
    ple_embed_dim=4 * 96,
    heads_per_ngram=2,
    ngram_vocab_size_base=300,
    split_ngram_parts=5,
    mtp_num_hidden_layers=1,
    mamba_ssm_dtype="float32",
)
FLASH_NEXT = dict(
    vocab_size=248320,
    hidden_size=2560,
    num_hidden_layers=48,
    layer_types=[LINEAR, LINEAR, LINEAR, SPARSE] * 12,
    num_attention_heads=24,
    linear_num_key_heads=16,
    linear_num_value_heads=48,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    num_experts=512,
    num_experts_per_tok=10,
    moe_intermediate_size=640,
    shared_expert_intermediate_size=640,
    hc_lowrank=320,
    indexer_budget=2048,
    ple_layer_ids=[2],
    ple_embed_dim=2560,
    heads_per_ngram=8,
    ngram_vocab_size_base=20_000_000,
    split_ngram_parts=128,
    max_position_embeddings=262144,
)
# By vLLM's ROCm kernels for it. They do not give the table's rows, so those are a guess.
QWEN4_35B = FLASH_NEXT | dict(
    hidden_size=2048,
    num_hidden_layers=40,
    layer_types=[LINEAR, LINEAR, LINEAR, SPARSE] * 10,
    num_attention_heads=16,
    linear_num_value_heads=32,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
    hc_lowrank=256,
    ple_embed_dim=2048,
    ngram_vocab_size_base=5_000_000,
    max_position_embeddings=1048576,
)
# What is quantised in a conversion. No recipe is published, so the indexer is too.
RECIPE = {r"\.experts\.": "W4A8_DYNAMIC", r"self_attn.*_proj|shared_expert\.": "W8A8_DYNAMIC"}


@functools.cache
def write(checkpoints, has_tower=True, rope=(), **overrides):
    """MTP's reference is `models[folder, "mtp"]`."""
    folder = str(checkpoints.root / f"qwen4-{len(checkpoints.models)}")
    text = TEXT | dict(rope_parameters=media.MROPE | hybrids.ROPE | dict(rope)) | overrides
    text |= {key: list(value) for key, value in text.items() if isinstance(value, tuple)}
    if has_tower:
        config = transformers.Qwen4ExpConfig(
            text_config=text,
            vision_config=media.TOWER | dict(deepstack_visual_indexes=[]),
            **media.TOKEN_IDS,
        )
        model = transformers.Qwen4ExpForConditionalGeneration(config)
        media.save_processor(folder)
    else:
        model = transformers.Qwen4ExpForCausalLM(transformers.Qwen4ExpTextConfig(**text))
        byte_tokenizer().save_pretrained(folder)
    favour(_randomize(model, seed=1).lm_head.weight)
    model.save_pretrained(folder)
    checkpoints.models[folder] = model
    checkpoints.models[folder, "mtp"] = Mtp(model).added_to(folder)
    return folder


def write_config(folder, architecture="Qwen4ExpForConditionalGeneration", **overrides):
    """With transformers' default tower, which is Qwen3.5's, and without weights."""
    text = TEXT | dict(rope_parameters=media.MROPE | hybrids.ROPE) | overrides
    config = transformers.Qwen4ExpConfig(
        text_config=text,
        vision_config=dict(out_hidden_size=text["hidden_size"], deepstack_visual_indexes=[]),
        architectures=[architecture],
        dtype="bfloat16",
        **media.TOKEN_IDS,
    )
    config.save_pretrained(folder)
    media.save_processor(folder, patch_size=16, most_tokens=(16384, 16384))
    return config


def _randomize(model, seed):
    for name, weight in hybrids.randomize_hybrid(model, seed).named_parameters():
        if "index_qk_proj" in name:
            # Two opposite heads keep every score above zero, where groups would otherwise tie.
            weight[INDEX_SIZE : 2 * INDEX_SIZE] = -weight[:INDEX_SIZE]
        elif "ngram_embedding" in name:
            weight.copy_((32 * weight).round().clamp(-8, 8) / 8)  # Exact in FP8 and in int8.
    return model


def _rewrite_table(folder, shard_tensors, table_tensors=()):
    """Replaces each shard by `shard_tensors(weight)`. Returns the shards' names."""
    shards = []
    for file in Path(folder).glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name in [name for name in tensors if ".ngram_embedding.shard_" in name]:
            shard = name.removesuffix(".weight")
            shards.append(shard)
            for part, tensor in shard_tensors(tensors[name].float()).items():
                tensors[f"{shard}.{part}"] = tensor
            for part, tensor in table_tensors:
                tensors[f"{shard.rpartition('.')[0]}.{part}"] = tensor
        save_file(tensors, file)
    return shards


def with_fp8_table(folder):
    def codes(weight):
        return {"weight": (8 * weight).to(torch.float8_e4m3fn)}

    assert _rewrite_table(folder, codes, [("weight_scale", torch.tensor([1 / 8]))])


def with_int8_table(folder):
    """As ModelSlim saves one, by the official plugin's loader. Each 32 columns have a scale."""

    def codes(weight):
        generator = torch.Generator().manual_seed(0)
        scale = 0.5 ** torch.randint(
            3, 7, (len(weight), weight.shape[1] // 32), generator=generator
        )
        return {"weight": (weight / scale.repeat_interleave(32, 1)).to(torch.int8), "scale": scale}

    path = Path(folder, quantised.DESCRIPTION)
    described = json.loads(path.read_text())
    for shard in _rewrite_table(folder, codes):
        del described[f"{shard}.weight"]
        described[f"{shard}.quant_type"] = "INT8_SYM"
    path.write_text(json.dumps(described))


def mark_as_c8(folder):
    """What the official plugin reads from a conversion for an int8 cache."""
    weights = Path(folder, "quant_model_weights.safetensors")
    saved = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    added = {"fa_quant_type": "FAKQuant"}
    for name in [name for name in saved if name.endswith(".self_attn.v_proj.weight")]:
        layer, channels = name.removesuffix(".v_proj.weight"), len(saved[name])
        added[f"{layer}.quant_type"] = "QK_INT8_DYNAMIC_V_INT8_PER_CHANNEL"
        added[f"{layer}.indexer.quant_type"] = "QK_INT8_DYNAMIC"
        saved[f"{layer}.fa_v.scale"] = torch.full((channels,), 0.02)
        saved[f"{layer}.fa_v.offset"] = torch.zeros(channels, dtype=torch.int8)
        added |= dict.fromkeys([f"{layer}.fa_v.scale", f"{layer}.fa_v.offset"], "FAQuant")
    save_file(saved, weights)
    latent.add_to_description(folder, added)


def edit_text_config(folder, **changes):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    config["text_config"] |= changes
    path.write_text(json.dumps(config))


def name_as_qwen4(folder):
    """Qwen4's config.json differs from Flash-Next's in these names."""
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    config.update(model_type="qwen4_moe", architectures=["Qwen4MoeForConditionalGeneration"])
    config["text_config"]["model_type"] = "qwen4_moe_text"
    config["vision_config"]["model_type"] = "qwen4_moe_vision"
    path.write_text(json.dumps(config))


def keeping(model, budget):
    """A copy whose indexers keep so many tokens."""
    model = copy.deepcopy(model)
    for indexer in model.modules():
        if isinstance(indexer, modeling.Qwen4ExpTextQSAIndexer):
            indexer.token_budget = budget
    return model


def final_streams(decoder, run):
    """Returns the streams before a decoder's last mixer, and what `run` returns."""
    seen = []
    with decoder.hyper_connection_mixer.register_forward_pre_hook(lambda _, x: seen.extend(x)):
        result = run()
    return seen[0], result


class Mtp(torch.nn.Module):
    """transformers ignores these weights, so its decoder runs the layer on streams that we form."""

    def __init__(self, target):
        super().__init__()
        config = copy.deepcopy(target.config.get_text_config())
        config.update(dict(num_hidden_layers=1, layer_types=[SPARSE], ple_layer_ids=[]))
        self.decoder = modeling.Qwen4ExpTextModel(config)
        size = config.hidden_size
        self.pre_fc_norm_embedding = modeling.Qwen4ExpTextRMSNorm(size)
        self.pre_fc_norm_hidden = modeling.Qwen4ExpTextRMSNorm(config.hc_count * size)
        self.fc_embedding = torch.nn.Linear(size, size, bias=False)
        self.fc_hidden = torch.nn.Linear(size, size, bias=False)
        _randomize(self, seed=7)

    added_to = hybrids.Mtp.added_to

    def step(self, embeddings, streams, positions=None):
        """Returns the last token's streams, and their mixture."""
        size = embeddings.shape[-1]
        embeddings = self.fc_embedding(self.pre_fc_norm_embedding(embeddings))
        streams = self.fc_hidden(self.pre_fc_norm_hidden(streams).unflatten(-1, (-1, size)))
        streams = (streams + embeddings[..., None, :]).flatten(-2)
        run = functools.partial(self.decoder, inputs_embeds=embeddings, position_ids=positions)
        with self.decoder.layers[0].register_forward_pre_hook(lambda _, x: (streams, *x[1:])):
            streams, output = final_streams(self.decoder, run)
        return streams[:, -1:], output.last_hidden_state[:, -1:]

    def logits(self, target, context, drafted):
        """A draft for worst_draft_error. `target` may be a `Scene`, which has images in view."""
        decoder = getattr(target.model, "language_model", target.model)
        streams, _ = final_streams(decoder, lambda: target(torch.tensor([context[:-1]])))
        tokens = context[1:]
        steps = []
        for token in drafted:
            ids = torch.tensor([tokens])
            embeddings, positions = self._inputs(target, context, ids)
            last_streams, last = self.step(embeddings, streams, positions)
            steps.append(target.lm_head(last)[0, 0])
            streams = torch.cat([streams, last_streams], dim=1)
            tokens = [*tokens, token]
        return torch.stack(steps)

    def _inputs(self, target, context, ids):
        """A row has the position of the token before its own."""
        embeddings = target.get_input_embeddings()(ids)
        if not isinstance(target, media.Scene):
            return embeddings, None
        return embeddings, target.positions(torch.tensor([[context[0], *ids[0, :-1]]]))
