"""Tiny drafts, laid out as each trainer's source saves them. Each writer returns the reference.

The arithmetic is that of `dflash` and `speculators`, which SpecForge, DeepSpec and NVIDIA share.
tests/e2e/test_trainers.py runs the models and exporters of those that install.
"""

import json
import re

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, Qwen3Config

from tests.support.checkpoints import (
    DRAFT_SHAPE,
    MASK,
    VOCAB,
    WINDOW,
    randomize,
    speculators_config,
    tie_to_target,
)
from tests.support.reference import BlockDraft

RANK = 16
WIDTH = DRAFT_SHAPE["hidden_size"]


def save(folder, config, tensors, dtype="float32"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"dtype": dtype}))
    tensors = {
        name: tensor.to(getattr(torch, dtype) if tensor.is_floating_point() else tensor.dtype)
        for name, tensor in tensors.items()
    }
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")


def backbone(layer_ids, architecture="DFlashDraftModel", **settings):
    from dflash import model

    config = Qwen3Config(
        **DRAFT_SHAPE | settings, num_target_layers=len(layer_ids), target_layer_ids=layer_ids
    )
    return randomize(getattr(model, architecture)(config), seed=2)


def block_draft(layer_ids, head, normed=True, **settings):
    """An anchored block, and its tensors by DeepSpec's names."""
    from speculators.models.dspark.model_definitions import ConfidenceHead, MarkovHead

    model = backbone(layer_ids, **settings)
    draft = BlockDraft(model, layer_ids, anchored=True, normed=normed)
    if head:
        sizes = dict(verifier_vocab_size=VOCAB, draft_vocab_size=VOCAB, hidden_size=WIDTH)
        markov = randomize(MarkovHead(**sizes, markov_rank=RANK, head_type=head), seed=6)
        markov.markov_w1.weight *= 4  # So that a wrong bias is beyond every tolerance.
        model.markov_head = markov
        model.confidence_head = randomize(ConfidenceHead(WIDTH + RANK), seed=7)
        draft.bias = lambda ids, hidden: markov.block_bias(prev_token_ids=ids, hidden_states=hidden)
    return draft, model.state_dict()


def qwen3(architecture, **settings):
    return DRAFT_SHAPE | dict(architectures=[architecture], model_type="qwen3") | settings


def _overflowing(model):
    """Activations beyond float16, from weights that bfloat16 holds exactly."""
    model.bfloat16().float().fc.weight *= 2**16


def zlab(folder, target, layer_ids=(0, 1), **settings):
    """Its model reads each setting at the top level too."""
    model = backbone(list(layer_ids), block_size=4, mask_token_id=MASK, **settings)
    model.save_pretrained(folder)
    return model


def specforge_dspark(folder, target, head="vanilla", prefix="", overflow=False):
    draft, _ = block_draft([0, 1], head)
    options = dict(
        mask_token_id=MASK,
        target_layer_ids=[0, 1],
        projector_type="dspark",
        markov_rank=RANK,
        markov_head_type=head,
        confidence_head_alpha=1.0,
        confidence_head_with_markov=True,
    )
    if overflow:
        _overflowing(draft.backbone)
    tensors = {
        prefix + name if "_head." in name else name: tensor
        for name, tensor in draft.backbone.state_dict().items()
    }
    config = qwen3("DSparkDraftModel", block_size=3, dflash_config=options)
    save(folder, config, tensors, "bfloat16" if overflow else "float32")
    return draft


def nvidia_dspark(folder, target, head="vanilla"):
    band = dict(layer_types=["sliding_attention"] * 2, is_causal=False, use_sliding_window=True)
    draft, tensors = block_draft([1, 0], head, **band, sliding_window=WINDOW)
    options = dict(
        mask_token_id=MASK,
        target_layer_ids=[1, 0],
        projector_type="dspark",
        markov_rank=RANK,
        markov_head_type=head,
        use_confidence_head=True,
        shift_label=True,
        use_swa=True,
        swa_window_size=WINDOW,
        causal=False,
    )
    tensors = {
        name.removeprefix("markov_head.").replace("confidence_head.", "confidence_"): tensor
        for name, tensor in tensors.items()
    }
    config = qwen3("DFlashDraftModel", block_size=3, dflash_config=options, sliding_window=WINDOW)
    save(folder, config, tensors)
    return draft


def deepspec_block(folder, target, head=None):
    """Without a head it is DeepSpec's DFlash. -1 is the embedding, and the last layer is raw."""
    layer_ids = [-1, target.config.num_hidden_layers - 1]
    draft, tensors = block_draft(layer_ids, head, normed=False)
    tensors["embed_tokens.weight"] = target.model.embed_tokens.weight
    tensors["lm_head.weight"] = target.lm_head.weight
    config = qwen3("Qwen3DSparkModel", block_size=3, num_anchors=8, markov_rank=0)
    config.update(mask_token_id=MASK, target_layer_ids=layer_ids, enable_confidence_head=bool(head))
    if head:
        config.update(markov_rank=RANK, markov_head_type=head, confidence_head_with_markov=True)
    save(folder, config, tensors)
    return draft


def speculators_block(folder, target, method, states=(1, 2), layers=None, **settings):
    from speculators import SpeculatorModel, SpeculatorModelConfig

    config = SpeculatorModelConfig.registry[method](
        transformer_layer_config=Qwen3Config(
            **DRAFT_SHAPE | (layers or {}), attn_implementation="eager"
        ),
        draft_vocab_size=VOCAB,
        block_size=3 if method == "dspark" else 4,
        aux_hidden_state_layer_ids=list(states),
        mask_token_id=MASK,
        speculators_config=speculators_config(method, "target"),
        **settings,
    )
    model = tie_to_target(randomize(SpeculatorModel.registry[method](config), seed=3), target)
    model.save_pretrained(folder)
    return model


def _eagle3(target, states, kind="llama", layers=1, **settings):
    from speculators.models import eagle3

    shape = DRAFT_SHAPE | {"num_hidden_layers": layers}
    config = eagle3.Eagle3SpeculatorConfig(
        transformer_layer_config=AutoConfig.for_model(kind, **shape, attn_implementation="eager"),
        speculators_config=speculators_config("eagle3", "target"),
        draft_vocab_size=VOCAB,
        eagle_aux_hidden_state_layer_ids=states,
        **settings,
    )
    model = tie_to_target(randomize(eagle3.Eagle3DraftModel(config), seed=5), target)
    return model, shape | {"model_type": kind}


def _tensors(model, without="verifier_"):
    return {name: t for name, t in model.state_dict().items() if not re.match(without, name)}


def speculators_eagle3(folder, target):
    """Four states, the last among them, two layers and each of its norms."""
    states = [1, 4, 6, target.config.num_hidden_layers]
    norms = dict(norm_before_residual=True, norm_before_fc=True, norm_output=True)
    model, _ = _eagle3(target, states, layers=2, **norms)
    model.save_pretrained(folder)
    return model


def nvidia_eagle3(folder, target, overflow=False):
    model, config = _eagle3(target, [6, 7, 8])
    options = dict(eagle_aux_hidden_state_layer_ids=[5, 6, 7], use_aux_hidden_state=True)
    config.update(architectures=["LlamaForCausalLMEagle3"], eagle_config=options)
    if overflow:
        _overflowing(model)
    # Older exports leave the head out, as here, and the draft shares the target's.
    tensors = _tensors(model, without="verifier_|embed_tokens|lm_head")
    tensors["parallel_draft_heads.0.medusa_layers.0.linear.weight"] = torch.ones(WIDTH, WIDTH)
    save(folder, config, tensors, "bfloat16" if overflow else "float32")
    return model


def specforge_eagle3(folder, target):
    """It names no layers, and saves both vocabulary tables even for a whole vocabulary."""
    layers = target.config.num_hidden_layers
    layer_ids = [1, layers // 2 - 1, layers - 4]
    model, config = _eagle3(target, [layer + 1 for layer in layer_ids], fc_norm=True)
    config.update(architectures=["LlamaForCausalLMEagle3"], draft_vocab_size=VOCAB, fc_norm=True)
    tensors = {name.replace("layers.0", "midlayer"): t for name, t in _tensors(model).items()}
    tensors.update(t2d=torch.ones(VOCAB).bool(), d2t=torch.zeros(VOCAB).long())
    save(folder, config, tensors)
    return model


def deepspec_eagle3(folder, target):
    layer_ids = [0, 2, 4, 6, 7]
    model, config = _eagle3(target, [layer + 1 for layer in layer_ids], "qwen3")
    config.update(architectures=["Qwen3Eagle3Model"], target_layer_ids=layer_ids, ttt_length=3)
    save(folder, config, _tensors(model))
    return model
