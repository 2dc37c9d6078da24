"""What the two servers make of their settings and of requests, before any engine starts."""

import json

import pytest

from tests.support.planning import run_plan
from vllm_ascend.deployment.refusals.config import notes
from vllm_ascend.transfer.mooncake import bootstrap, handshake, params, settings

SIZES = {"prefill": {"dp_size": 2, "tp_size": 8}, "decode": {"dp_size": 32, "tp_size": 1}}
OFFICIAL_MODULE = "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_connector"


def transfer(name="MooncakeConnector", role="kv_producer", extra=None, **more):
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra or {}} | more


@pytest.mark.parametrize(
    "given",
    [
        transfer("MooncakeConnectorV1", extra=SIZES, kv_port="30000", engine_id="0"),
        transfer("MooncakeConnectorV2", "kv_consumer", SIZES, kv_buffer_device="npu"),
        transfer("MooncakeHybridConnector", extra=SIZES),
        transfer(extra=SIZES, kv_connector_module_path=OFFICIAL_MODULE),
    ],
    ids=lambda given: given["kv_connector"],
)
def test_the_tutorials_settings_reach_our_connector(configure, target, given):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    config = configure(target, kv_transfer_config=given)
    chosen = KVConnectorFactory.get_connector_class(config.kv_transfer_config)
    assert chosen.__module__ == "vllm_ascend.transfer.mooncake.connector"
    assert [note.split()[0] for note in notes(config)] == ["'prefill'", "'decode'"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (transfer("MooncakeLayerwiseConnector"), "Use MooncakeConnector, with a proxy"),
        (transfer("NixlConnector"), "NixlConnector is not supported on Ascend. Use Mooncake"),
        (transfer(kv_connector_module_path="mooncake.mooncake_connector_v1"), "Remove kv_conn"),
        (transfer(extra={"transfer_mode": "layerwise"}), "after each layer. Remove it"),
        (transfer("MooncakeConnectorV2", extra={"use_layerwise": True}), "asks prefill first"),
        (transfer(extra={"ascend_local_comm_res_path": "/etc/hixlep"}), "ASCEND_LOCAL_COMM_RES"),
        (transfer(extra={"kv_lease_duration": "soon"}), "Use a number of seconds"),
        (transfer(kv_port=70000), "Use a port from 1 to 65535"),
    ],
)
def test_a_refusal_names_the_replacement(configure, target, given, words):
    with pytest.raises(ValueError, match=words):
        configure(target, kv_transfer_config=given)


def test_each_role_captures_only_the_graphs_that_it_uses(checkpoints, configure, target):
    speculation = checkpoints.speculation("dflash", target)

    def graphs(role):
        options = dict(speculative_config=speculation, kv_transfer_config=transfer(role=role))
        compilation = configure(target, **options).compilation_config
        return compilation.cudagraph_mode.name, compilation.decode_cudagraph_capture_request_sizes

    mode, sizes = graphs("kv_both")
    assert mode == "FULL_AND_PIECEWISE" and len(sizes) > 10
    assert graphs("kv_consumer") == ("FULL_DECODE_ONLY", sizes)
    assert graphs("kv_producer") == (mode, [1])


@pytest.mark.parametrize("role", ["kv_producer", "kv_consumer"])
def test_plan_takes_a_tutorials_line(target, role):
    given = transfer("MooncakeConnectorV1", role, SIZES, kv_port="30000")
    facts = run_plan(target, "--dtype", "bfloat16", "--kv-transfer-config", json.dumps(given))
    assert len(facts["notes"]) == 2 and facts["limits"] == []


def test_a_lease_follows_the_tutorials_timeout(monkeypatch):
    assert settings.default_lease_seconds("kv_producer") == 60
    monkeypatch.setenv("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", "480")
    assert settings.default_lease_seconds("kv_producer") == 480
    assert settings.default_lease_seconds("kv_consumer") == 60


def test_the_parts_of_a_request_pair_up_by_their_ids():
    """vLLM ends each id in eight random digits, which differ between the servers."""
    parts = ["cmpl-a-0", "cmpl-a-1", "1_cmpl-a-0", "1_cmpl-a-1", "2_cmpl-a-10"]
    on_prefill = [f"{part}-1234567{index}" for index, part in enumerate(parts)]
    (name,) = set(map(params.default_name, on_prefill))
    ids = [params.transfer_id(name, request_id) for request_id in on_prefill]
    assert len(set(ids)) == len(parts)
    assert [params.transfer_id(name, f"{part}-abcdef01") for part in parts] == ids


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ([], "must be an object"),
        ({"do_remote_decode": True, "transfer_id": 3}, "must be text"),
        ({"do_remote_decode": True, "do_remote_prefill": True}, "swapped"),
        ({"do_remote_prefill": True}, "no text under transfer_id"),
        ({"do_remote_prefill": True, "transfer_id": "a", "remote_engine_id": 0}, "engine_id"),
    ],
)
def test_parameters_that_vllms_scheduler_would_die_of_or_ignore(given, words):
    assert words in params.refusal(given, "kv_both")


def test_only_a_prefill_servers_position_delta_is_taken(configure, target):
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.platforms import current_platform

    def send(delta, **given):
        extra_args = {"kv_transfer_params": given | {"mrope_position_delta": delta}}
        current_platform.validate_request({}, SamplingParams(extra_args=extra_args))

    source = dict(transfer_id="a", remote_engine_id="0", remote_bootstrap_addr="http://127.0.0.1")
    source.update(do_remote_prefill=True)
    configure(target, kv_transfer_config=transfer(role="kv_both"), max_model_len=256)
    send(-9, **source)
    for delta in (257, -(10**12), float("nan"), "9"):
        with pytest.raises(VLLMValidationError, match="out of range"):
            send(delta, **source)
    with pytest.raises(VLLMValidationError, match="Remove it"):
        send(-9)
    configure(target, kv_offloading_size=1)
    with pytest.raises(VLLMValidationError, match="Remove it"):
        send(-9, **source)


def test_only_a_decode_server_needs_parameters():
    assert params.refusal(None, "kv_producer") is params.refusal({}, "kv_both") is None
    assert "kv_both" in params.refusal(None, "kv_consumer")


def test_a_fact_that_only_one_server_has_is_a_mismatch():
    assert handshake.mismatch({"draft": "mtp"}, {"draft": "mtp"}) is None
    sentence = handshake.mismatch({}, {"model's rope_theta": "1"})
    assert "rope_theta is unset on the prefill server and 1 on the decode server" in sentence


def test_an_engine_counts_only_once_all_its_workers_are_listed(configure, target):
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_utils import EngineEntry

    config = configure(target, pipeline_parallel_size=2, kv_transfer_config=transfer())
    engine = EngineEntry(bootstrap.full_engine_id(config), {0: {0: "first"}})
    assert not bootstrap.is_complete(engine)
    engine.worker_addr[0][1] = "second"
    assert bootstrap.is_complete(engine)
