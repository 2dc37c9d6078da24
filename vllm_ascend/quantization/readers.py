"""Which linear layers read the result of each norm and each SwiGLU.

The tables state what a class's `forward` does. So they hold for a subclass that inherits it, and
for no other class. Classes are named and not imported, because a worker needs only a few of them.
A class that is missing here loses nothing but a fusion.
"""

from collections.abc import Callable, Iterator

from torch import nn
from vllm.model_executor.layers.linear import LinearBase

MODELS = "vllm.model_executor.models"
LATENT_LAYER = "vllm_ascend.attention.latent.layer.AscendLatentLayer"
COMPRESSED_LAYER = "vllm_ascend.attention.deepseek_v4.layer.CompressedAttention"
DELTA_LAYER = "vllm_ascend.attention.recurrent.layer.AscendGatedDeltaNet"
KDA_LAYER = "vllm_ascend.attention.recurrent.kda.KdaLayer"
POOLED_LATENT_LAYER = "vllm_ascend.models.glm5_next.attention.GlmSparseAttention"
KIMI = "vllm.models.kimi_k3.xpu.linear"
MINIMAX_M3 = "vllm.models.minimax_m3.nvidia.model"
GATED_MLPS = (
    f"{KIMI}.KimiMLP",
    f"{MODELS}.deepseek_v2.DeepseekV2MLP",
    f"{MODELS}.glm4_moe.Glm4MoeMLP",
    f"{MODELS}.llama.LlamaMLP",
    f"{MODELS}.mistral.MistralMLP",
    f"{MODELS}.qwen3.Qwen3MLP",
    f"{MODELS}.qwen3_moe.Qwen3MoeMLP",
    "vllm.models.deepseek_v4.xpu.model.DeepseekV4MLP",
    "vllm.models.glm5next.common.model.Glm5NextMLP",
)
DENSE_ATTENTION = (
    f"{MODELS}.glm4.Glm4Attention",
    f"{MODELS}.glm4_moe.Glm4MoeAttention",
    f"{MODELS}.llama.LlamaAttention",
    f"{MODELS}.minimax_m2.MiniMaxM2Attention",
    f"{MODELS}.mistral.MistralAttention",
    f"{MODELS}.qwen3.Qwen3Attention",
    f"{MODELS}.qwen3_dflash.DFlashQwen3Attention",
    f"{MODELS}.qwen3_moe.Qwen3MoeAttention",
    f"{MODELS}.qwen3_next.Qwen3NextAttention",
)

# The submodules to which a class hands its hidden states. It does nothing else with them, and
# does not even ask for their shape. A submodule that a layer lacks is passed over.
INPUT_READERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(GATED_MLPS, ("gate_up_proj", "expert_gate")),
    **dict.fromkeys(DENSE_ATTENTION, ("qkv_proj",)),
    f"{MODELS}.deepseek_v2.DeepseekV2MLAAttention": ("mla_attn",),
    f"{KIMI}.KimiMLAAttention": ("mla_attn",),
    LATENT_LAYER: (
        "fused_qkv_a_proj",
        "q_proj",
        "kv_a_proj_with_mqa",
        "g_proj",
        "indexer.wk_weights_proj",
    ),
    "vllm_ascend.models.minimax_m3.layers.SelfAttention": ("qkv_proj", "index_proj"),
    KDA_LAYER: ("in_proj_qkv", "in_proj_gates"),
    DELTA_LAYER: ("in_proj_qkvz", "in_proj_ba"),
}

# Maps a norm or a SwiGLU to all the submodules that get its result.
Pairs = dict[str, tuple[str, ...]]
BEFORE_ATTENTION: Pairs = {"input_layernorm": ("self_attn", "linear_attn")}
BEFORE_MLP: Pairs = {"post_attention_layernorm": ("mlp",)}
DECODER_LAYER = BEFORE_ATTENTION | BEFORE_MLP


def _mistral_layer(layer: nn.Module) -> Pairs:
    """The speech models scale the MLP's input."""
    return DECODER_LAYER if layer.ada_rms_norm_t_cond is None else BEFORE_ATTENTION


def _eagle3_layer(layer: nn.Module) -> Pairs:
    """The first layer joins its normed embeddings to the target's states."""
    return BEFORE_MLP if layer.layer_idx == 0 else DECODER_LAYER


def _qwen3_next_layer(layer: nn.Module) -> Pairs:
    """Under sequence parallelism, the rows are gathered between the norm and attention."""
    return BEFORE_MLP if layer.use_attn_reduce_scatter_for_moe else DECODER_LAYER


def _deepseek_model(model: nn.Module) -> Pairs:
    """A sequence-parallel layer gathers its normed rows, if they reach it already split."""
    pairs: Pairs = {}
    is_split = model.use_sequence_parallel_moe and model.start_layer > 0
    for index in range(model.start_layer, model.end_layer):
        is_sequence_parallel = model.layers[index].use_sequence_parallel_moe
        if not (is_split and is_sequence_parallel):
            pairs[f"layers.{index}.input_layernorm"] = (f"layers.{index}.self_attn",)
        is_split = is_sequence_parallel
    return pairs


def _block_draft(model: nn.Module) -> Pairs:
    """Every layer projects the normed context, unless vLLM has joined their float weights."""
    if getattr(model, "_context_kv_proj", None) is not None:
        return {}
    paths = (f"layers.{index}.self_attn.qkv_proj" for index in range(len(model.layers)))
    return {"hidden_norm": tuple(paths)}


PAIRS: dict[str, Pairs | Callable[[nn.Module], Pairs]] = {
    **dict.fromkeys(GATED_MLPS, {"act_fn": ("down_proj",)}),
    f"{MODELS}.deepseek_mtp.DeepSeekMultiTokenPredictorLayer": {
        "mtp_block.input_layernorm": ("mtp_block.self_attn",)
    },
    f"{MODELS}.deepseek_v2.DeepseekV2DecoderLayer": BEFORE_MLP,
    f"{MODELS}.deepseek_v2.DeepseekV2Model": _deepseek_model,
    f"{MODELS}.glm4.Glm4DecoderLayer": DECODER_LAYER,
    f"{MODELS}.glm4_moe.Glm4MoeDecoderLayer": DECODER_LAYER,
    f"{MODELS}.glm4_moe_lite.Glm4MoeLiteDecoderLayer": DECODER_LAYER,
    f"{MODELS}.llama.LlamaDecoderLayer": DECODER_LAYER,
    f"{MODELS}.llama_eagle3.LlamaDecoderLayer": _eagle3_layer,
    f"{MODELS}.minimax_m2.MiniMaxM2DecoderLayer": BEFORE_ATTENTION,
    f"{MODELS}.mistral.MistralDecoderLayer": _mistral_layer,
    f"{MODELS}.qwen3.Qwen3DecoderLayer": DECODER_LAYER,
    f"{MODELS}.qwen3_dflash.DFlashQwen3DecoderLayer": DECODER_LAYER,
    f"{MODELS}.qwen3_dflash.DFlashQwen3Model": _block_draft,
    f"{MODELS}.qwen3_eagle3.Qwen3Eagle3DecoderLayer": _eagle3_layer,
    f"{MODELS}.qwen3_moe.Qwen3MoeDecoderLayer": DECODER_LAYER,
    f"{MODELS}.qwen3_next.Qwen3NextDecoderLayer": _qwen3_next_layer,
    f"{MINIMAX_M3}.MiniMaxM3DecoderLayer": DECODER_LAYER,
    f"{KIMI}.KimiDecoderLayer": DECODER_LAYER,
    LATENT_LAYER: {"q_a_layernorm": ("q_b_proj", "indexer.wq_b")},
    POOLED_LATENT_LAYER: {"q_a_layernorm": ("q_b_proj", "indexer.wq_b")},
    COMPRESSED_LAYER: {"q_norm": ("wq_b", "indexer.wq_b")},
}


def linear_readers(model: nn.Module) -> Iterator[tuple[nn.Module, list[LinearBase]]]:
    """Each norm or SwiGLU whose result goes to linear layers alone, with those layers."""
    for module in model.modules():
        pairs = PAIRS.get(_owner_of_forward(module), {})
        if callable(pairs):
            pairs = pairs(module)
        for path, reader_paths in pairs.items():
            readers = list(_readers(module, reader_paths))
            linears = [reader for reader in readers if isinstance(reader, LinearBase)]
            if linears and len(linears) == len(readers):
                yield module.get_submodule(path), linears


def _readers(parent: nn.Module, paths: tuple[str, ...]) -> Iterator[nn.Module]:
    """Follows hidden states down through the modules that only hand them on."""
    for path in paths:
        try:
            module = parent.get_submodule(path)
        except AttributeError:
            continue  # This layer was built without it.
        if inner_paths := INPUT_READERS.get(_owner_of_forward(module)):
            yield from _readers(module, inner_paths)
        else:
            yield module


def _owner_of_forward(module: nn.Module) -> str:
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return f"{owner.__module__}.{owner.__qualname__}"
