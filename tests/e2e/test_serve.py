"""Real servers, started as a user starts them."""

import json
import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import latent
from tests.support.checkpoints import SMOL
from tests.support.engine import EXACT, Engine, greedy
from tests.support.production import assert_alerts_have_their_series, assert_probes_pass
from tests.support.quantiles import assert_as_close_as_transformers
from tests.support.reference import Answer, assert_greedy, random_prompts
from tools.fit_draft.prompts import HELD_OUT
from tools.server import serve
from vllm_ascend.cli import demo

README = Path(__file__).parents[2] / "README.md"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
SCORED = dict(temperature=0, logprobs=Answer.TOP, extra_body=Answer.API_OPTIONS)


@pytest.fixture(scope="module")
def smol():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", timeout=600)


def answers_in(reply):
    return [Answer.of_choice(choice.model_dump()) for choice in reply.choices]


@pytest.mark.parametrize("method", ["dflash", pytest.param("dspark", marks=pytest.mark.nightly)])
def test_the_demo_answers_chats_with_accepted_drafts(smol, method):
    env = {name: value for name, value in os.environ.items() if name != "VLLM_ASCEND_SIM"}
    with serve("--method", method, program=("vllm-ascend", "demo"), env=env) as server:
        chat = client_of(server).chat.completions
        request = dict(model=SMOL, messages=CHAT, temperature=0, max_tokens=24)
        whole = chat.create(**request, extra_body={"return_token_ids": True})
        again = client_of(server).completions.create(
            model=SMOL, prompt=whole.prompt_token_ids, max_tokens=24, **SCORED
        )
        pieces = [c.choices[0].delta.content or "" for c in chat.create(**request, stream=True)]
        curl = re.search(r"^curl .*?'$", README.read_text(), re.MULTILINE | re.DOTALL)[0]
        curl = curl.replace("http://127.0.0.1:8000", server.url)
        answer = subprocess.run(curl, shell=True, capture_output=True, check=True).stdout
        assert json.loads(answer)["choices"][0]["message"]["content"]
        assert server.metrics()[ACCEPTED] > 0
        assert_probes_pass(server)
        assert_alerts_have_their_series(server)
        log = server.log

    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert "".join(pieces) == choice.message.content and len(pieces) > 2
    assert_greedy(smol, [whole.prompt_token_ids], answers_in(again), exact=False)
    assert f"vllm serve {SMOL} --host 127.0.0.1" in log
    assert ("using the software NPU" in log) == EXACT
    assert "FULL_AND_PIECEWISE graphs for decode batches up to 4 (4 target, 4 draft" in log


@pytest.mark.parametrize(
    ("method", "eager"),
    [
        ("dspark", False),
        *(
            pytest.param(*case, marks=pytest.mark.nightly)
            for case in [(None, True), (None, False), ("dflash", True), ("dflash", False)]
        ),
    ],
)
def test_smollm2_equals_transformers(smol, method, eager):
    chats = [CHAT, [{"role": "user", "content": "Tell me about the moon."}]]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    with Engine(
        SMOL,
        speculative_config=demo.speculation(method) if method else None,
        enforce_eager=eager,
        max_num_seqs=2,
        max_num_batched_tokens=64,
    ) as engine:
        assert_greedy(smol, prompts, engine.tokens(prompts, greedy(16)), EXACT)
        assert (engine.counter(ACCEPTED.removesuffix("_total")) > 0) == bool(method)


def serve_many(checkpoints, flags, count):
    """Serves a small Qwen3 with these flags, checks `count` requests at once, returns the log."""
    target = checkpoints.target("qwen3")
    flags = flags.replace("DRAFT", json.dumps(checkpoints.draft("dflash", target)))
    prompts = random_prompts([3 + index % 5 for index in range(count)])
    env = os.environ | {"VLLM_ASCEND_SIM_GIB": "1"}
    with serve(target, *shlex.split(flags), env=env) as server, ThreadPoolExecutor(4) as pool:
        options = dict(max_tokens=8, **SCORED)
        create = client_of(server).completions.create
        quarters = [prompts[start::4] for start in range(4)]
        replies = pool.map(lambda part: create(model=target, prompt=part, **options), quarters)
        for part, reply in zip(quarters, replies, strict=True):
            assert_greedy(checkpoints.models[target], part, answers_in(reply), exact=False)
        assert server.metrics()[ACCEPTED] > 0
        return server.log


@pytest.mark.nightly
def test_deepseek_v3_with_its_mtp_layer(checkpoints):
    target, prompts = latent.write(checkpoints, "v3"), random_prompts([5, 40, 1, 130, 17, 4])
    mtp = json.dumps({"method": "mtp", "num_speculative_tokens": 3})
    flags = ["--dtype", "bfloat16", "--max-model-len", "512", "--max-num-seqs", "4"]
    with serve(target, *flags, "--speculative-config", mtp) as server:
        create = client_of(server).completions.create
        reply = create(model=target, prompt=prompts, max_tokens=36, **SCORED)
        assert server.metrics()[ACCEPTED] > 0
    assert_as_close_as_transformers(checkpoints.models[target], prompts, answers_in(reply))


REPORTED_FLAGS = """--max-num-seqs 256 --max-num-batched-tokens 2048 --no-enable-prefix-caching
    --async-scheduling --compilation-config '{"max_cudagraph_capture_size": 128}'
    --speculative-config '{"method":"dflash","model":DRAFT,"num_speculative_tokens":8}'"""


def test_a_budget_short_of_256_verifications(checkpoints):
    assert "227 of 256 requests admitted" in serve_many(checkpoints, REPORTED_FLAGS, count=256)


@pytest.mark.nightly
def test_the_same_flags_at_a_real_vocabulary_with_no_memory_flag(smol):
    flags = REPORTED_FLAGS.replace("DRAFT", json.dumps(demo.speculation("dflash")["model"]))
    chats = [[{"role": "user", "content": text}] for text in [*HELD_OUT, "Hi!", "Why is ice cold?"]]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    with serve(SMOL, *shlex.split(flags)) as server:
        create = client_of(server).completions.create
        reply = create(model=SMOL, prompt=prompts, max_tokens=16, **SCORED)
        assert server.metrics()[ACCEPTED] > 0
    assert len(prompts) == 18  # More than the 14 that have a graph.
    assert_greedy(smol, prompts, answers_in(reply), exact=False)


def test_the_tensor_parallel_deployment(checkpoints):
    log = serve_many(
        checkpoints,
        """--dtype bfloat16 --tensor-parallel-size 2 --gpu-memory-utilization 0.8
        --max-model-len 32768 --trust-remote-code --no-enable-prefix-caching --async-scheduling
        --additional-config '{"enable_cpu_binding": true}'
        --compilation-config '{"max_cudagraph_capture_size": 128}' --speculative_config
        '{"method":"dflash","model":DRAFT,"num_speculative_tokens":8,"draft_tensor_parallel_size":2}'
        """,
        count=32,
    )
    assert "256 of 256 requests admitted" in log
    assert re.search("WARNING.*graphs for only 14 of 256", log)
    assert log.count("'enable_cpu_binding' in --additional-config is not needed here") == 1


@pytest.mark.nightly
def test_default_flags_give_all_256_requests_graphs(checkpoints):
    log = serve_many(
        checkpoints,
        """--tensor-parallel-size 2
        --speculative-config '{"method":"dflash","model":DRAFT,"num_speculative_tokens":8}'""",
        count=256,
    )
    assert (
        "256 of 256 requests admitted; FULL_AND_PIECEWISE graphs for decode batches up to 256"
        in log
    )
