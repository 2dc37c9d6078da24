"""What the example manifests promise. `make lint-delivery` holds them to their schemas."""

import re

import pytest

from tests.support import manifests, manual
from tests.support.manifests import container_of
from tests.ut.cli.test_plan_latent import write
from vllm_ascend.cli import serve_arguments

CLIENT = {"matchLabels": {"vllm-client": "true"}}
EVERY_MANIFEST = pytest.mark.parametrize("name", manifests.NAMES)


def selects(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()


def test_no_manifest_is_left_out():
    saved = {file.stem for file in manifests.DEPLOY.glob("*.yaml")}
    assert saved == {*manifests.NAMES, "alerts"}


@EVERY_MANIFEST
def test_only_clients_get_in_and_only_to_the_api(name):
    (policy,) = (each["spec"] for each in manifests.objects(name, "NetworkPolicy"))
    own = policy["podSelector"]
    assert policy["policyTypes"] == ["Ingress"]
    for pod in manifests.pods(name):
        assert selects(own["matchLabels"], pod) and not pod["spec"].get("hostNetwork")
    from_outside = [rule for rule in policy["ingress"] if rule["from"] != [{"podSelector": own}]]
    clients = [{"podSelector": CLIENT}, {"namespaceSelector": CLIENT}]
    assert from_outside == [{"from": clients, "ports": [{"port": 8000}]}]
    assert len(policy["ingress"]) == min(len(manifests.pods(name)), 2)  # They reach each other.


@EVERY_MANIFEST
def test_each_service_leads_to_one_pod_that_takes_its_key_from_a_secret(name):
    for service in manifests.objects(name, "Service"):
        (pod,) = (pod for pod in manifests.pods(name) if selects(service["spec"]["selector"], pod))
        (key,) = (each for each in container_of(pod)["env"] if each["name"] == "VLLM_API_KEY")
        assert key["valueFrom"] == {"secretKeyRef": {"name": "vllm-api-key", "key": "key"}}


@EVERY_MANIFEST
def test_each_server_has_its_cards_and_outlasts_its_drain(checkpoints, target, tmp_path, name):
    write(tmp_path, "DeepSeek-V3-W8A8")
    models = {"Qwen/Qwen3-8B": target, "/models/DeepSeek-V3-W8A8": str(tmp_path)}
    group = {"LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": "127.0.0.1"}
    for pod in manifests.pods(name):
        container = container_of(pod)
        if container["name"] == "router":
            continue
        words, _ = manifests.as_the_kubelet_runs(pod, "127.0.0.1", "key", group)
        assert words[:2] == ["vllm", "serve"] and "command" not in container
        draft = checkpoints.draft("dflash", target)
        flags = [re.sub(r'z-lab/[^"]*', draft, flag) for flag in words[3:]]
        arguments, config = serve_arguments.read([models[words[2]], *flags])
        parallel = config.parallel_config
        cards = container["resources"]["limits"]["huawei.com/Ascend910"]
        assert cards == parallel.world_size_across_dp // parallel.nnodes
        sleep = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
        grace = pod["spec"]["terminationGracePeriodSeconds"]
        if arguments.headless:
            assert config.shutdown_timeout < sleep < grace
        else:
            assert container["ports"][0]["containerPort"] == arguments.port
            assert 0 < config.shutdown_timeout < grace - sleep


def test_the_cluster_page_serves_what_the_page_of_models_plans():
    planned = manual.serve_commands("Latent attention")["DeepSeek-V3-W8A8"]
    for words in manual.commands("cluster.md", "One model on two nodes"):
        assert words[3 : 3 + len(planned)] == planned
