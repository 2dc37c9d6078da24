"""Tiny Qwen3.5 and Qwen3-Next, whose states decay slowly so that a stale one shows, with MTP."""

import copy
import functools
import tempfile

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import media
from tests.support.checkpoints import EXPERTS, SHAPE, byte_tokenizer, favour, randomize

LINEAR, FULL = "linear_attention", "full_attention"
TEXT = SHAPE | dict(
    num_hidden_layers=4,
    layer_types=[LINEAR, LINEAR, FULL, LINEAR],
    head_dim=256,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
)
ROPE = dict(rope_type="default", rope_theta=1e3, partial_rotary_factor=0.25)


@functools.cache
def write(checkpoints, kind="qwen3_5", **overrides):
    """`kind` is qwen3_5, qwen3_5_moe or qwen3_next. MTP's reference is `models[folder, "mtp"]`."""
    folder = str(checkpoints.root / f"{kind}-{len(checkpoints.models)}")
    text = dict(TEXT)
    if kind != "qwen3_5":
        text |= EXPERTS | dict(shared_expert_intermediate_size=64)
    if kind == "qwen3_next":
        text |= dict(rope_parameters=dict(ROPE), num_nextn_predict_layers=1)
        config = transformers.AutoConfig.for_model(kind, **text | overrides)
        model = transformers.AutoModelForCausalLM.from_config(config)
        byte_tokenizer().save_pretrained(folder)
    else:
        text |= dict(rope_parameters=media.MROPE | ROPE, mtp_num_hidden_layers=1)
        config = transformers.AutoConfig.for_model(
            kind,
            text_config=text | dict(mamba_ssm_dtype="float32") | overrides,
            vision_config=media.TOWER | dict(deepstack_visual_indexes=[]),
            tie_word_embeddings=False,
            **media.TOKEN_IDS,
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
        media.save_processor(folder)
    favour(randomize_hybrid(model, seed=1).lm_head.weight)
    model.save_pretrained(folder)
    checkpoints.models[folder] = model
    checkpoints.models[folder, "mtp"] = Mtp(model).added_to(folder)
    return folder


def randomize_hybrid(model, seed):
    for name, weight in randomize(model, seed).named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-5, -2, len(weight)))
        elif "patch_embed.proj.weight" in name:
            weight /= 8
        elif "norm" in name and "linear_attn" not in name and "visual" not in name:
            weight -= 1  # These multiply by 1 + weight.
    return model


class Mtp(torch.nn.Module):
    """transformers ignores these weights, so its decoder runs the layer between Qwen's norms."""

    def __init__(self, target):
        super().__init__()
        config = copy.deepcopy(target.config.get_text_config())
        config.update(dict(num_hidden_layers=1, layer_types=[FULL]))
        self.decoder = type(target.get_decoder())(config)
        size = config.hidden_size
        norm_class = type(self.decoder.norm)
        self.pre_fc_norm_embedding = norm_class(size)
        self.pre_fc_norm_hidden = norm_class(size)
        self.fc = torch.nn.Linear(2 * size, size, bias=False)
        randomize_hybrid(self, seed=7)

    def added_to(self, folder):
        with tempfile.TemporaryDirectory() as own:
            self.decoder.save_pretrained(own)  # That gives experts their published names.
            saved = {n: w.clone() for n, w in load_file(f"{own}/model.safetensors").items()}
        saved |= {n: w for n, w in self.state_dict().items() if not n.startswith("decoder.")}
        added = {f"mtp.{name}": w for name, w in saved.items() if "embed_tokens" not in name}
        path = f"{folder}/model.safetensors"
        weights = {name: weight.clone() for name, weight in load_file(path).items()}
        save_file(weights | added, path, {"format": "pt"})
        return self.logits

    def step(self, embeddings, states, positions=None):
        both = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)
        inputs = self.fc(torch.cat(both, dim=-1))
        return self.decoder(inputs_embeds=inputs, position_ids=positions).last_hidden_state[:, -1:]

    def logits(self, target, context, drafted):
        """A draft for worst_draft_error. Each further token takes the layer's own last state."""
        states = target.model(torch.tensor([context[:-1]])).last_hidden_state
        tokens = context[1:]
        steps = []
        for token in drafted:
            last = self.step(target.get_input_embeddings()(torch.tensor([tokens])), states)
            steps.append(target.lm_head(last)[0, 0])
            states = torch.cat([states, last], dim=1)
            tokens = [*tokens, token]
        return torch.stack(steps)
