"""Reads the example manifests, so that tests can run their containers' commands."""

import re
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
NAMES = ("kubernetes", "two-nodes", "disaggregated")


def objects(name, kind):
    documents = yaml.safe_load_all((DEPLOY / f"{name}.yaml").read_text())
    return [document for document in documents if document["kind"] == kind]


def pods(name):
    templates = [each["spec"]["template"] for each in objects(name, "Deployment")]
    for each in objects(name, "LeaderWorkerSet"):
        group = each["spec"]["leaderWorkerTemplate"]
        templates += [group["leaderTemplate"], group["workerTemplate"]]
    return templates


def container_of(pod):
    (container,) = pod["spec"]["containers"]
    return container


def as_the_kubelet_runs(pod, address, secret, injected=None):
    """The container's command and its environment, with each $(NAME) filled in."""
    container = container_of(pod)
    env = dict(injected or {})

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)

    for variable in container["env"]:
        match variable:
            case {"value": text}:
                env[variable["name"]] = expand(text)
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                env[variable["name"]] = address
            case {"valueFrom": {"secretKeyRef": _}}:
                env[variable["name"]] = secret
            case _:
                raise ValueError(variable)
    return [*container.get("command", []), *map(expand, container["args"])], env
