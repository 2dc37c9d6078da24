"""The states that Kimi-K3 gives a draft: running sums, or the mixtures that its layers read."""

from bisect import bisect_left
from typing import Any

from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.models.kimi_k3.xpu import linear as upstream
from vllm.sequence import IntermediateTensors

from vllm_ascend.checkpoints.trainers import MIXTURE


class KimiDecoder(upstream.KimiLinearModel):
    """vLLM's model for XPUs has only the sums, and passes none on to the next pipeline stage.

    A mixture needs the weights of the layer that reads it. So the state between two stages is
    taken by the later one, and not by the earlier as in vLLM's other models.
    """

    supports_aux_hidden_states_over_pp = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        spec = vllm_config.speculative_config
        draft_config = spec and spec.draft_model_config.hf_config
        self._gives_mixtures = (
            self.config.attn_res_block_size is not None
            and getattr(draft_config, "aux_hidden_stream", None) == MIXTURE
        )
        self._taken_states: list[Tensor] = []  # In the current forward pass.

    def _is_for_next_stage(self, layer_idx: int) -> bool:
        return layer_idx == self.end_layer < len(self.layers)

    @override
    def _cache_aux_pp_layout(self) -> None:
        self._aux_slot_base_cached = bisect_left(self.aux_hidden_state_layers, self.start_layer)

    @override
    def aux_hidden_state_slot_keys(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        received, sent = super().aux_hidden_state_slot_keys()
        if any(map(self._is_for_next_stage, self.aux_hidden_state_layers)):
            sent = sent[:-1]
        return received, sent

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(*args, **kwargs)
        taken_states, self._taken_states = self._taken_states, []
        if isinstance(output, IntermediateTensors):
            output.tensors.update(self.pack_local_aux_hidden_states(taken_states))
        return output

    @override
    def _maybe_add_hidden_state(
        self,
        aux_hidden_states: list[Tensor],
        layer_idx: int,
        hidden_states: Tensor,
        residual: Tensor | None,
    ) -> list[Tensor]:
        """`residual` holds the finished blocks' sums. Before the first layer there are none."""
        self._taken_states = aux_hidden_states
        if layer_idx not in self.aux_hidden_state_layers or self._is_for_next_stage(layer_idx):
            return aux_hidden_states
        if not self._gives_mixtures or residual is None:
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
