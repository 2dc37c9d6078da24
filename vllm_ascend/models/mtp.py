"""The MTP drafts: vLLM's, which load their layer from the target's own checkpoint."""

import re

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.models.glm4_moe_mtp import Glm4MoeMTP
from vllm.model_executor.models.qwen3_5_mtp import Qwen3_5MoeMTP, Qwen3_5MTP
from vllm.model_executor.models.qwen3_next_mtp import Qwen3NextMTP

from vllm_ascend.checkpoints import Weights, description
from vllm_ascend.spec_decode.configs import AscendMtpConfig

# The families name the embedding and the head so, in the target and in the MTP layer alike.
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|tok_emb)\.weight$")
HEAD = re.compile(r"(^|\.)(lm_)?head\.weight$")


class AscendMtp(torch.nn.Module):
    """A mixin for vLLM's MTP models, which would always take the target's embedding and head.

    This keeps any that the layer has of its own, as after ModelSlim's rotation, which folds each
    final norm into its head. vLLM still shares one that equals the target's.
    """

    speculator_config_class = AscendMtpConfig
    draft_id_to_target_id = None  # It scores the whole vocabulary.
    is_first_pass = True  # The proposer sets this. Only that pass reads the target's states.
    own_rot: Tensor | None = None  # See latent_mtp.py.

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # Its tensors are under "mtp.", or follow the last layer. The others are the target's.
        num_layers = vllm_config.model_config.get_total_num_hidden_layers()
        assert vllm_config.speculative_config is not None
        own_layers = range(
            num_layers, num_layers + vllm_config.speculative_config.num_mtp_modules()
        )
        self._own_names = re.compile(rf"mtp\.|.*\blayers\.({'|'.join(map(str, own_layers))})\.")
        self._keys_to_ignore_on_load_unexpected = [f"^(?!{self._own_names.pattern})"]
        # The modules share one embedding, and vLLM reads only the first's copy.
        for layer in own_layers[1:]:
            self._keys_to_ignore_on_load_unexpected.append(rf"\.{layer}\.embed_tokens\.")
        self.has_own_embed_tokens = False
        self.has_own_lm_head = False
        if not hasattr(self, "lm_head"):
            # A plan loads nothing, and so goes by the description.
            self.has_own_lm_head = any(
                self._own_names.match(name) and HEAD.search(name)
                for name in description.of(vllm_config.model_config)
            )

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        loaded = super().load_weights(self._preferring_own(weights))
        if not hasattr(self, "lm_head"):  # vLLM compares this one with the target's.
            head, *others = (layer.shared_head.head for layer in self.model.layers.values())
            # It then replaces every module's, so modules whose heads differ show it none.
            if all(torch.equal(head.weight, other.weight) for other in others):
                self.lm_head = head
        return loaded

    def _preferring_own(self, weights: Weights) -> Weights:
        """vLLM loads the target's tensor and the layer's into one place, in the files' order."""
        own_parts = set()
        target_weights = {}
        for name, weight in weights:
            part = next((part for part in (EMBEDDING, HEAD) if part.search(name)), None)
            if part and not self._own_names.match(name):
                target_weights[name] = part, weight
            else:
                own_parts.add(part)
                yield name, weight

        self.has_own_embed_tokens = EMBEDDING in own_parts
        self.has_own_lm_head = HEAD in own_parts
        for name, (part, weight) in target_weights.items():
            if part not in own_parts:
                yield name, weight


class _AscendQwenMtp(AscendMtp):
    def _preferring_own(self, weights: Weights) -> Weights:
        """vLLM's model keeps its head outside the layer, or has none if it is tied."""
        for name, weight in super()._preferring_own(weights):
            if HEAD.search(name) and not self.config.tie_word_embeddings:
                name = "lm_head.weight"
            yield name, weight


class AscendQwen3_5Mtp(_AscendQwenMtp, Qwen3_5MTP):
    pass


class AscendQwen3_5MoeMtp(_AscendQwenMtp, Qwen3_5MoeMTP):
    pass


class AscendQwen3NextMtp(_AscendQwenMtp, Qwen3NextMTP):
    pass


class AscendGlm4MoeMtp(AscendMtp, Glm4MoeMTP):
    pass
