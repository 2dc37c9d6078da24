"""Skips the upload of a staging buffer that holds what the device has already.

Cause: vLLM takes these copies for free, as they are where a device addresses pinned memory. It
repeats about twenty for each new request, and one in every step.
Remove when it tracks which of them have changed.
"""

from torch import Tensor
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor

upload = UvaBackedTensor.copy_to_uva


def _upload_if_changed(self: UvaBackedTensor, n: int | None = None) -> Tensor:
    contents = self.np[:n].tobytes()  # At most a few numbers for each request.
    if contents != vars(self).get("uploaded"):
        upload(self, n)
        vars(self)["uploaded"] = contents
    return self.gpu


def apply() -> None:
    UvaBackedTensor.copy_to_uva = _upload_if_changed
