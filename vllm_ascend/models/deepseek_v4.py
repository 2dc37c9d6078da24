"""DeepSeek-V4, with the MTP layer or the DSpark draft that its checkpoint holds under `mtp.`."""

import re
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.models.interfaces import SpeculativeDraftModel
from vllm.model_executor.models.utils import WeightsMapper, is_pp_missing_parameter
from vllm.models.deepseek_v4.xpu import model as portable_model
from vllm.models.deepseek_v4.xpu.dspark import DSparkDeepseekV4ForCausalLM
from vllm.models.deepseek_v4.xpu.model import DeepseekV4ForCausalLM, DeepseekV4Model, DeepseekV4MoE
from vllm.models.deepseek_v4.xpu.mtp import DeepSeekV4MTP

from vllm_ascend.attention.deepseek_v4.layer import CompressedAttention
from vllm_ascend.checkpoints import Weights, description
from vllm_ascend.models.mtp import AscendMtp
from vllm_ascend.models.sharded_logits import ShardedLogits
from vllm_ascend.ops import hyper_connections  # noqa: F401
from vllm_ascend.ops.moe.balance_weights import balanced_moe
from vllm_ascend.spec_decode.configs import AscendDSparkConfig
from vllm_ascend.spec_decode.options import model_draft_tokens

logger = init_logger(f"vllm.{__name__}")
# The indexer's matrices follow the compressor's two, in one fused projection.
INDEXER_PARTS = ("compressor.wkv.weight", "compressor.wgate.weight", "weights_proj.weight")
# These turn a description's names into those by which vLLM's layers ask for their quantisation.
RENAMED = {
    r"(?<=\.experts\.0\.)w1\b": "gate_proj",
    r"(?<=\.experts\.0\.)w3\b": "up_proj",
    r"(\.experts\.0|\.shared_experts)\.w2\b": r"\1.down_proj",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
    r"^mtp\.0\.(?=main_)": "model.",
    r"^layers\.": "model.layers.",
}


def _description_mapper(num_layers: int) -> WeightsMapper:
    def draft_layer(match: re.Match[str]) -> str:
        """vLLM numbers a draft's layers after the target's."""
        return f"model.layers.{num_layers + int(match[1])}"

    # vLLM declares strings, but hands each to `re.sub`, which also takes a function.
    renamed: dict[str, Any] = RENAMED | {r"^mtp\.(\d+)": draft_layer}
    return WeightsMapper(orig_to_new_regex={re.compile(old): new for old, new in renamed.items()})


class _AscendV4(torch.nn.Module):
    """A mixin that goes before vLLM's class, for the target and for each draft."""

    packed_modules_mapping = DeepseekV4ForCausalLM.packed_modules_mapping

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        # vLLM's decoder layer names its attention class, and no registry stands between.
        portable_model.DeepseekV4XPUAttention = CompressedAttention  # type: ignore[misc]
        portable_model.FusedMoEFactory = balanced_moe  # type: ignore[assignment]
        if getattr(vllm_config.model_config.hf_config, "use_index_cache", False):
            logger.warning_once("use_index_cache is ignored: each layer runs its own indexer.")
        if vllm_config.quant_config is not None:
            num_layers = vllm_config.model_config.get_total_num_hidden_layers()
            vllm_config.quant_config.apply_vllm_mapper(_description_mapper(num_layers))
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.model.topk_indices_buffer = None
        for layer in self.modules():
            if isinstance(layer, DeepseekV4MoE):
                layer.gate.out_dtype = None  # The routing kernel widens the logits itself.


class _Decoder(DeepseekV4Model):
    # It has nothing to pass on: `CompressedKind` keeps the layers that DSpark reads in one stage.
    supports_aux_hidden_states_over_pp = True


class AscendDeepSeekV4(_AscendV4, DeepseekV4ForCausalLM, ShardedLogits):
    model_cls = _Decoder
    requires_raw_input_tokens = True  # Any stage may have layers that route by the token's id.

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        def other_weights() -> Weights:
            for name, weight in weights:
                attn_name, _, part = name.removeprefix("model.").partition(".indexer.")
                if part in INDEXER_PARTS and not is_pp_missing_parameter(attn_name, self.model):
                    param = self.model.get_submodule(attn_name).compressor.fused_wkv_wgate.weight
                    shard_id = 2 + INDEXER_PARTS.index(part)
                    param.weight_loader(param, weight, shard_id)
                else:
                    yield name, weight

        return super().load_weights(other_weights())


class AscendDeepSeekV4Mtp(AscendMtp, _AscendV4, DeepSeekV4MTP):
    pass


class AscendDeepSeekV4DSpark(_AscendV4, DSparkDeepseekV4ForCausalLM, SpeculativeDraftModel):
    """A rotated conversion holds an embedding and a head of the draft's own."""

    speculator_config_class = AscendDSparkConfig

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._keys_to_ignore_on_load_unexpected = [r"^(?!mtp\.)"]
        spec = vllm_config.speculative_config
        assert spec is not None
        for layer in self.model.layers:
            layer.attn.draft_block_size = model_draft_tokens(spec)

        last_layer = len(self.model.layers) - 1
        self._own_params = {
            "mtp.0.embed.weight": "model.embed_tokens.weight",
            f"mtp.{last_layer}.head.weight": "lm_head.weight",
        }
        # A plan loads no weights, so vLLM would replace both parameters with the target's.
        # This list keeps those that the checkpoint has, so that the plan counts them.
        saved_names = self._own_params.keys() & description.of(self.draft_model_config)
        self.kept = torch.nn.ParameterList(
            self.get_parameter(self._own_params[name]) for name in saved_names
        )

    @override
    def _remap_dspark_name(self, name: str) -> str | None:
        param_name = self._own_params.get(name)
        if param_name == "model.embed_tokens.weight":
            self.has_own_embed_tokens = True
        elif param_name == "lm_head.weight":
            self.has_own_lm_head = True
        return param_name or super()._remap_dspark_name(name)

    @override
    def precompute_and_store_context_kv(
        self,
        context_states: Tensor,
        context_positions: Tensor,
        context_slot_mappings: list[Tensor | None] | None = None,
    ) -> None:
        slot_mappings = context_slot_mappings or [None] * len(self.model.layers)
        for layer, slot_mapping in zip(self.model.layers, slot_mappings, strict=True):
            layer.attn.store_context(context_positions, context_states, slot_mapping)
