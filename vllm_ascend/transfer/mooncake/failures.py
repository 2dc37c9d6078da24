"""Why pulls failed, on the way from a decode server's workers to its clients."""

from dataclasses import dataclass

from typing_extensions import override
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata


@dataclass
class Failures(KVConnectorWorkerMetadata):
    sentences: dict[str, str]  # By request.

    @override
    def aggregate(self, other: KVConnectorWorkerMetadata) -> "Failures":
        assert isinstance(other, Failures)
        return Failures(other.sentences | self.sentences)


def sentences_in(metadata: KVConnectorWorkerMetadata | None) -> dict[str, str]:
    # MultiConnector's holds that of each of its children.
    for each in getattr(metadata, "metadata", [metadata]):
        if isinstance(each, Failures):
            return each.sentences
    return {}
