"""torch_npu's operators, with the limits that its documents and CANN's source give them."""

import torch

from vllm_ascend.sim.launch import Function
from vllm_ascend.sim.ops import (  # noqa: F401
    attention,
    gating,
    latent,
    layers,
    mc2,
    moe,
    recurrent,
    registry,
    sampling,
    sparse,
    vision,
)


def define(library: torch.library.Library) -> dict[str, Function]:
    """Registers every operator with PyTorch, and returns them by their names in torch_npu."""
    for schema, kernel in registry.KERNELS.items():
        library.define(schema)
        library.impl(schema.split("(")[0], kernel, "PrivateUse1")
    names = {schema.split("(")[0].split(".")[0] for schema in registry.KERNELS}
    return {name: getattr(torch.ops.npu, name) for name in names}
