"""Whether a draft belongs to its target. trainers.py has put it into one form by now."""

from collections.abc import Iterator

from transformers import PreTrainedConfig
from vllm.config import ModelConfig, SpeculativeConfig
from vllm.model_executor.models.interfaces import supports_eagle3

from vllm_ascend.checkpoints.trainers import DEEPSPEC_EAGLE3
from vllm_ascend.models.families import DRAFTS

MARKOV_HEADS = ("vanilla", "gated", "rnn")


def causes(spec: SpeculativeConfig) -> Iterator[str]:
    """Why this draft cannot serve beside this target, in a sentence each."""
    draft, target = spec.draft_model_config, spec.target_model_config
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
    for drafts, targets in _mismatches(spec):
        yield (
            f"The draft {draft.model} {drafts}, but the model {target.model} {targets}. "
            "Use a draft that was trained for this model."
        )
    if spec.method != "eagle3" and "mask_token_id" not in draft.hf_config.saved:
        yield f'The draft {draft.model} names no "mask_token_id" in its config.json. Add it.'
    if spec.uses_aux_hidden_states and not _shows_its_layers(target):
        yield (
            f"vLLM's {target.architecture} does not give its layers' states to a draft. "
            "Use --model-impl transformers, the method ngram, or mtp if the model has such a layer."
        )


def _unsupported(config: PreTrainedConfig) -> Iterator[str]:
    saved = config.saved
    name = saved["architectures"][0]
    head = saved.get("projector_type", "domino" if name == "DominoDraftModel" else "dflash")
    if head not in ("dflash", "dspark"):
        yield f"a {head} head"
    if saved.get("markov_rank") and config.markov_head_type not in MARKOV_HEADS:
        yield f"the Markov head {config.markov_head_type!r}"
    if name == DEEPSPEC_EAGLE3 and config.num_hidden_layers > 1:
        yield f"{config.num_hidden_layers} layers that each read the embedding"


def _mismatches(spec: SpeculativeConfig) -> Iterator[tuple[str, str]]:
    config, target = spec.draft_model_config.hf_config, spec.target_model_config
    width, vocabulary = target.get_hidden_size(), target.get_vocab_size()
    widths = {config.saved.get("target_hidden_size", config.hidden_size)}
    if spec.method != "eagle3":  # Only EAGLE3 is ever trained with an embedding of its own.
        widths.add(config.hidden_size)
    for other in widths - {width}:
        yield f"has a hidden size of {other}", f"has {width}"
    if (size := max(config.vocab_size, config.saved.get("draft_vocab_size", 0))) != vocabulary:
        yield f"has a vocabulary of {size}", f"has {vocabulary}"
    if (mask := config.saved.get("mask_token_id", 0)) not in range(vocabulary):
        yield f"has the mask token {mask!r}", f"has a vocabulary of {vocabulary}"
    layers = target.get_total_num_hidden_layers()
    states = config.eagle_aux_hidden_state_layer_ids if spec.uses_aux_hidden_states else ()
    if not all(0 <= state <= layers for state in states):
        yield f"reads the target layers {config.saved_layer_ids}", f"has {layers} layers"
    # Often the only sign of another size of the family. Mistral's drafts count the layers read.
    if (depth := config.saved.get("num_target_layers", layers)) not in (layers, len(states)):
        yield f'was trained on {depth!r} layers ("num_target_layers")', f"has {layers}"


def _shows_its_layers(target: ModelConfig) -> bool:
    model, _ = target.registry.resolve_model_cls(target.architectures, target)
    return supports_eagle3(model)
