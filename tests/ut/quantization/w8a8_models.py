"""A tiny W8A8 checkpoint of each listed family, beside each kind of draft."""

import json
from pathlib import Path

from tests.support import deepseek_v4, hybrids, latent, media, quantised, routed
from tests.support.quantised import DYNAMIC, STATIC

MTP = {"method": "mtp", "num_speculative_tokens": 1}
# A model with an int8 kv_b_proj cannot be built on the meta device. No norm is fused with it.
EVERY_PROJECTION = {
    "kv_b_proj": "FLOAT",
    r"(self_attn|mlp|block_sparse_moe\.experts)\..*(_proj|_mqa|w\d)$": DYNAMIC,
}


def dense(kind, types=quantised.ALL_DYNAMIC):
    def write(checkpoints):
        source = checkpoints.target(kind, pad_token_id=None)
        return quantised.modelslim(checkpoints, source, types), None

    return write


def qwen3_with(draft, architecture=None, parts="self_attn|mlp"):
    def write(checkpoints):
        source = checkpoints.target()
        speculation = checkpoints.speculation(draft, source)
        types = {rf"({parts})\.\w+_proj$": DYNAMIC}
        speculation["model"] = quantised.modelslim(checkpoints, speculation["model"], types)
        if architecture:
            path = Path(speculation["model"], "config.json")
            changes = {"architectures": [architecture]}
            path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return quantised.modelslim(checkpoints, source), speculation

    return write


def family(module, case, types, speculation=None):
    def write(checkpoints):
        source = module.write(checkpoints, case)
        return quantised.modelslim(checkpoints, source, types), speculation and dict(speculation)

    return write


def v4_with(draft):
    def write(checkpoints):
        target = deepseek_v4.write_w8a8(checkpoints, deepseek_v4.write(checkpoints, draft), draft)
        return target, deepseek_v4.speculation(draft)

    return write


HYBRID = {r"(self_attn|mlp)\..*_proj$|in_proj_(qkvz?|z)$|out_proj$": DYNAMIC}
# Each returns the target's folder and a speculative_config.
MODELS = {
    "qwen3, dflash": qwen3_with("dflash"),
    "deepseek-v3, mtp": family(latent, "v3", latent.RECIPE, MTP),
    "deepseek-v4, mtp": v4_with("mtp"),
    "qwen3.5-moe, mtp": family(hybrids, "qwen3_5_moe", HYBRID, MTP),
    "qwen3, eagle3": qwen3_with("eagle3"),
    "glm-4.5, mtp": family(routed, "glm", EVERY_PROJECTION, MTP),
    "glm-5, mtp": family(latent, "glm-5", latent.GLM_RECIPE, MTP),
    "glm-5 with shared indexers": family(latent, "glm-5-shared", latent.GLM_RECIPE),
    "deepseek-v4, dspark": v4_with("dspark"),
    "qwen3, dflash2": qwen3_with("dflash2"),
    "qwen3, dspark": qwen3_with("dspark"),
    "qwen3-moe": dense("qwen3_moe", {"self_attn": STATIC, "experts": DYNAMIC}),
    "glm-4": dense("glm4"),
    "mistral": dense("mistral"),
    "minimax-m2": family(routed, "minimax", routed.RECIPES["minimax"]),
    "deepseek-v2-lite": family(latent, "v2-lite", EVERY_PROJECTION),
    "deepseek-v3.2, mtp": family(latent, "v3.2", latent.RECIPE, MTP),
    "glm-4.7-flash, mtp": family(latent, "glm-flash", EVERY_PROJECTION, MTP),
    "qwen3.5, mtp": family(hybrids, "qwen3_5", HYBRID | {"in_proj_[ab]$": DYNAMIC}, MTP),
    "qwen3-next, mtp": family(hybrids, "qwen3_next", HYBRID, MTP),
    "qwen3-vl": family(media, "qwen3_vl", EVERY_PROJECTION),
    "qwen3-vl-moe": family(media, "qwen3_vl_moe", EVERY_PROJECTION),
    "qwen3, eagle3 of qwen3": qwen3_with("eagle3", "Eagle3Qwen3ForCausalLM", "mlp"),
    "llama": dense("llama", {"down_proj": DYNAMIC, "_proj": STATIC}),
    "qwen2": dense("qwen2"),
    "phi-3": dense("phi3"),
}
