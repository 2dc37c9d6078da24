"""Trainable drafts around the DFlash authors' backbone (PyPI `dflash`)."""

from pathlib import Path

import torch
import torch.nn.functional as F
from dflash.model import DFlashDraftModel
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel, Qwen3Config

from tools.fit_draft.answers import TARGET_LAYERS

DRAFT_TOKENS = 4
MASK_TOKEN = 16  # SmolLM2's <empty_output>, which chat never uses.
MARKOV_RANK = 12
# A token only counts if all before it were accepted, so early ones weigh more.
POSITION_WEIGHTS = 0.6 ** torch.arange(DRAFT_TOKENS)


class DFlash(nn.Module):
    """Reads an anchor token and masks; each mask predicts its own position."""

    architecture = "DFlashDraftModel"
    num_layers = 2
    block_size = DRAFT_TOKENS + 1

    def __init__(self, target: PreTrainedModel) -> None:
        super().__init__()
        self.embedding = target.get_input_embeddings().weight.detach()
        self.config = Qwen3Config(
            architectures=[self.architecture],
            vocab_size=target.config.vocab_size,
            hidden_size=target.config.hidden_size,
            max_position_embeddings=target.config.max_position_embeddings,
            num_target_layers=target.config.num_hidden_layers,
            num_hidden_layers=self.num_layers,
            intermediate_size=384,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=64,
            block_size=self.block_size,
            dflash_config={"mask_token_id": MASK_TOKEN, "target_layer_ids": TARGET_LAYERS},
        )
        self.backbone = DFlashDraftModel(self.config)

    def hidden_states(
        self, tokens: torch.Tensor, features: torch.Tensor, anchors: torch.Tensor
    ) -> torch.Tensor:
        """Runs one block for each anchor in a single pass over the sequence."""
        ids = torch.full((len(anchors), self.block_size), MASK_TOKEN)
        ids[:, 0] = tokens[anchors]
        context = torch.arange(len(features))
        positions = (anchors[:, None] + torch.arange(self.block_size)).flatten()
        owner = anchors.repeat_interleave(self.block_size)[:, None]
        visible = torch.cat([context < owner, owner == owner.T], dim=1)
        hidden = self.backbone(
            position_ids=torch.cat([context, positions])[None],
            attention_mask=visible[None, None],
            noise_embedding=self.embedding[ids.flatten()][None],
            target_hidden=features[None].float(),
        )
        return hidden.view(len(anchors), self.block_size, -1)[:, -DRAFT_TOKENS:]

    def loss(
        self, hidden: torch.Tensor, blocks: torch.Tensor, vocabulary: torch.Tensor
    ) -> torch.Tensor:
        """`blocks` holds each anchor and its successors; `vocabulary` is sorted."""
        labels = torch.searchsorted(vocabulary, blocks[:, 1:].contiguous())
        return weighted_cross_entropy(hidden @ self.embedding[vocabulary].T, labels)

    def save(self, folder: Path) -> None:
        self.config.dtype = torch.bfloat16
        self.config.save_pretrained(folder)
        weights = {
            name.removeprefix("backbone."): weight.bfloat16().contiguous()
            for name, weight in self.state_dict().items()
        }
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


class DSpark(DFlash):
    """Each slot predicts its successor, biased by the token drafted before it."""

    architecture = "Qwen3DSparkModel"
    num_layers = 1
    block_size = DRAFT_TOKENS

    def __init__(self, target: PreTrainedModel) -> None:
        super().__init__(target)
        self.config.update(
            {
                "mask_token_id": MASK_TOKEN,
                "target_layer_ids": TARGET_LAYERS,
                "sample_from_anchor": True,
                "markov_rank": MARKOV_RANK,
                "enable_confidence_head": True,
                "confidence_head_with_markov": True,
            }
        )
        vocab_size, hidden_size = self.embedding.shape
        # Starting from the embedding's main axes gives unseen tokens a meaning.
        axes = torch.pca_lowrank(self.embedding, q=MARKOV_RANK)[0] * vocab_size**0.5
        self.markov_head = nn.ModuleDict(
            {
                "markov_w1": nn.Embedding.from_pretrained(axes, freeze=False),
                "markov_w2": nn.Embedding.from_pretrained(0 * axes, freeze=False),
            }
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(hidden_size + MARKOV_RANK, 1)})

    def loss(
        self, hidden: torch.Tensor, blocks: torch.Tensor, vocabulary: torch.Tensor
    ) -> torch.Tensor:
        labels = torch.searchsorted(vocabulary, blocks[:, 1:].contiguous())
        inputs = torch.cat([hidden, self.markov_head["markov_w1"](blocks[:, :-1])], dim=-1)
        logits = hidden @ self.embedding[vocabulary].T
        logits += inputs[..., -MARKOV_RANK:] @ self.markov_head["markov_w2"](vocabulary).T
        confidence = self.confidence_head["proj"](inputs.detach()).squeeze(-1)
        accepted = (logits.argmax(-1) == labels).float()
        calibration = F.binary_cross_entropy_with_logits(confidence, accepted)
        return weighted_cross_entropy(logits, labels) + calibration


def weighted_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return (losses.view_as(labels) @ POSITION_WEIGHTS).mean() / POSITION_WEIGHTS.sum()
