"""The states that Kimi-K3 gives a draft: running sums, or the mixtures that its layers read."""

from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.models.kimi_k3.xpu import linear as upstream

from vllm_ascend.checkpoints.trainers import MIXTURE


class KimiDecoder(upstream.KimiLinearModel):
    """vLLM's model for XPUs has only the sums."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        spec = vllm_config.speculative_config
        draft_config = spec and spec.draft_model_config.hf_config
        self._gives_mixtures = (
            self.config.attn_res_block_size is not None
            and getattr(draft_config, "aux_hidden_stream", None) == MIXTURE
        )

    @override
    def _maybe_add_hidden_state(
        self,
        aux_hidden_states: list[Tensor],
        layer_idx: int,
        hidden_states: Tensor,
        residual: Tensor | None,
    ) -> list[Tensor]:
        """`residual` holds the finished blocks' sums. Before the first layer there are none."""
        is_read = layer_idx in self.aux_hidden_state_layers
        if not (self._gives_mixtures and is_read and residual is not None):
            return super()._maybe_add_hidden_state(
                aux_hidden_states, layer_idx, hidden_states, residual
            )
        if layer_idx < len(self.layers):
            layer = self.layers[layer_idx]
            proj, norm = layer.self_attention_res_proj, layer.self_attention_res_norm
            num_blocks = layer.prev_valid_blocks
        else:
            proj, norm = self.output_attn_res_proj, self.output_attn_res_norm
            num_blocks = residual.shape[1]
        mixture = upstream._apply_attn_res(hidden_states, residual, proj, norm, num_blocks)
        aux_hidden_states.append(mixture)
        return aux_hidden_states
