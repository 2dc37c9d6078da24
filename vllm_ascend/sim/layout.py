"""The cube units' tiled layout, NZ. As in torch_npu, it is a property of a tensor's storage."""

import torch

# These are values of CANN's aclFormat.
ND = 2
NZ = 29


def layout_of(tensor: torch.Tensor) -> int:
    return getattr(tensor.untyped_storage(), "npu_format", ND)


def mark_tiled(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes keep their order. Operators only ask whether they were cast."""
    tensor.untyped_storage().npu_format = NZ
    return tensor
