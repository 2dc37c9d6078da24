"""The commands of the cluster page and of the manifests, on two hosts, with tiny models."""

import contextlib
import json
import re
import time

import httpx
import pytest

from tests.support import latent, manifests, manual
from tests.support.disaggregation import needs_mooncake  # noqa: F401
from tests.support.hosts import ADDRESSES, EVERY_ADDRESS, IN_FP32, needs_root, two_hosts
from tests.support.reference import Answer, assert_greedy, random_prompts

pytestmark = [pytest.mark.nightly, pytest.mark.software_npu, needs_root]
KEY = "a test's key"
PROMPTS = random_prompts([9, 300, 40])
SMALL = [
    "--dtype=float32",
    "--max-num-seqs=4",
    "--max-model-len=512",
    "--kv-cache-memory-bytes=64M",
    '--compilation-config={"prefill_cudagraph_capture_token_sizes": [16]}',
]
ROUTER = str(manifests.DEPLOY / "router.py")


def from_the_page(heading):
    """Each command, with the variables that the page sets on its node."""
    (export,) = manual.commands("cluster.md", "Name each node's address")
    found = []
    for index, words in enumerate(manual.commands("cluster.md", heading)):
        address = ADDRESSES[index % 2]
        env = dict(word.replace(ADDRESSES[0], address).split("=") for word in export[1:])
        found.append((words, env | IN_FP32 | {"VLLM_API_KEY": KEY, "RAY_AUTH_TOKEN": "ab" * 32}))
    return found


def from_the_manifest(name):
    found = []
    for index, pod in enumerate(manifests.pods(name)):
        group = {"LWS_LEADER_ADDRESS": "leader", "LWS_WORKER_INDEX": str(index)}
        words, env = manifests.as_the_kubelet_runs(pod, ADDRESSES[index % 2], KEY, group)
        found.append((words, env | IN_FP32))
    return found


def shrunk(words, target, draft=""):
    """A `vllm serve` line for one card of each node. Of a flag given twice, the last counts."""
    flags = [re.sub(r'z-lab/[^"]*', draft, flag) for flag in words[3:]]
    return [*words[:2], target, *flags, "--tensor-parallel-size=1", *SMALL]


def ask(url, prompt, headers=None, key=KEY):
    body = {"prompt": prompt, "temperature": 0, "logprobs": Answer.TOP, **Answer.API_OPTIONS}
    headers = {"Authorization": f"Bearer {key}"} | (headers or {})
    return httpx.post(f"{url}/v1/completions", json=body, headers=headers, timeout=120)


def answer_of(response):
    return Answer.of_choice(response.raise_for_status().json()["choices"][0])


def open_to_all(host):
    """The ports on which it listens at every address."""
    listeners = host.listeners()
    print(host.address, sorted(listeners.items()))
    return {port for port, address in listeners.items() if address == EVERY_ADDRESS}


@pytest.mark.parametrize("split", ["-tp", "-pp"])
def test_one_replica_on_two_nodes(checkpoints, split):
    target = checkpoints.target("qwen3")
    speculation = json.dumps(checkpoints.speculation("dflash", target))
    command = ["vllm", "serve", target, split, "2", "--speculative-config", speculation, *SMALL]
    command += ["--nnodes", "2", "--master-addr", ADDRESSES[0]]
    with (
        two_hosts() as (first, second),
        first.launch(*command, env=IN_FP32) as server,
        second.launch(*command, "--node-rank", "1", "--headless", env=IN_FP32),
        first.entered(),
    ):
        server.wait_until_ready(600)
        answers = [answer_of(ask(server.url, prompt)) for prompt in PROMPTS]
        open_to_all(first), open_to_all(second)
    assert_greedy(checkpoints.models[target], PROMPTS, answers, exact=True)


@pytest.mark.parametrize(
    "commands",
    [from_the_page("One model on two nodes"), from_the_manifest("two-nodes")],
    ids=["page", "manifest"],
)
def test_data_parallelism_on_two_nodes(checkpoints, commands):
    target = latent.write(checkpoints, "v3")
    with two_hosts(names=(["leader"], [])) as hosts, contextlib.ExitStack() as stack:
        server, _ = (
            stack.enter_context(host.launch(*shrunk(words, target), env=env))
            for host, (words, env) in zip(hosts, commands, strict=True)
        )
        stack.enter_context(hosts[1].entered())
        server.wait_until_ready(600)
        assert ask(server.url, PROMPTS[0], key="wrong").status_code == 401
        for rank in ("0", "1"):
            chosen = {"X-data-parallel-rank": rank}
            answers = [answer_of(ask(server.url, prompt, chosen)) for prompt in PROMPTS]
            assert_greedy(checkpoints.models[target], PROMPTS, answers, exact=True)
        assert server.metrics()["vllm:spec_decode_num_drafts_total"]
        assert httpx.get(f"{server.url}/health_generate", timeout=60).is_success
        open_to_all(hosts[0]), open_to_all(hosts[1])


@pytest.mark.parametrize(
    "commands",
    [from_the_page("Prefill and decode on separate nodes"), from_the_manifest("disaggregated")],
    ids=["page", "manifest"],
)
@pytest.mark.usefixtures("needs_mooncake")
def test_a_pair_behind_the_router(checkpoints, commands):
    target = checkpoints.target("qwen3")
    draft = checkpoints.draft("dflash", target)
    *servers, (router_words, router_env) = commands
    names = (["qwen3-8b-prefill"], ["qwen3-8b-decode"])
    with two_hosts(names) as hosts, contextlib.ExitStack() as stack:
        prefill, decode = (
            stack.enter_context(host.launch(*shrunk(words, target, draft), env=env))
            for host, (words, env) in zip(hosts, servers, strict=True)
        )
        # The router starts at once, as its pod would. It shares the first node, so it needs a port.
        command = [router_words[0], ROUTER, *router_words[2:], "--port=30000"]
        command.append("--worker-startup-check-interval=1")
        router = stack.enter_context(hosts[0].launch(*command, port=30000, env=router_env))
        stack.enter_context(hosts[1].entered())
        prefill.wait_until_ready(600)
        decode.wait_until_ready(600)
        with httpx.Client(transport=httpx.HTTPTransport(retries=9)) as client:
            for route in ("v1/completions", "invocations"):
                without_key = client.post(f"{router.url}/{route}", json={"prompt": "a"})
                assert without_key.status_code == 401
        assert ask(router.url, PROMPTS[0], key="wrong").status_code == 401
        answers = [answer_of(ask(router.url, prompt)) for prompt in PROMPTS]
        assert_greedy(checkpoints.models[target], PROMPTS, answers, exact=True)
        transferred = decode.metrics()["vllm:external_prefix_cache_hits_total"]
        assert transferred >= sum(len(prompt) - 1 for prompt in PROMPTS)
        for probe in (prefill, decode):  # The kubelet has no key.
            assert httpx.get(f"{probe.url}/health_generate", timeout=60).is_success
        assert answer_of(ask(router.url, PROMPTS[1])) == answers[1]
        # As the page's table of ports says.
        exposed = open_to_all(hosts[0]) | open_to_all(hosts[1])
        assert exposed - {8000, 30000} <= set(range(15000, 17001))
        assert hosts[0].listeners()[8998] == hosts[0].address


def test_ray_starts_the_workers_on_two_nodes(checkpoints):
    target = checkpoints.target("qwen3")
    (head, head_env), (other, other_env), (words, env) = from_the_page("Ray")
    # Ray finds cards by their device files, which the software NPU has none of.
    one_card = [
        '--resources={"NPU": 1}',
        "--num-cpus=1",
        "--object-store-memory=80000000",
        "--block",
    ]
    command = shrunk(words, target, checkpoints.draft("dflash", target))
    with two_hosts() as (first, second), contextlib.ExitStack() as stack:
        ray = stack.enter_context(first.launch(*head, *one_card, "--block", env=head_env))
        while "Ray runtime started" not in ray.log:
            assert ray.process.poll() is None
            time.sleep(0.5)
        stack.enter_context(second.launch(*other, *one_card, "--block", env=other_env))
        server = stack.enter_context(first.launch(*command, env=env))
        stack.enter_context(second.entered())
        server.wait_until_ready(600)
        answers = [answer_of(ask(server.url, prompt)) for prompt in PROMPTS]
        assert_greedy(checkpoints.models[target], PROMPTS, answers, exact=True)
        assert server.metrics()["vllm:spec_decode_num_drafts_total"]
        assert f"ip={second.address}" in server.log  # Ray marks the lines of another node's worker.
