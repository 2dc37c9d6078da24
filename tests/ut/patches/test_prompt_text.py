"""An answer's text holds nothing of its prompt, and loses nothing, however the prompt ends."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizer, PreTrainedTokenizerFast
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequest, detokenizer

from tests.support.checkpoints import byte_tokenizer

SPECIAL = "<eos>"


class PythonBytes(PreTrainedTokenizer):
    """As Kimi-K2's, which is written in Python and so gets vLLM's slow detokenizer."""

    vocab_size = 256

    def get_vocab(self):
        return {chr(byte): byte for byte in range(256)}

    def _convert_token_to_id(self, token):
        return ord(token)

    def _convert_id_to_token(self, index):
        return chr(index)

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens).encode("latin-1").decode(errors="replace")


def byte_level():
    """As Qwen's, GLM's and DeepSeek's. An unfinished character is one U+FFFD."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = byte_tokenizer()
    return tokenizer, tokenizer.convert_tokens_to_ids([bytes_to_unicode()[b] for b in range(256)])


def byte_fallback():
    """As Llama 2's. Each byte of an unfinished character is a U+FFFD."""
    pieces = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(pieces, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=SPECIAL), range(256)


def in_python():
    return PythonBytes(eos_token=SPECIAL), range(256)


@pytest.fixture(scope="module", params=[byte_level, byte_fallback, in_python])
def tokenizer_and_ids(request):
    """With the token id of each byte."""
    return request.param()


def text_of(make, tokenizer_and_ids, prompt, answer, **options):
    """The prompt is a list of bytes, among which SPECIAL may stand."""
    tokenizer, ids = tokenizer_and_ids
    request = EngineCoreRequest(
        request_id="0",
        prompt_token_ids=[tokenizer.eos_token_id if b == SPECIAL else ids[b] for b in prompt],
        mm_features=None,
        sampling_params=SamplingParams(**options),
        pooling_params=None,
        arrival_time=0,
        lora_request=None,
        cache_salt=None,
        data_parallel_rank=None,
    )
    stream = make(tokenizer, request)
    for byte in answer:
        if stream.update([ids[byte]], stop_terminated=False):
            break  # At a stop string.
    return stream.get_next_output_text(finished=True, delta=False)


def served_text(*args, **options):
    return text_of(detokenizer.IncrementalDetokenizer.from_new_request, *args, **options)


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        (b"Say A", b"Say", "Say"),
        ("Say \ufffd".encode(), b"AAA", "AAA"),
        ("Say \ufffd".encode(), b"Say", "Say"),
        ("\ufffd".encode() * 200, "\ufffdA".encode(), "\ufffdA"),
        ([*"Say \ufffd".encode(), SPECIAL], b"AAA", "AAA"),
        # Token ids, or truncation, can end a prompt inside a character.
        (b"Say \xe2\x82", b"\xacAAA", "€AAA"),
        (b"Say \xe2\x82", b"AAA", "AAA"),
    ],
)
def test_the_text_is_the_answers_alone(tokenizer_and_ids, prompt, answer, expected):
    assert served_text(tokenizer_and_ids, prompt, answer) == expected


def test_a_special_token_that_is_shown_stays_in_the_prompt(tokenizer_and_ids):
    prompt = [*b"Say", SPECIAL, *b"a\xe2\x82"]
    assert served_text(tokenizer_and_ids, prompt, b"\xacA", skip_special_tokens=False) == "€A"


def test_a_stop_string_in_the_prompt_stops_nothing(tokenizer_and_ids):
    assert served_text(tokenizer_and_ids, "Say.\ufffd".encode(), b"AA.A", stop=".") == "AA"


def test_any_cut_of_a_text(tokenizer_and_ids):
    generator = random.Random(0)
    for _ in range(300):
        text = "".join(generator.choices("aé€😀\ufffd", k=6)) + "."
        cut = generator.randrange(1, len(encoded := text.encode()))
        in_prompt = encoded[:cut].decode(errors="ignore")
        if cut > len(in_prompt.encode()) and text[len(in_prompt)] == "\ufffd":
            continue  # Cut inside a U+FFFD, it reads the same unfinished as finished.
        served = served_text(tokenizer_and_ids, encoded[:cut], encoded[cut:])
        assert served == text.removeprefix(in_prompt), (text, cut)


def test_prompt_text():
    """vLLM's fast detokenizer still repeats the prompt, and its slow one drops a character."""
    from vllm_ascend.patches import prompt_text

    fast, slow = prompt_text.FastIncrementalDetokenizer, prompt_text.SlowIncrementalDetokenizer
    assert text_of(fast, byte_level(), "Say \ufffd".encode(), b"AAA") == "Say \ufffdAAA"
    assert text_of(slow, in_python(), b"Say \xe2\x82", b"\xacAAA") == "AAA"
