"""Makes vLLM copy its staging buffers to the device.

Cause: vLLM assumes that a device can address pinned memory, which an NPU by default cannot.
Remove when the platform can say so without giving up pinning.
"""

from vllm.v1.worker.gpu import buffer_utils


def apply() -> None:
    buffer_utils.is_uva_available = lambda: False  # type: ignore[assignment]
