"""The flags of offloading, the store and MultiConnector, as people type them."""

import json
from dataclasses import replace

import pytest

from tests.support import hybrids
from tests.support.offload import STORE_FILE
from tests.support.planning import run_plan
from vllm_ascend.cli.plan.table import table
from vllm_ascend.deployment.memory.host import check_host_fit
from vllm_ascend.deployment.refusals.config import notes
from vllm_ascend.transfer.connectors import settings_of

GIB = 2**30


def connector(name, role="kv_both", **extra):
    return dict(kv_connector=name, kv_role=role, kv_connector_extra_config=extra)


def store(**extra):
    return connector("AscendStoreConnector", **extra)


def multi(*children):
    return connector("MultiConnector", connectors=list(children))


@pytest.fixture(autouse=True)
def store_file(tmp_path, monkeypatch):
    path = tmp_path / "mooncake.json"
    sizes = {"global_segment_size": "2GB", "local_buffer_size": "1GB"}
    path.write_text(json.dumps(STORE_FILE | sizes))
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(path))
    return path


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (None, []),
        (connector("OffloadingConnector", blocks_per_chunk=2), []),
        (connector("MooncakeConnectorV1", "kv_producer"), ["MooncakeConnector"]),
        (multi(store()), ["MooncakeStoreConnector"]),
    ],
)
def test_the_size_joins_the_other_connectors(configure, target, given, names):
    config = configure(target, kv_offloading_size=1.5, kv_transfer_config=given)
    for each in (config, replace(config)):  # vLLM's copies come through the platform again.
        *others, offloading = settings_of(each)
        assert [settings["kv_connector"] for settings in others] == names
        assert offloading["kv_connector_module_path"] == "vllm_ascend.transfer.offload"
        assert offloading["kv_connector_extra_config"]["cpu_bytes_to_use"] == 1.5 * GIB
        assert each.kv_transfer_config.kv_role == (given["kv_role"] if given else "kv_both")


def test_the_tutorials_offloading(configure, target):
    typed = connector(
        "OffloadingConnector",
        cpu_bytes_to_use=4 * GIB,
        blocks_per_chunk=8,
        spec_name="NPUOffloadingSpec",
        spec_module_path="vllm_ascend.distributed.kv_transfer.kv_pool.kv_offload.native.npu",
    )
    extra = configure(target, kv_transfer_config=typed).kv_transfer_config.kv_connector_extra_config
    assert extra == {"cpu_bytes_to_use": 4 * GIB, "blocks_per_chunk": 8}


def test_the_tutorials_store_on_a_decode_server(configure, target):
    typed = store(backend="mooncake", lookup_rpc_port="0", consumer_is_to_put=True)
    typed["kv_connector_extra_config"].update(prefill_pp_size=2, use_layerwise=False)
    config = configure(target, kv_transfer_config=typed | {"kv_role": "kv_consumer"})
    assert config.kv_transfer_config.kv_connector == "MooncakeStoreConnector"
    assert config.kv_transfer_config.kv_connector_extra_config["save_decode_cache"] is True
    (note,) = notes(config)
    assert note.startswith("The store's prefill_pp_size does nothing")


@pytest.mark.parametrize(
    ("transfer", "words"),
    [
        (store(backend="memcache"), 'backend memcache is not supported. Use "backend": "mooncake"'),
        (multi(store(backend="yuanrong")), "backend yuanrong is not supported"),
        (store(use_layerwise=True), "use_layerwise is not supported"),
        (store(store_tp_size=4), "store_tp_size is not supported"),
        (store(enable_store_tp_lcm=True), "enable_store_tp_lcm is not supported"),
        (store(custom_mem_pool="NVLINK"), "custom_mem_pool is not supported"),
        (connector("OffloadingConnector"), "cpu_bytes_to_use is null"),
        (connector("OffloadingConnector", cpu_bytes_to_use=4), "at least 1 MiB"),
        (connector("OffloadingConnector", cpu_bytes_to_use="4GB"), "as a number of bytes"),
        (
            connector(
                "OffloadingConnector", cpu_bytes_to_use=GIB, spec_name="TieringOffloadingSpec"
            ),
            "TieringOffloadingSpec is not supported",
        ),
        (connector("SimpleCPUOffloadConnector"), "Use --kv-offloading-size"),
        (multi(connector("LMCacheConnectorV1")), "Use MooncakeStoreConnector"),
        (multi(), 'MultiConnector needs "connectors"'),
        (multi({"kv_connector": "AscendStoreConnector"}), 'MultiConnector needs "connectors"'),
        (multi(multi(store())), "none inside another"),
        (multi(store(), connector("MooncakeStoreConnector")), "MooncakeStoreConnector 2 times"),
    ],
)
def test_refusals(configure, target, transfer, words):
    with pytest.raises(ValueError, match=words):
        configure(target, kv_transfer_config=transfer)


@pytest.mark.parametrize(
    ("text", "variables", "words"),
    [
        ("{}", {"MOONCAKE_CONFIG_PATH": ""}, "Set MOONCAKE_CONFIG_PATH"),
        ("{}", {"MOONCAKE_CONFIG_PATH": "absent.json"}, "absent.json, which cannot be used"),
        ('{"protocol": "ascend" # A comment', {}, "which cannot be used: Expecting"),
        ("{}", {}, "names no master"),
        (json.dumps(STORE_FILE | {"enable_ssd_offload": True}), {}, "enable_ssd_offload is not"),
        (json.dumps(STORE_FILE), {"MOONCAKE_MASTER": "other:1"}, "MOONCAKE_MASTER is not read"),
        (json.dumps(STORE_FILE), {"MOONCAKE_GLOBAL_SEGMENT_SIZE": "9GB"}, "SIZE is not read"),
        (json.dumps(STORE_FILE), {"ASCEND_ENABLE_USE_FABRIC_MEM": "1"}, "Unset it"),
    ],
)
def test_the_stores_file_and_variables(
    configure, target, store_file, monkeypatch, text, variables, words
):
    store_file.write_text(text)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=words):
        configure(target, kv_transfer_config=store())


def test_a_hybrid_needs_its_prefix_cache(configure, checkpoints):
    with pytest.raises(ValueError, match="Pass --enable-prefix-caching"):
        configure(
            hybrids.write(checkpoints, "qwen3_next"),
            kv_offloading_size=1,
            enable_prefix_caching=False,
        )


def test_plan_counts_every_rank_of_the_host(target):
    ranks = ("--tensor-parallel-size", 2, "--data-parallel-size", 2, "--dtype", "bfloat16")
    connectors = ("--kv-offloading-size", 3, "--kv-transfer-config", json.dumps(store()))
    facts = run_plan(target, *ranks, *connectors)
    memory = facts["memory"]
    token_bytes = 3 * 2 * 2 * 64 * 2  # Layers, keys and values, heads, their size, and bf16.
    assert memory["offloading_tokens"] == 3 * GIB // token_bytes
    assert (memory["offloading_gib"], memory["store_gib"]) == (2 * 3, 4 * (2 + 1))
    assert "Offloading takes     6.00 GiB of each host" in table(facts)


def test_more_than_the_host_has(configure, target):
    check_host_fit(configure(target, kv_offloading_size=0.1))
    with pytest.raises(ValueError, match="Lower --kv-offloading-size"):
        check_host_fit(configure(target, kv_offloading_size=2**20))
