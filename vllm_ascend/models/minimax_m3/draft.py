"""M3.1's draft is Qwen3's DSpark with the target's norms and activation."""

from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig

from vllm_ascend.checkpoints import Weights
from vllm_ascend.models.drafts import AscendDSparkDraft
from vllm_ascend.models.minimax_m3.layers import activation_of


class AscendMiniMaxDSpark(AscendDSparkDraft):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.model.layers:
            layer.mlp.act_fn = activation_of(self.config)

    @override
    def load_weights(self, weights: Weights) -> Any:
        def as_qwen3s() -> Weights:
            for name, weight in weights:
                name = name.removeprefix("language_model.model.dspark.")
                name = name.replace(".decoder_layer.", ".")
                # Its norms scale by one plus their weight. The verifier's is the target's.
                is_own_norm = name.endswith("norm.weight") and not name.startswith("verifier_")
                yield name, weight.float() + 1 if is_own_norm else weight

        return super().load_weights(as_qwen3s())
