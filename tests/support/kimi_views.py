"""Kimi's models as a draft sees them, and K3 under QuaRot."""

import copy
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from tests.support import kimi, quantised


class View:
    """Stands for a model in `reference`. Its states are running sums, or K3's `mixtures`."""

    def __init__(self, target, mixtures=False):
        self._target = target
        self._mixtures = mixtures
        self.config = target.config
        self.lm_head = target.lm_head
        self.get_input_embeddings = target.get_input_embeddings
        self.model = SimpleNamespace(norm=torch.nn.Identity())  # `reference` watches its input.

    def embed(self, ids):
        return self.get_input_embeddings()(ids)

    def __call__(self, ids, output_hidden_states=False):
        decoder = self._target.model
        readers = [layer.input_layernorm if self._mixtures else layer for layer in decoder.layers]
        states = []
        hooks = [
            reader.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
            for reader in [*readers, decoder.norm]
        ]
        normed = decoder(inputs_embeds=self.embed(ids)).last_hidden_state
        for hook in hooks:
            hook.remove()
        if self._mixtures:
            last = decoder.norm
            sums = [*last.blocks, states[-1]]
            states[-1] = kimi.mixture(sums, last.output_attn_res_norm, last.output_attn_res_proj)
        self.model.norm(states[-1])
        return SimpleNamespace(logits=self.lm_head(normed), hidden_states=(*states[:-1], normed))

    def drafts_among(self, drafts):
        """The drafts whose context, before its anchor, begins with this view's `prompt`."""
        return {
            context: draft
            for context, draft in drafts.items()
            if list(context[:-1][: len(self.prompt)]) == self.prompt
        }


# Each matrix that reads the residual stream, and the norm before it.
READERS = {
    r"self_attn\.(([qkvbg]|[fq]_a)_proj|kv_a_proj_with_mqa)\.": "input_layernorm.",
    r"(mlp|block_sparse_moe\.shared_experts)\.(gate|up)_proj\.": "post_attention_layernorm.",
    r"block_sparse_moe\.(gate|routed_expert_down_proj)\.": "post_attention_layernorm.",
    r"_res_proj\.": "_res_norm.",
    r"lm_head\.": "model.norm.",
}
WRITERS = r"(o_proj|(mlp|shared_experts)\.down_proj|routed_expert_up_proj)\.weight"


def rotated(checkpoints, source):
    """K3 with its residual stream turned as by ModelSlim. It stays in fp32, and so exact."""
    folder = checkpoints.root / f"rotated-{len(checkpoints.models)}"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    saved = load_file(Path(source, "model.safetensors"))
    size = checkpoints.models[source].config.hidden_size
    generator = torch.Generator().manual_seed(7)
    rotation = torch.linalg.qr(torch.randn(size, size, generator=generator))[0]

    tensors = saved | {"mm_projector.rot_proj.weight": rotation.T}
    for name, weight in saved.items():
        if not (name.startswith("language_model.") and name.endswith(".weight")):
            continue
        if re.search(WRITERS, name):
            tensors[name] = rotation.T @ weight
        elif "embed_tokens" in name:
            tensors[name] = weight @ rotation
        for reader, norm in READERS.items():
            norm_name, is_reader = re.subn(reader, norm, name)
            if is_reader:
                tensors[name] = weight * saved[norm_name] @ rotation
                tensors[norm_name] = torch.ones(size)

    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "quant_model_weights.safetensors")
    (folder / "optional").mkdir()
    save_file({"global_rotation": rotation.contiguous()}, folder / "optional/quarot.safetensors")
    optional = {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}
    described = dict.fromkeys(tensors, "FLOAT") | {"optional": optional}
    (folder / quantised.DESCRIPTION).write_text(json.dumps(described))
    checkpoints.models[str(folder)] = checkpoints.models[source]
    checkpoints.models[str(folder), "tower"] = checkpoints.models.get((source, "tower"))
    return str(folder)


def quantise(folder, pattern, kind):
    """Changes the matrices that `pattern` matches in place. The caller rounds the reference's."""
    (file,) = Path(folder).glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    path = Path(folder, quantised.DESCRIPTION)
    described = json.loads(path.read_text()) if path.exists() else dict.fromkeys(tensors, "FLOAT")
    for name in [name for name in tensors if re.search(rf"{pattern}\.weight$", name)]:
        parts = quantised._layer_tensors(kind, tensors[name], 0, None, None, torch.bfloat16)
        parts = {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        tensors |= parts
        described |= dict.fromkeys(parts, kind)
    file.unlink()
    save_file(tensors, Path(folder, "quant_model_weights.safetensors"))
    path.write_text(json.dumps(described | dict(version="1.0.0", group_size=0)))


def rotated_w4a8(checkpoints, source):
    """K3's routed experts work in a space of their own, which the rotation does not reach."""
    folder = rotated(checkpoints, source)
    quantise(folder, r"\.experts\.\d+\.w\d", quantised.W4A8)
    model = checkpoints.models[folder] = copy.deepcopy(checkpoints.models[source])
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.data = quantised.fake_rows(weight.data, largest=7)
    return folder


def add_final_norm(draft, target):
    """What the manual advises for a rotated target, whose files no longer hold that weight."""
    path = Path(draft, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"verifier_norm.weight": target.model.norm.weight.clone()}, path)
