"""SpecForge's and NVIDIA's own models and exporters, beside our engine.

Their pins conflict with vLLM's, so they go into a folder of their own, without their pins.
"""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from transformers import LlamaConfig, Qwen3Config
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from tests.support.checkpoints import DRAFT_SHAPE, MASK, VOCAB, WINDOW, randomize
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import BlockDraft, target_states, tolerance, worst_draft_error

pytestmark = pytest.mark.nightly
PACKAGES = (
    *("specforge==0.2.0", "nvidia-modelopt==0.47.0"),
    # What modelopt imports.
    *("omegaconf==2.4.0", "antlr4-python3-runtime==4.9.3", "pulp==3.3.2", "scipy==1.17.1"),
)
LAYER_IDS = [5, 6, 7]


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("trainers"))
    install = ["-m", "uv", "pip", "install", "--python", sys.executable, "--no-deps", "--target"]
    subprocess.run([sys.executable, *install, folder, *PACKAGES], check=True)
    sys.path.append(folder)
    yield
    sys.path.remove(folder)


def eagle3_logits(layer, head, fc, target, context, drafted):
    """Runs the draft's layer over the whole sequence again for each further token."""
    states = [layer_id + 1 for layer_id in LAYER_IDS]
    hidden, logits = fc(target_states(target, context[:-1], states, normed=False)), []
    for count in range(len(drafted)):
        embeddings = target.model.embed_tokens(torch.tensor([context[1:] + drafted[:count]]))
        mask = torch.full((hidden.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        last = layer(hidden, embeddings, mask)[:, -1:]
        hidden = torch.cat([hidden, last], 1)
        logits.append(head(last)[0, 0])
    return torch.stack(logits)


def specforge_dspark(folder, target):
    from specforge.modeling.draft import DSparkDraftModel

    options = dict(mask_token_id=MASK, target_layer_ids=[1, 4], confidence_head_alpha=1.0)
    options.update(markov_rank=16, markov_head_type="rnn", confidence_head_with_markov=True)
    config = Qwen3Config(**DRAFT_SHAPE, num_target_layers=9, block_size=3, dflash_config=options)
    model = randomize(DSparkDraftModel(config), seed=2)
    model.save_pretrained(folder)

    def bias(ids, hidden):
        nothing = torch.zeros(*ids.shape, VOCAB)
        return model.apply_logits_head(nothing, prev_token_ids=ids, hidden_states=hidden)

    return BlockDraft(model, model.target_layer_ids, anchored=True, bias=bias)


def specforge_eagle3(folder, target):
    from specforge.modeling.draft import LlamaForCausalLMEagle3

    options = {"eagle_aux_hidden_state_layer_ids": LAYER_IDS}
    shape = DRAFT_SHAPE | dict(num_hidden_layers=1, max_position_embeddings=512)
    config = LlamaConfig(**shape, draft_vocab_size=VOCAB, fc_norm=True, eagle_config=options)
    model = randomize(LlamaForCausalLMEagle3(config), seed=2)
    model.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    model.save_pretrained(folder)

    def layer(hidden, embeddings, mask):
        positions = torch.arange(hidden.shape[1])[None]
        return model.backbone(embeddings, hidden, None, mask, positions, use_cache=False)

    return partial(eagle3_logits, layer, model.compute_logits, model.project_hidden_states)


def nvidia_shape(target, **settings):
    names = ("num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size")
    return {name: getattr(target.config, name) for name in names} | settings


def nvidia_dspark(folder, target):
    from modelopt.torch import speculative

    shape = nvidia_shape(target, num_hidden_layers=2, target_layer_ids=[8, 3])
    shape.update(projector_type="dspark", markov_rank=16, markov_head_type="gated")
    shape.update(use_confidence_head=True, rope_parameters=target.config.rope_parameters)
    options = dict(dflash_block_size=3, dflash_mask_token_id=MASK, dflash_swa_window_size=WINDOW)
    options["dflash_architecture_config"] = shape
    model = speculative.convert(copy.deepcopy(target), [("dflash", options)])
    draft = randomize(model.dflash_module, seed=2)
    model.get_exporter().export(folder)
    draft.rotary_emb = Qwen3RotaryEmbedding(draft.config)  # Its own call is for older transformers.

    def backbone(target_hidden, **inputs):
        mask = model._build_generate_swa_mask(target_hidden.shape[1], 1, torch.float32, "cpu")
        return draft(target_hidden=target_hidden, attention_mask=mask, **inputs)

    backbone.config = draft.config
    return BlockDraft(backbone, [8, 3], anchored=True, bias=draft.compute_markov_bias)


def nvidia_eagle3(folder, target):
    from modelopt.torch import speculative

    shape = nvidia_shape(target, use_aux_hidden_state=True, use_last_layernorm=True)
    shape.update(eagle_aux_hidden_state_layer_ids=LAYER_IDS, _attn_implementation="eager")
    options = {"eagle_architecture_config": shape, "eagle_use_torch_compile": False}
    model = speculative.convert(copy.deepcopy(target), [("eagle", options)])
    draft = randomize(model.eagle_module, seed=2)
    # This release passes the states through the embedding's norm too, and its export does not
    # say so. With equal weights there, that changes nothing: see docs/internals.md.
    draft.layers[0].input_layernorm.weight.fill_(1.5)
    model.get_exporter().export(folder)
    draft.rotary_emb = LlamaRotaryEmbedding(LlamaConfig.from_pretrained(folder))  # It adds YaRN.

    def layer(*inputs):
        return draft(*inputs)[1]

    return partial(eagle3_logits, layer, lambda last: target.lm_head(draft.norm(last)), draft.fc)


@pytest.mark.parametrize(
    "write", [specforge_dspark, specforge_eagle3, nvidia_dspark, nvidia_eagle3]
)
def test_logits_equal_the_trainers_own(checkpoints, prompts, tmp_path, write):
    folder = checkpoints.target(num_hidden_layers=9)
    target = checkpoints.models[folder]
    reference = write(tmp_path, target)
    speculation = dict(model=str(tmp_path), draft_sample_method="probabilistic")
    speculation["num_speculative_tokens"] = 3
    with Engine(folder, speculative_config=speculation, max_num_seqs=2) as engine:
        engine.watch()
        engine.tokens(prompts[:2], greedy(10))
        drafts = engine.drafts()
    with torch.compiler.set_stance("force_eager"):
        assert worst_draft_error(reference, target, drafts) < tolerance(EXACT)
