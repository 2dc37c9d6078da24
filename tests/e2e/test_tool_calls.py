"""Tool calls through a real server that speculates. The model is random: only a grammar helps."""

import json

import openai
import pytest

from tools.server import serve

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "parameters": PARAMETERS, "strict": True}
REQUEST = dict(
    model="tiny",
    messages=[{"role": "user", "content": "Weather?"}],
    tools=[{"type": "function", "function": WEATHER}],
    tool_choice={"type": "function", "function": {"name": "weather"}},
    max_tokens=200,
    seed=0,
)


@pytest.fixture(scope="module")
def client(checkpoints):
    target = checkpoints.target()
    flags = {
        "served-model-name": "tiny",
        "dtype": "bfloat16",
        "max-model-len": 512,
        "max-num-seqs": 2,
        "kv-cache-memory-bytes": 64 << 20,
        "tool-call-parser": "hermes",
        "speculative-config": json.dumps(checkpoints.speculation("dflash", target)),
        "structured-outputs-config": '{"backend": "xgrammar", "disable_any_whitespace": true}',
    }
    options = (f"--{key}={value}" for key, value in flags.items())
    with serve(target, "--enable-auto-tool-choice", *options) as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def assert_calls_weather(name: str, arguments: str) -> None:
    assert name == "weather"
    assert json.loads(arguments) in ({"city": "Paris"}, {"city": "Oslo"})


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_named_tool_is_called_with_valid_arguments(client, temperature):
    reply = client.chat.completions.create(**REQUEST, temperature=temperature)
    call = reply.choices[0].message.tool_calls[0]
    assert_calls_weather(call.function.name, call.function.arguments)


def test_a_tool_call_streams(client):
    chunks = client.chat.completions.create(**REQUEST, stream=True)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    parts = [call.function for call in calls if call.index == 0]
    assert_calls_weather(parts[0].name, "".join(part.arguments or "" for part in parts))
