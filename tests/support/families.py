"""Tiny models of each family, under the options that its configuration class offers."""

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.checkpoints import WINDOW


class Rope(dict):
    __hash__ = object.__hash__  # Checkpoints caches by its arguments.


class Layers(list):
    __hash__ = object.__hash__


def rope(kind, **options):
    return {"rope_parameters": Rope(rope_type=kind, rope_theta=1e4, **options)}


def longrope(original, share=1.0, **options):
    """Phi-3's class takes the head size from the hidden size, whatever head_dim says."""
    steps = range(int(32 * share))
    return dict(
        num_attention_heads=2,
        num_key_value_heads=1,
        original_max_position_embeddings=original,
    ) | rope(
        "longrope",
        short_factor=[1 + step / 32 for step in steps],
        long_factor=[2.0 + step for step in steps],
        original_max_position_embeddings=original,
        partial_rotary_factor=share,
        **options,
    )


TIED = dict(tie_word_embeddings=True, rms_norm_eps=1e-4)
WINDOWS = dict(use_sliding_window=True, sliding_window=WINDOW)
MIXED = WINDOWS | dict(max_window_layers=1)
GELU = dict(hidden_act="gelu")
BIAS = dict(attention_bias=True)
STRETCHED = dict(factor=8.0, original_max_position_embeddings=64)
YARN = rope("yarn", **STRETCHED)
TUNED_YARN = rope(
    "yarn", **STRETCHED, beta_fast=8, beta_slow=2, attention_factor=1.3, truncate=False
)
LLAMA3 = rope("llama3", **STRETCHED, low_freq_factor=1.0, high_freq_factor=4.0)
LINEAR, DYNAMIC = rope("linear", factor=4.0), rope("dynamic", factor=4.0)
HALF_ROTARY = rope("default", partial_rotary_factor=0.5)
PROPORTIONAL = rope("proportional", partial_rotary_factor=0.5, factor=2.0)

# A case is transformers' model_type and its options. Each line here is a test: test_families.py
# serves the case under graphs and beside a draft, and compares it with transformers. A case may set
# many options, since an error in any of them shows.
SERVED = {
    "qwen2": ("qwen2", MIXED | TIED | YARN),
    "mistral": ("mistral", LINEAR),
    "glm4": ("glm4", {}),
    "phi3": ("phi3", TIED | longrope(512, share=0.75)),
    "qwen2-plain": ("qwen2", {}),
    "mistral-full": ("mistral", dict(sliding_window=None) | TIED | TUNED_YARN),
    "glm4-whole": (
        "glm4",
        dict(attention_bias=False) | TIED | rope("default", partial_rotary_factor=1.0),
    ),
    "phi3-plain": ("phi3", dict(num_key_value_heads=4)),
}
# These are compared too, but eagerly and without a draft.
MORE_OPTIONS = {
    "mistral-window": ("mistral", dict(sliding_window=WINDOW)),
    "phi3-window": ("phi3", dict(sliding_window=WINDOW)),
    "qwen2-windows": ("qwen2", WINDOWS | dict(max_window_layers=0) | DYNAMIC),
    "glm4-yarn": ("glm4", rope("yarn", **STRETCHED, mscale=1.0, mscale_all_dim=0.5)),
    "llama-biases": ("llama", BIAS | dict(mlp_bias=True, pretraining_tp=2) | TIED | LLAMA3),
    "llama-proportional": ("llama", PROPORTIONAL),
    "llama-longrope": ("llama", longrope(512)),
    "qwen3-windows": ("qwen3", WINDOWS | dict(max_window_layers=0) | TIED | YARN),
    "qwen3-unused-window": ("qwen3", WINDOWS | LLAMA3),
    "moe-dense-layers": (
        "qwen3_moe",
        dict(mlp_only_layers=Layers([0]), norm_topk_prob=False) | YARN,
    ),
    "moe-sparse-step": ("qwen3_moe", dict(decoder_sparse_step=2) | WINDOWS | TIED),
}
# vLLM's own model is refused for these, with these words, and its Transformers backend serves them.
REFUSED = {
    "qwen3": (
        MIXED | BIAS | GELU | HALF_ROTARY,
        ["max_window_layers", "attention_bias", "hidden_act gelu", "partial_rotary_factor"],
    ),
    "qwen3_moe": (BIAS, ["attention_bias"]),
    "llama": (
        GELU | rope("yarn", factor=None, original_max_position_embeddings=64),
        ["hidden_act gelu", "yarn without a factor"],
    ),
    "mistral": (GELU | HALF_ROTARY, ["hidden_act gelu", "partial_rotary_factor"]),
    "qwen2": (GELU | HALF_ROTARY, ["hidden_act gelu", "partial_rotary_factor"]),
    "glm4": (GELU, ["hidden_act gelu"]),
    "phi3": (
        longrope(512, factor=2.0, attention_factor=1.5, short_mscale=1.1),
        ["longrope's factor", "attention_factor", "short_mscale"],
    ),
}


def case_of(architecture):
    """The model_type and the options of the first case that has this architecture."""
    for kind, options in (SERVED | MORE_OPTIONS).values():
        if MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind] == architecture:
            return kind, options
    raise LookupError(f"{architecture} has no test. Add a line for it to SERVED in {__file__}.")


def write(checkpoints, kind, options):
    return checkpoints.target(kind, pad_token_id=None, **options)
