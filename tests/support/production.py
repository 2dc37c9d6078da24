"""What the example manifest and the alert rules ask of a server."""

import re

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support import manifests
from tests.support.manifests import DEPLOY

(POD,) = manifests.pods("kubernetes")
CONTAINER = manifests.container_of(POD)
PROBES = [CONTAINER[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
SHUTDOWN = CONTAINER["args"][CONTAINER["args"].index("--shutdown-timeout") :]


def status_of(probe, server):
    """As the kubelet asks."""
    url = server.url + probe["httpGet"]["path"]
    return httpx.get(url, timeout=probe["timeoutSeconds"]).status_code


def assert_probes_pass(server):
    assert [status_of(probe, server) for probe in PROBES] == [200] * 3


def samples_of(server):
    text = httpx.get(f"{server.url}/metrics", timeout=60).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def assert_alerts_have_their_series(server):
    """promtool tests the rules on series that we wrote, so a wrong name would pass there."""
    samples = samples_of(server)
    selectors = re.findall(r"(vllm:\w+)(\{.*?\})?", (DEPLOY / "alerts.yaml").read_text())
    assert selectors
    for name, matchers in selectors:
        labels = set(re.findall(r'(\w+)="(.*?)"', matchers))
        found = [s for s in samples if s.name == name and labels <= s.labels.items()]
        assert found and {"model_name", "engine"} <= found[0].labels.keys(), (name, matchers)
