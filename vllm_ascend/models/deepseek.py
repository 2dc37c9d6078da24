"""DeepSeek-V2 to V3.2, and what shares their layers: Kimi-K2 and GLM-5."""

from typing import Any

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM

from vllm_ascend.checkpoints import Weights, indexers
from vllm_ascend.checkpoints.description import ROTATED_NORM
from vllm_ascend.models.sharded_logits import ShardedLogits

# transformers takes these for granted and so may not save them. vLLM would assume V2's.
V3_ROUTING: dict[str, object] = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
IMPLIED: dict[str, dict[str, object]] = {
    "deepseek_v3": V3_ROUTING,
    "deepseek_v32": V3_ROUTING,
    "glm_moe_dsa": V3_ROUTING | {"indexer_rope_interleave": True},
}


class AscendDeepSeek(DeepseekV2ForCausalLM, ShardedLogits):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        configs, spec = [vllm_config.model_config.hf_config], vllm_config.speculative_config
        if spec is not None and spec.method == "mtp":
            configs.append(spec.draft_model_config.hf_config)
        for config in configs:
            implied = IMPLIED.get(configs[0].model_type, {})
            config.update({key: getattr(config, key, value) for key, value in implied.items()})
        sharing = indexers.sharing_layers(vllm_config.model_config)
        layers = range(configs[0].num_hidden_layers)  # vLLM's layers obey a pattern above all.
        configs[0].index_topk_pattern = "".join("S" if n in sharing else "F" for n in layers)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._gives_embedding = False
        self._keys_to_ignore_on_load_unexpected = [f"^{ROTATED_NORM}$"]
        for layer in sharing:  # Under an override, the checkpoint still has their indexers.
            self._keys_to_ignore_on_load_unexpected.append(rf"\.{layer}\.self_attn\.indexer\.")

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        return super().load_weights(pair for pair in weights if pair[0] != ROTATED_NORM)

    @override
    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        """vLLM's model would add the embedding to a residual that does not exist yet."""
        self._gives_embedding = 0 in layers
        super().set_aux_hidden_state_layers(tuple(layer for layer in layers if layer))

    @override
    def forward(self, input_ids: torch.Tensor | None, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(input_ids, *args, **kwargs)
        hidden, states = output if isinstance(output, tuple) else (output, [])
        if states and hidden.dtype == torch.float16:  # vLLM shrinks them so, against overflow.
            states = [state * self.model.layers[-1].routed_scaling_factor for state in states]
        if self._gives_embedding:
            states.insert(0, self.embed_input_ids(input_ids))
        return (hidden, states) if states else hidden
