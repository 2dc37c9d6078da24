"""The families of models that are compared with transformers, and the drafts that serve them.

A decoder without a row is still served if its layers need nothing unsupported, with a note that it
is unverified. vLLM imports this file early in every process, so classes appear only by name:
".file:Class" is one of this package, and any other name is a full one.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig


@dataclass(frozen=True)
class OwnDraft:
    """A draft whose weights lie in its target's checkpoint."""

    architecture: str  # The name that the draft's configuration has once vLLM has derived it.
    model_class: str


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    architecture: str  # As config.json names it.
    model_class: str | None = None  # Without one, vLLM chooses the class.
    mtp: OwnDraft | None = None
    dspark: OwnDraft | None = None
    # A `Tower`, if images and video are served. Any other multimodal model needs
    # --language-model-only.
    tower: str | None = None
    # transformers obeys its partial_rotary_factor. For the other families it rotates whole heads
    # whatever the setting says, and vLLM does not.
    has_partial_rotary: bool = False
    # vLLM's model gives attention's output no bias, even where config.json sets attention_bias.
    drops_output_bias: bool = False
    # vLLM's model gives all layers one window, even where config.json gives it to only some.
    has_one_window: bool = False
    # vLLM's model applies its last norm only on the way to logits, so a pooler would miss it.
    defers_last_norm: bool = False
    # The values of hidden_act that vLLM's model computes as the publisher's does.
    activations: tuple[str, ...] = ("silu",)


_DEEPSEEK_V32_MTP = OwnDraft("DeepseekV32MTPModel", ".latent_mtp:AscendDeepSeekMtp")
_QWEN4_MTP = OwnDraft("Qwen4ExpMTP", ".qwen4.mtp:AscendQwen4Mtp")

_ROWS = (
    Family(
        name="Qwen3",
        architecture="Qwen3ForCausalLM",
        drops_output_bias=True,
        has_one_window=True,
    ),
    Family(
        name="Qwen3-MoE",
        architecture="Qwen3MoeForCausalLM",
        model_class=".sharded_logits:AscendQwen3Moe",
        drops_output_bias=True,
        has_one_window=True,
    ),
    Family(
        name="Qwen3-Next",
        architecture="Qwen3NextForCausalLM",
        mtp=OwnDraft("Qwen3NextMTP", ".mtp:AscendQwen3NextMtp"),
        has_partial_rotary=True,
    ),
    # vLLM gives Qwen2, Llama and Phi-3 to its Transformers backend, which would miss our rotary
    # kernel and the fused residual add. `--model-impl transformers` still selects that backend.
    Family(
        name="Qwen2",
        architecture="Qwen2ForCausalLM",
        model_class=".llama_like:AscendQwen2",
    ),
    Family(
        name="Llama",
        architecture="LlamaForCausalLM",
        model_class="vllm.model_executor.models.llama:LlamaForCausalLM",
    ),
    Family(name="Mistral", architecture="MistralForCausalLM"),
    Family(
        name="GLM-4",
        architecture="Glm4ForCausalLM",
        model_class=".llama_like:AscendGlm4",
        has_partial_rotary=True,
    ),
    Family(
        name="Phi-3",
        architecture="Phi3ForCausalLM",
        model_class=".llama_like:AscendPhi3",
        has_partial_rotary=True,
    ),
    Family(
        name="GLM-4.5, 4.6 and 4.7",
        architecture="Glm4MoeForCausalLM",
        model_class=".sharded_logits:AscendGlm4Moe",
        mtp=OwnDraft("Glm4MoeMTPModel", ".mtp:AscendGlm4MoeMtp"),
        has_partial_rotary=True,
    ),
    Family(
        name="MiniMax-M2",
        architecture="MiniMaxM2ForCausalLM",
        model_class=".minimax:AscendMiniMaxM2",
        has_partial_rotary=True,
    ),
    Family(
        name="MiniMax-M3 and M3.1",
        architecture="MiniMaxM3SparseForConditionalGeneration",
        model_class=".minimax_m3.target:AscendMiniMaxM3",
        tower=".minimax_m3.tower:MiniMaxTower",
        has_partial_rotary=True,
    ),
    Family(
        name="MiniMax-M3's text model",
        architecture="MiniMaxM3SparseForCausalLM",
        model_class=".minimax_m3.target:AscendMiniMaxM3Text",
        has_partial_rotary=True,
    ),
    Family(
        name="DeepSeek-V2",
        architecture="DeepseekV2ForCausalLM",
        model_class=".deepseek:AscendDeepSeek",
    ),
    Family(
        name="DeepSeek-V3, R1, Kimi-K2",
        architecture="DeepseekV3ForCausalLM",
        model_class=".deepseek:AscendDeepSeek",
        mtp=OwnDraft("DeepSeekMTPModel", ".latent_mtp:AscendDeepSeekMtp"),
    ),
    Family(
        name="Kimi-K2.5 and K2.6",
        architecture="KimiK25ForConditionalGeneration",
        model_class=".kimi.vision:AscendKimiK25",
        tower=".kimi.tower:MoonVitTower",
    ),
    Family(
        name="Kimi-Linear",
        architecture="KimiLinearForCausalLM",
        model_class=".kimi.target:AscendKimiLinear",
        defers_last_norm=True,
        activations=("silu", "situ"),
    ),
    Family(
        name="Kimi-K3",
        architecture="KimiK3ForConditionalGeneration",
        model_class=".kimi.target:AscendKimiK3",
        defers_last_norm=True,
        tower=".kimi.tower:MoonVitTower",
        activations=("silu", "situ"),
    ),
    Family(
        name="DeepSeek-V3.2",
        architecture="DeepseekV32ForCausalLM",
        model_class=".deepseek:AscendDeepSeek",
        mtp=_DEEPSEEK_V32_MTP,
    ),
    Family(
        name="DeepSeek-V4",
        architecture="DeepseekV4ForCausalLM",
        model_class=".deepseek_v4:AscendDeepSeekV4",
        mtp=OwnDraft("DeepSeekV4MTPModel", ".deepseek_v4:AscendDeepSeekV4Mtp"),
        dspark=OwnDraft("DSparkDraftModel", ".deepseek_v4:AscendDeepSeekV4DSpark"),
        has_partial_rotary=True,
    ),
    Family(
        name="GLM-4.7-Flash",
        architecture="Glm4MoeLiteForCausalLM",
        model_class=".glm_flash:AscendGlm4MoeLite",
        mtp=OwnDraft("Glm4MoeLiteMTPModel", ".latent_mtp:AscendGlm4MoeLiteMtp"),
    ),
    Family(
        name="GLM-5",
        architecture="GlmMoeDsaForCausalLM",
        model_class=".deepseek:AscendDeepSeek",
        mtp=_DEEPSEEK_V32_MTP,
    ),
    Family(
        name="GLM-5.3-Flash",
        architecture="Glm5NextForConditionalGeneration",
        model_class=".glm5_next.target:AscendGlm5Next",
        mtp=OwnDraft("Glm5NextMTPModel", ".glm5_next.mtp:AscendGlm5NextMtp"),
        tower=".glm5_next.tower:GlmTower",
    ),
    Family(
        name="Inkling-Small",
        architecture="InklingForConditionalGeneration",
        model_class=".inkling.target:AscendInkling",
        mtp=OwnDraft("InklingMTPModel", ".inkling.mtp:AscendInklingMtp"),
    ),
    Family(
        name="Qwen3-VL",
        architecture="Qwen3VLForConditionalGeneration",
        model_class=".qwen3_vl:AscendQwen3VL",
        tower=".qwen_tower:QwenTower",
    ),
    Family(
        name="Qwen3-VL-MoE",
        architecture="Qwen3VLMoeForConditionalGeneration",
        model_class=".qwen3_vl:AscendQwen3VLMoe",
        tower=".qwen_tower:QwenTower",
    ),
    Family(
        name="Qwen3.5",
        architecture="Qwen3_5ForConditionalGeneration",
        mtp=OwnDraft("Qwen3_5MTP", ".mtp:AscendQwen3_5Mtp"),
        tower=".qwen_tower:QwenTower",
        has_partial_rotary=True,
    ),
    Family(
        name="Qwen3.5-MoE",
        architecture="Qwen3_5MoeForConditionalGeneration",
        mtp=OwnDraft("Qwen3_5MoeMTP", ".mtp:AscendQwen3_5MoeMtp"),
        tower=".qwen_tower:QwenTower",
        has_partial_rotary=True,
    ),
    Family(
        name="Qwen3.8-Flash-Next",
        architecture="Qwen4ExpForConditionalGeneration",
        model_class=".qwen4.target:AscendQwen4",
        mtp=_QWEN4_MTP,
        tower=".qwen_tower:QwenTower",
        has_partial_rotary=True,
    ),
    Family(
        name="Qwen4",
        architecture="Qwen4MoeForConditionalGeneration",
        model_class=".qwen4.target:AscendQwen4",
        mtp=_QWEN4_MTP,
        tower=".qwen_tower:QwenTower",
        has_partial_rotary=True,
    ),
    Family(
        name="Qwen4's text model",
        architecture="Qwen4ExpForCausalLM",
        model_class=".qwen4.target:AscendQwen4Text",
        mtp=_QWEN4_MTP,
        has_partial_rotary=True,
    ),
)
FAMILIES = {family.architecture: family for family in _ROWS}
MTP_ARCHITECTURES = {family.mtp.architecture for family in _ROWS if family.mtp}

# No setting makes these work. Each reason completes "... is not supported on Ascend: ".
REFUSED = {
    "DeepseekV41ForCausalLM": (
        "its later indexers choose among an earlier one's candidates, and torch_npu's indexer "
        "neither takes candidates nor returns scores"
    ),
}

# These drafts are trained apart from their targets, and so belong to no family. Each class names
# its proposer, which is how the stock "method" selects ours.
DRAFTS = {
    "DFlashDraftModel": ".drafts:AscendDFlashDraft",
    "DFlash2DraftModel": ".drafts:AscendDFlash2Draft",
    "Qwen3DSparkModel": ".drafts:AscendDSparkDraft",
    "DSparkMiniMaxDraftModel": ".minimax_m3.draft:AscendMiniMaxDSpark",
    "Eagle3LlamaForCausalLM": ".drafts:AscendLlamaEagle3Draft",
    "Eagle3Qwen3ForCausalLM": ".drafts:AscendQwen3Eagle3Draft",
    "Eagle3DeepseekV2ForCausalLM": ".drafts:AscendLatentEagle3Draft",
}


def family_of(model: "ModelConfig") -> Family | None:
    """vLLM builds a Qwen3ForSequenceClassification or a Qwen3Model from Qwen3ForCausalLM."""
    return FAMILIES.get(model.registry._normalize_arch(model.architecture, model))


def model_classes() -> dict[str, str]:
    """The full name of the class for each architecture where we replace vLLM's choice."""
    classes = dict(DRAFTS)
    for family in FAMILIES.values():
        if family.model_class:
            classes[family.architecture] = family.model_class
        for draft in (family.mtp, family.dspark):
            if draft:
                classes[draft.architecture] = draft.model_class
    return {
        architecture: f"{__package__}{name}" if name.startswith(".") else name
        for architecture, name in classes.items()
    }
