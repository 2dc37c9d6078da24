"""Blocks that leave the card and come back, and a real Mooncake store to hold them."""

import contextlib
import functools
import json
import subprocess
import tempfile
import time
from dataclasses import dataclass

import numpy as np

from tests.support import probe
from tests.support.engine import enter_network_of, greedy
from tests.support.reference import Answer, random_prompts
from tools.server import BIN
from vllm_ascend.cli.check.isolation import enter_private_network

MASTER_PORT = 50088
# The official tutorial's keys. Its protocol needs a card, and its sizes are whole GiB.
STORE_FILE = {
    "metadata_server": "P2PHANDSHAKE",
    "protocol": "tcp",
    "device_name": "",
    "master_server_address": f"127.0.0.1:{MASTER_PORT}",
    "global_segment_size": "128MB",
    "local_buffer_size": "16MB",
    "preferred_segment": False,
    "prefer_alloc_in_same_node": True,
}
NEW_TOKENS = 10
SHARED, *TAILS = random_prompts([256, 20, 140, 1], seed=7)
# Two share their first blocks. The last has one token left, which the scheduler pads with drafts.
PROMPTS = [SHARED + TAILS[0], SHARED + TAILS[1], SHARED[::-1] + TAILS[2]]


@dataclass(frozen=True)
class Store:
    master: subprocess.Popen
    file: str

    def options(self, name="MooncakeStoreConnector", **extra):
        """For an Engine. On a busy machine a lookup may need more than vLLM's one second."""
        transfer = dict(
            kv_connector=name,
            kv_role="kv_both",
            kv_connector_extra_config={"lookup_timeout_s": 60} | extra,
        )
        return dict(
            network=functools.partial(enter_network_of, self.master.pid),
            env={"MOONCAKE_CONFIG_PATH": self.file},
            kv_transfer_config=transfer,
        )


@contextlib.contextmanager
def running_store():
    """The master gets a network that engines then join, since they listen on every interface."""
    listen = ("--rpc_address", "127.0.0.1", "--metrics_host", "127.0.0.1")
    patience = ("--default_kv_lease_ttl", "120000", "--client_ttl", "600")
    command = [BIN / "mooncake_master", "--rpc_port", str(MASTER_PORT), *listen, *patience]
    with tempfile.NamedTemporaryFile("w") as file, tempfile.TemporaryFile() as log:
        json.dump(STORE_FILE, file)
        file.flush()
        master = subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=enter_private_network)
        try:
            yield Store(master, file.name)
        finally:
            master.kill()
            master.wait()


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def settle(llm):
    """A server goes on stepping while blocks are being saved, and `LLM` does not."""
    deadline = time.monotonic() + 120
    while scheduler_of(llm).has_requests():
        assert time.monotonic() < deadline, "Blocks are still being saved."
        llm.llm_engine.step()


def forget(engine):
    """Afterwards the card holds nothing of any prompt."""
    engine.call(settle)
    assert engine.call(lambda llm: llm.reset_prefix_cache())
    engine.on_workers(probe.poison_cache)


def loaded_bytes(llm):
    """What vLLM's metrics say has come from the host, and from the store."""
    from vllm.v1.metrics.reader import get_metrics_snapshot

    settle(llm)
    host = store = 0
    for metric in get_metrics_snapshot():
        if metric.name == "vllm:kv_offload_load_bytes":
            host += metric.value
        elif metric.name == "vllm:mooncake_store_operation_bytes":
            store += metric.value if metric.labels["operation"] == "load_get" else 0
    return np.array([host, store])


@dataclass
class Run:
    answers: list[Answer]
    cached_tokens: list[int]
    # By the context of each step. The contexts say how many drafts each step accepted.
    drafts: dict
    external_hits: int
    from_host: int
    from_store: int


def run(engine, prompts=PROMPTS):
    """The engine must be watched. Drafts in mid-prompt, and after the end, depend on batching."""
    hits = engine.counter("vllm:external_prefix_cache_hits")
    loaded = engine.call(loaded_bytes)
    outputs = engine.generate(prompts, greedy(NEW_TOKENS))
    from_host, from_store = engine.call(loaded_bytes) - loaded
    drafts = {
        context: draft
        for context, draft in engine.drafts().items()
        for prompt in prompts
        if list(context[: len(prompt)]) == prompt and 0 < len(context) - len(prompt) < NEW_TOKENS
    }
    return Run(
        answers=list(map(Answer.of_output, outputs)),
        cached_tokens=[output.num_cached_tokens for output in outputs],
        drafts=drafts,
        external_hits=engine.counter("vllm:external_prefix_cache_hits") - hits,
        from_host=from_host,
        from_store=from_store,
    )


def assert_alike(first, second, bound=1e-3):
    """Equal tokens and accepted drafts, with log-probabilities and draft logits within `bound`."""
    assert first.answers == second.answers
    errors = [
        abs(value - theirs[token])
        for one, other in zip(first.answers, second.answers, strict=True)
        for ours, theirs in zip(one.logprobs, other.logprobs, strict=True)
        for token, value in ours.items()
    ]
    assert first.drafts.keys() == second.drafts.keys()
    draft_errors = [0]
    for context, (tokens, logits) in first.drafts.items():
        assert tokens == second.drafts[context][0]
        draft_errors.append(np.abs(np.nan_to_num(logits - second.drafts[context][1], nan=1)).max())
    print(
        f"Cached {second.cached_tokens}, {second.external_hits} from outside, "
        f"{len(second.drafts)} drafts. Errors: {np.max(errors):.1e}, {max(draft_errors):.1e}."
    )
    assert np.max(errors) < bound and max(draft_errors) < bound
