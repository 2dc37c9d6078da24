"""DeepSeek-V2 to V3.2, and what shares their layers: Kimi-K2 and GLM-5."""

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM
from vllm.model_executor.models.utils import make_empty_intermediate_tensors_factory
from vllm.sequence import IntermediateTensors

from vllm_ascend.attention.latent.layer import AscendLatentLayer
from vllm_ascend.checkpoints import Weights, indexers, set_defaults
from vllm_ascend.checkpoints.description import ROTATED_NORM
from vllm_ascend.models.sharded_logits import ShardedLogits

# transformers takes these for granted and so may not save them. vLLM would assume V2's.
V3_ROUTING: dict[str, object] = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
IMPLIED_SETTINGS: dict[str, dict[str, object]] = {
    "deepseek_v3": V3_ROUTING,
    "deepseek_v32": V3_ROUTING,
    "glm_moe_dsa": V3_ROUTING | {"indexer_rope_interleave": True},
}
TOPK_INDICES = "topk_indices"  # Their key among the tensors that go from stage to stage.


class AscendDeepSeek(DeepseekV2ForCausalLM, ShardedLogits):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        implied = IMPLIED_SETTINGS.get(config.model_type, {})
        set_defaults(config, implied)
        spec = vllm_config.speculative_config
        if spec is not None and spec.method == "mtp":
            set_defaults(spec.draft_model_config.hf_config, implied)

        # vLLM's layers obey this pattern above any other setting.
        sharing_layers = indexers.sharing_layers(vllm_config.model_config)
        config.index_topk_pattern = "".join(
            "S" if layer in sharing_layers else "F" for layer in range(config.num_hidden_layers)
        )
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for module in self.modules():
            if isinstance(module, AscendLatentLayer):
                module.shares_topk_indices = bool(sharing_layers)
        # A stage that starts with a sharing layer gets the last choice from the stage before.
        self._receives_topk_indices = self.model.start_layer in sharing_layers
        self._sends_topk_indices = self.model.end_layer in sharing_layers
        if self._receives_topk_indices:
            self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory(
                ["hidden_states", "residual"],
                config.hidden_size,
                buffers={TOPK_INDICES: self._topk_indices_buffer},
                sequence_parallel=self.model.use_sequence_parallel_moe,
            )

        self._gives_embedding = False
        self._keys_to_ignore_on_load_unexpected = [f"^{ROTATED_NORM}$"]
        # Under an override, the checkpoint still has the indexers of these layers.
        for layer in sharing_layers:
            self._keys_to_ignore_on_load_unexpected.append(rf"\.{layer}\.self_attn\.indexer\.")

    @property
    def _topk_indices_buffer(self) -> Tensor:
        """The one that all of this stage's layers hold."""
        return self.model.layers[self.model.start_layer].self_attn.mla_attn.topk_indices_buffer

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        return super().load_weights(
            (name, weight) for name, weight in weights if name != ROTATED_NORM
        )

    @override
    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        """vLLM's model would add the embedding to a residual that does not exist yet."""
        self._gives_embedding = 0 in layers
        super().set_aux_hidden_state_layers(tuple(layer for layer in layers if layer != 0))

    @override
    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors | tuple[Tensor, list[Tensor]]:
        if self._receives_topk_indices:
            assert intermediate_tensors is not None
            # A dummy step receives nothing, and an earlier step's keys lie beyond its requests.
            torch.minimum(
                intermediate_tensors[TOPK_INDICES],
                positions[:, None].int(),
                out=self._topk_indices_buffer[: len(positions)],
            )
        output = super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)
        if self._sends_topk_indices:
            assert isinstance(output, IntermediateTensors)
            output[TOPK_INDICES] = self._topk_indices_buffer[: len(positions)]
        hidden_states, aux_hidden_states = output if isinstance(output, tuple) else (output, [])
        if aux_hidden_states and hidden_states.dtype == torch.float16:
            # vLLM has divided the states by this factor, so that they do not overflow.
            scale = self.model.layers[-1].routed_scaling_factor
            aux_hidden_states = [state * scale for state in aux_hidden_states]
        if self._gives_embedding:
            if inputs_embeds is None:  # With images, there are no ids.
                inputs_embeds = self.embed_input_ids(input_ids)
            aux_hidden_states.insert(0, inputs_embeds)
        return (hidden_states, aux_hidden_states) if aux_hidden_states else hidden_states
