"""An MTP layer as DeepSeek and GLM publish it, after the last layer, and run by transformers."""

import functools
import tempfile

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.support.checkpoints import randomize


def randomize_routing_bias(model, seed):
    """transformers keeps it as a buffer, which `randomize` passes over."""
    generator = torch.Generator().manual_seed(seed)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.copy_(0.3 * torch.rand(bias.shape, generator=generator))
    return model


def add_mtp_layer(folder, target, index=0):
    """Adds a random layer to the checkpoint of `target`. Returns a draft for worst_draft_error."""
    shared = {name: weight.clone() for name, weight in target.state_dict().items()}
    mtp = MtpModel(target, 1).eval()
    target.load_state_dict(shared)  # MtpModel may initialise the embedding and head again.
    layer = randomize_routing_bias(randomize(mtp.layers[0], seed=7 + index), seed=7 + index)
    # GLM-5's block also returns its indexer's choice, which MtpModel does not expect.
    layer.mtp_block.register_forward_hook(lambda _, __, y: y[0] if isinstance(y, tuple) else y)
    own = {
        "enorm": layer.enorm,
        "hnorm": layer.hnorm,
        "eh_proj": layer.eh_proj,
        "shared_head.norm": layer.post_norm,
        "shared_head.head": target.lm_head,
        "embed_tokens": target.get_input_embeddings(),
    }
    added = {f"{name}.weight": module.weight.clone() for name, module in own.items()}
    added |= _as_saved(layer.mtp_block, type(target)(mtp.config))
    prefix = f"model.layers.{target.config.num_hidden_layers + index}."
    path = f"{folder}/model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file(weights | {prefix + name: w for name, w in added.items()}, path, {"format": "pt"})
    return functools.partial(_logits, mtp)


def _as_saved(block, holder):
    """Saving a model of one layer gives the block's tensors their published names."""
    holder.model.layers[0] = block
    prefix = "model.layers.0."
    with tempfile.TemporaryDirectory() as folder:
        holder.save_pretrained(folder)
        saved = load_file(f"{folder}/model.safetensors").items()
        return {name.removeprefix(prefix): w.clone() for name, w in saved if prefix in name}


def _logits(mtp, target, context, drafted):
    """Each further draft takes the layer's own last state."""
    states = target.model(torch.tensor([context[:-1]])).last_hidden_state
    tokens = context[1:]
    steps = []
    for token in drafted:
        embeddings = mtp.embed_tokens(torch.tensor([tokens]))
        embeddings[:, 0] = 0  # As vLLM does at position 0, and transformers does not.
        positions = torch.arange(len(tokens))[None]
        last = mtp.forward_layer(0, states, positions, None, inputs_embeds=embeddings)[:, -1:]
        steps.append(mtp.shared_head(last)[0, 0])
        states = torch.cat([states, last], dim=1)
        tokens = [*tokens, token]
    return torch.stack(steps)


def logits_of_modules(layers, target, context, drafted):
    """`layers` come from `add_mtp_layer`. Each reads all states of the one before."""
    num_rows = len(context) - 1
    states = target.model(torch.tensor([context[:-1]])).last_hidden_state
    tokens = torch.tensor([[*context, *drafted]])
    positions = torch.arange(num_rows)[None]
    steps = []
    for ahead, layer in enumerate(layers, start=1):
        (mtp,) = layer.args
        embeddings = mtp.embed_tokens(tokens[:, ahead : ahead + num_rows])
        embeddings[:, 0] = 0
        states = mtp.forward_layer(0, states, positions, None, inputs_embeds=embeddings)
        steps.append(mtp.shared_head(states[0, -1]))
    return torch.stack(steps)
