"""The card's memory, or the host's, by its address."""

import torch
import torch_npu
from torch import Tensor


def bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    """It does not own them, and has the plain layout whatever their owner's is."""
    binding = torch._C if device.type == "cpu" else torch_npu._C
    storage = binding._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
