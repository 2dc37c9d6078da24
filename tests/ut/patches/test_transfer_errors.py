import dataclasses

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults


def test_transfer_errors():
    """A connector can say which loads failed, but not why."""
    fields = {field.name: field.type for field in dataclasses.fields(KVConnectorTransferResults)}
    assert fields["failed_recving"] == set[str]
    assert fields.keys() == {
        "finished_sending",
        "finished_recving",
        "failed_recving",
        "kv_checksums",
    }
