"""Gives the right text after a prompt that ends in U+FFFD, or inside a character.

Cause: the detokenizers take a final U+FFFD for an unfinished character. The fast one then holds
the whole prompt back, and emits it with the answer. The slow one counts it as emitted, and so
drops the character that the answer completes. Remove when both emit just what the answer adds.
"""

import functools
from collections.abc import Callable
from os.path import commonprefix
from typing import Any, TypeVar

from transformers import TokenizersBackend
from typing_extensions import override
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine import EngineCoreRequest, detokenizer
from vllm.v1.engine.detokenizer import (
    BaseIncrementalDetokenizer,
    FastIncrementalDetokenizer,
    SlowIncrementalDetokenizer,
    get_decode_stream_seed,
)

UNFINISHED = "\ufffd"
MOST_UNFINISHED_TOKENS = 3  # A character has up to four bytes.

Token = TypeVar("Token", int, str)  # The fast detokenizer holds ids, and the slow one strings.


class _DropsHeldPrompt(BaseIncrementalDetokenizer):
    """A mixin, for a detokenizer that emits the prompt's tail with the answer's first text."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._held_texts: list[str] = []

    def _expect_tail(self, tail: list[Token], decode: Callable[[list[Token]], str]) -> None:
        """Notes its text, and then its text without each token that may be part of a character."""
        cuts = range(min(MOST_UNFINISHED_TOKENS, len(tail)) + 1)
        self._held_texts = [decode(tail[: len(tail) - cut]) for cut in cuts]

    @override
    def decode_next(self, next_token_id: int) -> str:
        text = super().decode_next(next_token_id)  # type: ignore[safe-super]
        if not (text and self._held_texts):
            return text
        held = self._held_texts
        self._held_texts = []
        # The two texts diverge where the answer completes the prompt's last character.
        common = commonprefix([text, held[0]])
        # Under byte fallback they diverge earlier, as that character garbles those before it.
        finished = next(filter(text.startswith, held), "")
        return text[max(len(common), len(finished)) :]


class _Fast(_DropsHeldPrompt, FastIncrementalDetokenizer):
    def __init__(self, tokenizer: TokenizersBackend, request: EngineCoreRequest) -> None:
        super().__init__(tokenizer, request)
        skip_special = self.skip_special_tokens
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=skip_special)
        tail = get_decode_stream_seed(self.tokenizer, request.prompt_token_ids, skip_special)
        if tail and decode(tail).endswith(UNFINISHED):
            self._expect_tail(tail, decode)


class _Slow(_DropsHeldPrompt, SlowIncrementalDetokenizer):
    def __init__(self, tokenizer: TokenizerLike, request: EngineCoreRequest) -> None:
        super().__init__(tokenizer, request)
        tail = self.tokens[self.prefix_offset : self.read_offset]
        if not tokenizer.convert_tokens_to_string(tail).endswith(UNFINISHED):
            return
        added = tokenizer.get_added_vocab()
        while any(token in added for token in tail):  # vLLM would put spaces around these.
            del tail[0]
        # With this it holds the tail back, as the fast one does.
        self.prefix_offset = self.read_offset = self.read_offset - len(tail)
        self._expect_tail(tail, tokenizer.convert_tokens_to_string)


def apply() -> None:
    detokenizer.FastIncrementalDetokenizer = _Fast  # type: ignore[misc]
    detokenizer.SlowIncrementalDetokenizer = _Slow  # type: ignore[misc]
