"""What planning must know of n-gram layers. Each comes before a layer's own attention."""

from collections.abc import Iterator

from vllm.config import ModelConfig

from vllm_ascend.attention.kind import AttentionKind

MAX_NGRAM_SIZE = 8  # A token's n-gram is one write of 32 bytes.
TAPS = 4
MAX_STREAM_WIDTH = 4096  # A kernel norms one residual stream at once.


def _layers_of(model: ModelConfig) -> list[int]:
    """config.json counts them from 1."""
    return [number - 1 for number in getattr(model.hf_text_config, "ple_layer_ids", None) or ()]


class NgramKind(AttentionKind):
    features = ("an n-gram table",)
    gathers_rows = True

    def is_used_by(self, model: ModelConfig) -> bool:
        return bool(_layers_of(model))

    def unsupported_sizes(self, model: ModelConfig) -> Iterator[str]:
        text = model.hf_text_config
        if text.ngram_size > MAX_NGRAM_SIZE:
            yield f"n-grams of {text.ngram_size} tokens, and Ascend's have {MAX_NGRAM_SIZE} at most"
        if text.ple_conv_kernel_size != TAPS:
            yield f"ple_conv_kernel_size {text.ple_conv_kernel_size}, and Ascend takes only {TAPS}"
        if text.hidden_size > MAX_STREAM_WIDTH:
            yield f"residual streams of {text.hidden_size}, and Ascend takes {MAX_STREAM_WIDTH}"

    def extra_pieces(self, model: ModelConfig, layers: range) -> int:
        return sum(layer in layers for layer in _layers_of(model))
