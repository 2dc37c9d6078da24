"""Tiny random models, written by the libraries that define their formats.

A few tokens dominate each output head. So a random draft is accepted about half the time, and
which of them comes next still depends on everything that attention sees.
"""

import functools
import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 320
EOS, MASK, THINK, END_THINK = range(256, 260)
FAVOURITES = (0, 65, 66)  # Token 0 is also what vLLM pads drafts with.
WINDOW = 16
TARGET_LAYERS = [0, 1]
SHAPE = dict(
    vocab_size=VOCAB,
    hidden_size=128,
    intermediate_size=128,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    max_position_embeddings=32768,
    tie_word_embeddings=False,
    eos_token_id=EOS,
    bos_token_id=None,
)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, norm_topk_prob=True)
# Unlike the targets: another rotary base, and a table shorter than the longer prompts.
DRAFT_SHAPE = SHAPE | dict(
    num_hidden_layers=2,
    max_position_embeddings=32,
    rope_parameters={"rope_type": "default", "rope_theta": 1e4},
)
WINDOWED = dict(
    layer_types=["sliding_attention", "full_attention"],
    use_sliding_window=True,
    sliding_window=WINDOW,
)


def randomize(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if "norm" in name:
            weight.data = 1 + 0.2 * noise
        elif "embed_tokens" in name:
            weight.data = 0.3 * noise
        else:
            weight.data = noise * weight.shape[-1] ** -0.5
        if "q_norm" in name or "q_proj" in name:
            weight.data *= 3  # Sharp attention, so that a wrong key changes the answer.
    return model.eval().requires_grad_(False)


def favour(head):
    first, second, third = FAVOURITES
    head *= 0.05
    head[first] *= 60
    head[second] = -head[first]
    head[third] *= 20


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", "<mask>"])
    tokenizer.add_tokens(["<think>", "</think>", *(f"<{i}>" for i in range(260, VOCAB))])
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=template
    )


class Checkpoints:
    """Each method returns the folder of a checkpoint, and writes it on first use."""

    def __init__(self, root):
        self.root = root
        self.models = {}  # By folder: the model as its own library runs it.
        self.target = functools.cache(self._target)
        self.draft = functools.cache(self._draft)

    def _target(self, kind="qwen3", seed=1, **overrides):
        """`kind` is transformers' model_type, and `overrides` are options of its configuration."""
        folder = str(self.root / f"target-{len(self.models)}")
        options = SHAPE | dict(
            num_hidden_layers=3, rope_parameters={"rope_type": "default", "rope_theta": 1e6}
        )
        if kind == "qwen3_moe":
            options |= EXPERTS
        config = AutoConfig.for_model(kind, **options | overrides)
        model = randomize(AutoModelForCausalLM.from_config(config), seed)
        favour(model.lm_head.weight)
        model.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        self.models[folder] = model
        return folder

    def _draft(self, kind, target, **overrides):
        folder = str(self.root / f"draft-{len(self.models)}")
        family, _, variant = kind.partition("-")
        writer = {
            "dflash": _authors_draft,
            "dflash2": _authors_draft,
            "speculators": _speculators_draft,
            "dspark": _speculators_draft,
            "eagle3": _eagle3_draft,
        }[family]
        self.models[folder] = writer(
            folder, family, variant, DRAFT_SHAPE | overrides, target, self.models[target]
        )
        return folder

    def speculation(self, kind, target, tokens=3, **options):
        """A speculative_config. Probabilistic drafts keep their logits, for tests to compare."""
        if kind == "ngram":
            return dict(method="ngram", num_speculative_tokens=tokens, prompt_lookup_max=3)
        family = kind.partition("-")[0]
        config = dict(
            method=family if family in ("dspark", "eagle3") else "dflash",
            model=self.draft(kind, target),
            num_speculative_tokens=tokens,
            draft_sample_method="probabilistic",
        )
        return config | options


def _authors_draft(folder, family, variant, shape, target, target_model):
    """Variants: none, `window` (causal) and `band` (a window that is not causal)."""
    from dflash.model import DFlash2DraftModel, DFlashDraftModel

    options = {"mask_token_id": MASK, "target_layer_ids": TARGET_LAYERS}
    if family == "dflash2":
        options.update(conv_kernel_size=2, conv_group_size=16, selector_rank=16, selector_top_k=4)
    windows = {"": {}, "window": WINDOWED, "band": WINDOWED | {"is_causal": False}}[variant]
    config = Qwen3Config(
        **shape | windows, num_target_layers=len(TARGET_LAYERS), block_size=4, dflash_config=options
    )
    model_class = DFlash2DraftModel if family == "dflash2" else DFlashDraftModel
    model = randomize(model_class(config), seed=2)
    model.save_pretrained(folder)
    if family == "dflash2":  # As its authors publish it.
        weights = model.state_dict().items()
        renamed = {name.replace("codebook.weight", "codebook"): value for name, value in weights}
        save_file(renamed, f"{folder}/model.safetensors")
    return model


def _speculators_draft(folder, family, variant, shape, target, target_model):
    """Variants: none, and `reduced`, whose DSpark also fills in masks instead of anchoring."""
    from speculators.models import dflash, dspark

    anchored = family == "dspark" and not variant
    options = dict(
        transformer_layer_config=Qwen3Config(**shape, attn_implementation="eager"),
        draft_vocab_size=64 if variant else VOCAB,
        block_size=3 if anchored else 4,
        aux_hidden_state_layer_ids=[layer + 1 for layer in TARGET_LAYERS],
        mask_token_id=MASK,
        sample_from_anchor=anchored,
        speculators_config=speculators_config("dspark" if family == "dspark" else "dflash", target),
    )
    if family == "dspark":
        model = dspark.DSparkDraftModel(dspark.DSparkSpeculatorConfig(**options, markov_rank=16))
    else:
        model = dflash.DFlashDraftModel(dflash.DFlashSpeculatorConfig(**options))
    tie_to_target(randomize(model, seed=3), target_model).save_pretrained(folder)
    return model


def speculators_config(algorithm, target):
    from speculators import SpeculatorsConfig, VerifierConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    return SpeculatorsConfig(
        algorithm=algorithm,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=target, architectures=["Qwen3ForCausalLM"]),
    )


def tie_to_target(model, target_model):
    """Gives a draft of `speculators` the target's embedding and head, or 64 rows of that head."""
    tokens = torch.arange(model.verifier_vocab_size)
    reduced = model.use_draft_vocab
    if reduced:
        tokens = torch.tensor([*FAVOURITES, *range(100, 161)])
        tokens = tokens[torch.randperm(64, generator=torch.Generator().manual_seed(4))]
        model.d2t.copy_(tokens - torch.arange(64))
        model.t2d[tokens] = True
    model.embed_tokens.weight.copy_(target_model.get_input_embeddings().weight)
    model.lm_head.weight.copy_(target_model.lm_head.weight[tokens] * (1.5 if reduced else 1))
    return model


def _eagle3_draft(folder, family, variant, shape, target, target_model):
    """The model of `speculators`, saved in the layout of the EAGLE authors' checkpoints."""
    from speculators.models import eagle3

    shape = shape | {"num_hidden_layers": 1}
    layer_ids = [0, 1, 2]
    options = dict(
        draft_vocab_size=64 if variant else VOCAB, eagle_aux_hidden_state_layer_ids=layer_ids
    )
    config = eagle3.Eagle3SpeculatorConfig(
        transformer_layer_config=AutoConfig.for_model(
            "llama", **shape, attn_implementation="eager"
        ),
        speculators_config=speculators_config("eagle3", target),
        **options,
    )
    model = tie_to_target(randomize(eagle3.Eagle3DraftModel(config), seed=5), target_model)
    names = dict(architectures=["LlamaForCausalLMEagle3"])
    AutoConfig.for_model("llama", **shape, **options, **names).save_pretrained(folder)
    weights = {
        name.replace("layers.0.", "midlayer."): weight
        for name, weight in model.state_dict().items()
        if not name.startswith(("verifier_", "embed_tokens"))
    }
    save_file(weights, f"{folder}/model.safetensors")
    return model


def edit_config(source, folder, **changes):
    """A copy of a checkpoint's configuration, without its weights."""
    folder.mkdir(exist_ok=True)
    with open(f"{source}/config.json") as file:
        (folder / "config.json").write_text(json.dumps(json.load(file) | changes))
    return str(folder)
