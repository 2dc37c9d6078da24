"""Whether a draft belongs to its target. trainers.py has put it into one form by now."""

from collections.abc import Iterator

from transformers import PreTrainedConfig
from vllm.config import ModelConfig, SpeculativeConfig
from vllm.model_executor.models.interfaces import supports_eagle3

from vllm_ascend.attention.kinds import kinds_of
from vllm_ascend.attention.latent.kind import LatentKind
from vllm_ascend.attention.latent.limits import MAX_ROWS
from vllm_ascend.checkpoints.trainers import DEEPSPEC_EAGLE3, STREAMS
from vllm_ascend.models.families import DRAFTS
from vllm_ascend.spec_decode.options import model_draft_tokens, setting_of_drafts

MARKOV_HEADS = ("vanilla", "gated", "rnn")


def causes(spec: SpeculativeConfig) -> Iterator[str]:
    """Why this draft cannot serve beside this target, in a sentence each."""
    draft = spec.draft_model_config
    target = spec.target_model_config
    if draft.architecture not in DRAFTS:
        yield (
            f"The draft architecture {draft.architecture} is not supported on Ascend. "
            f"Use one of {', '.join(DRAFTS)}."
        )
        return
    if not hasattr(draft.hf_config, "saved"):  # vLLM has guessed from the folder's name.
        yield f'The draft {draft.model} does not state its method. Set "method" beside "model".'
        return
    for feature in _unsupported(draft.hf_config):
        yield f"The draft {draft.model} has {feature}, which is not supported on Ascend."
    for of_draft, of_target in _mismatches(spec):
        yield (
            f"The draft {draft.model} {of_draft}, but the model {target.model} {of_target}. "
            "Use a draft that was trained for this model."
        )
    if draft.hf_config.is_latent:
        yield from _latent_causes(spec)
    if spec.method != "eagle3" and "mask_token_id" not in draft.hf_config.saved:
        yield f'The draft {draft.model} names no "mask_token_id" in its config.json. Add it.'
    if spec.uses_aux_hidden_states and not _shows_its_layers(target):
        yield (
            f"vLLM's {target.architecture} does not give its layers' states to a draft. "
            "Use --model-impl transformers, the method ngram, or mtp if the model has such a layer."
        )


def ngram_causes(spec: SpeculativeConfig) -> Iterator[str]:
    if spec.speculator_options:
        yield (
            f"The method {spec.method} has no draft model for speculator_options to add lookup "
            "to. Remove them, or use dflash, dspark, eagle3 or mtp."
        )


def _latent_causes(spec: SpeculativeConfig) -> Iterator[str]:
    draft = spec.draft_model_config
    # Only such a target is held to the limits of the draft's operator.
    if not any(isinstance(kind, LatentKind) for kind in kinds_of(spec.target_model_config)):
        yield (
            f"The draft {draft.model} has latent attention (MLA), which Ascend serves only beside "
            "a model that has it too, without an indexer. Use a draft with ordinary attention."
        )
    if spec.method != "eagle3":
        max_tokens = MAX_ROWS if draft.hf_config.sample_from_anchor else MAX_ROWS - 1
        if model_draft_tokens(spec) > max_tokens:
            yield (
                f"The block of a draft with latent attention (MLA) has at most {MAX_ROWS} rows. "
                f"Set {setting_of_drafts(spec)} to at most {max_tokens}."
            )


def _unsupported(config: PreTrainedConfig) -> Iterator[str]:
    saved = config.saved
    architecture = saved["architectures"][0]
    head = saved.get("projector_type", "domino" if architecture == "DominoDraftModel" else "dflash")
    if head not in ("dflash", "dspark"):
        yield f"a {head} head"
    if saved.get("markov_rank") and config.markov_head_type not in MARKOV_HEADS:
        yield f"the Markov head {config.markov_head_type!r}"
    if architecture == DEEPSPEC_EAGLE3 and config.num_hidden_layers > 1:
        yield f"{config.num_hidden_layers} layers that each read the embedding"
    if saved.get("dspark_use_dense_ffn") is False:
        yield "experts (dspark_use_dense_ffn is false)"
    if saved.get("dspark_hybrid_context_fusion"):
        yield "dspark_hybrid_context_fusion"
    if config.aux_hidden_stream not in STREAMS:
        yield f'the "aux_hidden_stream" {config.aux_hidden_stream!r}'
    if config.is_latent:
        if "q_lora_rank" not in saved:
            yield 'latent attention without a "q_lora_rank"'
        if saved.get("mla_use_output_gate"):
            yield "gated latent attention"
        if saved.get("rope_interleave") is False:
            yield "latent attention without interleaved rotary pairs"


def _mismatches(spec: SpeculativeConfig) -> Iterator[tuple[str, str]]:
    """What the draft was made for, paired with what the target has in its place."""
    config = spec.draft_model_config.hf_config
    target = spec.target_model_config

    hidden_size = target.get_hidden_size()
    draft_hidden_sizes = {config.saved.get("target_hidden_size", config.hidden_size)}
    if spec.method != "eagle3":  # Only EAGLE3 is ever trained with an embedding of its own.
        draft_hidden_sizes.add(config.hidden_size)
    for draft_hidden_size in draft_hidden_sizes - {hidden_size}:
        yield f"has a hidden size of {draft_hidden_size}", f"has {hidden_size}"

    vocab_size = target.get_vocab_size()
    draft_vocab_size = max(config.vocab_size, config.saved.get("draft_vocab_size", 0))
    if draft_vocab_size != vocab_size:
        yield f"has a vocabulary of {draft_vocab_size}", f"has {vocab_size}"
    mask_token_id = config.saved.get("mask_token_id", 0)
    if mask_token_id not in range(vocab_size):
        yield f"has the mask token {mask_token_id!r}", f"has a vocabulary of {vocab_size}"

    num_layers = target.get_total_num_hidden_layers()
    layer_ids = config.eagle_aux_hidden_state_layer_ids if spec.uses_aux_hidden_states else ()
    if not all(0 <= layer_id <= num_layers for layer_id in layer_ids):
        yield f"reads the target layers {config.saved_layer_ids}", f"has {num_layers} layers"
    # This is often the only sign of a draft for another size of the family. Some drafts, such as
    # Mistral's, count only the layers that they read.
    for key in ("num_target_layers", "target_num_hidden_layers"):
        trained_layers = config.saved.get(key, num_layers)
        if trained_layers not in (num_layers, len(layer_ids)):
            yield f'was trained on {trained_layers!r} layers ("{key}")', f"has {num_layers}"


def _shows_its_layers(target: ModelConfig) -> bool:
    model_class, _ = target.registry.resolve_model_cls(target.architectures, target)
    return supports_eagle3(model_class)
