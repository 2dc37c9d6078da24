"""`vllm serve` on two hosts, with the official tutorials' settings, behind real proxies."""

import contextlib
import json
import os
import sys

import httpx
import pytest

from tests.support.disaggregation import needs_mooncake  # noqa: F401
from tests.support.hosts import IN_FP32, needs_root, two_hosts
from tests.support.reference import Answer, assert_greedy, random_prompts

pytestmark = [
    pytest.mark.nightly,
    pytest.mark.software_npu,
    needs_root,
    pytest.mark.usefixtures("needs_mooncake"),
]
KV_PORT = 30000
# The official plugin's examples/disaggregated_prefill_v1/load_balance_proxy_server_example.py.
OFFICIAL_PROXY = os.environ.get("OFFICIAL_PROXY")


def as_in_the_tutorials(role, kv_port, engine_id):
    sizes = {"prefill": {"dp_size": 2, "tp_size": 1}, "decode": {"dp_size": 1, "tp_size": 1}}
    settings = {
        "kv_connector": "MooncakeConnectorV1",
        "kv_role": role,
        "kv_port": str(kv_port),
        "engine_id": engine_id,
        "kv_connector_extra_config": {"use_ascend_direct": True} | sizes,
    }
    return "--kv-transfer-config", json.dumps(settings)


class Cluster:
    """A server for each of two data-parallel ranks prefills on one host. The other decodes."""

    def __init__(self, checkpoints, stack):
        target = checkpoints.target("qwen3_moe")
        self.model = checkpoints.models[target]
        self.first, self.second = stack.enter_context(two_hosts())
        speculation = json.dumps(checkpoints.speculation("dflash", target))
        serve = ["vllm", "serve", target, "--speculative-config", speculation]
        serve += ["--max-num-seqs", "2", "--max-model-len", "512", "--served-model-name", "tiny"]
        serve += ["--kv-cache-memory-bytes", "64M", "--dtype", "float32"]
        self.prefillers = []
        for rank in range(2):
            port = 7100 + rank
            flags = ["--host", self.first.address, "--port", str(port), "--enforce-eager"]
            flags += ["--data-parallel-size", "2", "--data-parallel-rank", str(rank)]
            flags += ["--data-parallel-address", self.first.address, "--enable-expert-parallel"]
            flags += as_in_the_tutorials("kv_producer", KV_PORT, "0")
            server = self.first.launch(*serve, *flags, port=port, env=IN_FP32)
            self.prefillers.append(stack.enter_context(server))
        flags = ["--host", self.second.address, *as_in_the_tutorials("kv_consumer", 30100, "1")]
        self.decoder = stack.enter_context(self.second.launch(*serve, *flags, env=IN_FP32))
        with self.second.entered():
            for server in (*self.prefillers, self.decoder):
                server.wait_until_ready(600)

    @contextlib.contextmanager
    def behind(self, *command, health="/health"):
        """Yields a client of that proxy."""
        listen = ("--host", self.second.address, "--port", "9000")
        with (
            self.second.launch(*command, *listen, port=9000) as proxy,
            self.first.entered(),
            httpx.Client(base_url=proxy.url, timeout=120) as client,
        ):
            proxy.wait_until_ready(120, health)
            yield client


@pytest.fixture(scope="module")
def cluster(checkpoints):
    with contextlib.ExitStack() as stack:
        yield Cluster(checkpoints, stack)


def prefilled_tokens(server):
    """How many tokens of prompts it has computed itself."""
    metrics = server.metrics()
    return metrics["vllm:prompt_tokens_total"] - metrics["vllm:prompt_tokens_cached_total"]


def assert_serves(cluster, client, seed):
    """Returns how many tokens each prefill server computed."""
    prompts = random_prompts([200, 40, 129, 7], seed=seed)
    before = [prefilled_tokens(server) for server in (cluster.decoder, *cluster.prefillers)]
    options = {"model": "tiny", "temperature": 0, "max_tokens": 6, "ignore_eos": True}

    def complete(prompt, **more):
        body = options | {"prompt": prompt, "logprobs": Answer.TOP} | Answer.API_OPTIONS | more
        choices = client.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        return list(map(Answer.of_choice, choices))

    answers = complete(prompts[0]) + complete(prompts[1:3])
    answers += complete(prompts[3], n=2, temperature=1, top_k=1)
    assert_greedy(cluster.model, prompts + prompts[3:], answers, exact=True)
    chat = options | {"messages": [{"role": "user", "content": f"Say {seed}."}], "stream": True}
    events = client.post("/v1/chat/completions", json=chat).raise_for_status().text
    assert '"finish_reason":"length"' in events.replace(" ", "")

    after = [prefilled_tokens(server) for server in (cluster.decoder, *cluster.prefillers)]
    on_decoder, *on_prefillers = (new - old for old, new in zip(before, after, strict=True))
    assert on_decoder == 6
    return on_prefillers


@pytest.mark.parametrize("protocol", ["mooncake", "nixl"])
def test_behind_vllms_router(cluster, protocol):
    """Under nixl it passes on what the prefill server returns, as the official proxy does."""
    command = ["vllm-router", "--vllm-pd-disaggregation", "--kv-connector", protocol]
    command += ["--policy", "round_robin", "--decode", cluster.decoder.url]
    command += ["--worker-startup-check-interval", "1"]
    for rank, server in enumerate(cluster.prefillers):
        command += ["--prefill", server.url, str(KV_PORT + rank)]
    with cluster.behind(*command) as client:
        assert all(assert_serves(cluster, client, seed=len(protocol)))


@pytest.mark.skipif(not OFFICIAL_PROXY, reason="set OFFICIAL_PROXY to the official plugin's script")
@pytest.mark.parametrize("first", [0, 1])
def test_behind_the_official_proxy(cluster, first):
    """While no prefill server is busy, it picks the first in its list."""
    ports = map(str, (7100 + first, 7101 - first))
    command = [sys.executable, OFFICIAL_PROXY, "--prefiller-ports", *ports]
    command += ["--prefiller-hosts", cluster.first.address, cluster.first.address]
    command += ["--decoder-hosts", cluster.second.address, "--decoder-ports", "8000"]
    with cluster.behind(*command, health="/healthcheck") as client:
        assert assert_serves(cluster, client, seed=first)[first]


def test_a_client_is_told_what_went_wrong(cluster):
    body = {"model": "tiny", "prompt": "Hello", "max_tokens": 2}
    nowhere = {
        "do_remote_prefill": True,
        "transfer_id": "a",
        "remote_engine_id": "0",
        "remote_bootstrap_addr": f"http://{cluster.first.address}:{KV_PORT + 2}",
    }
    with cluster.first.entered():
        url = f"{cluster.decoder.url}/v1/completions"
        direct = httpx.post(url, json=body)
        lost = httpx.post(url, json=body | {"kv_transfer_params": nowhere}, timeout=60)
    assert direct.status_code == 400 and "This is a decode server" in direct.text
    assert lost.status_code == 500 and "no bootstrap server at" in lost.text


def test_the_bootstrap_servers_listen_only_on_the_hosts_address(cluster):
    listeners = cluster.first.listeners()
    assert listeners[KV_PORT] == listeners[KV_PORT + 1] == cluster.first.address
