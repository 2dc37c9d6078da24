"""DeepSeek-V2 to V3.2, and what shares their layers: Kimi-K2 and GLM-5."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM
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

        self._gives_embedding = False
        self._keys_to_ignore_on_load_unexpected = [f"^{ROTATED_NORM}$"]
        # Under an override, the checkpoint still has the indexers of these layers.
        for layer in sharing_layers:
            self._keys_to_ignore_on_load_unexpected.append(rf"\.{layer}\.self_attn\.indexer\.")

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
        self, input_ids: Tensor | None, *args: Any, **kwargs: Any
    ) -> Tensor | IntermediateTensors | tuple[Tensor, list[Tensor]]:
        output = super().forward(input_ids, *args, **kwargs)
        hidden_states, aux_hidden_states = output if isinstance(output, tuple) else (output, [])
        if aux_hidden_states and hidden_states.dtype == torch.float16:
            # vLLM has divided the states by this factor, so that they do not overflow.
            scale = self.model.layers[-1].routed_scaling_factor
            aux_hidden_states = [state * scale for state in aux_hidden_states]
        if self._gives_embedding:
            embeddings = kwargs.get("inputs_embeds")  # With images, there are no ids.
            if embeddings is None:
                embeddings = self.embed_input_ids(input_ids)
            aux_hidden_states.insert(0, embeddings)
        return (hidden_states, aux_hidden_states) if aux_hidden_states else hidden_states
