"""Defines the operator with which piecewise graphs release their inputs and outputs.

Cause: vLLM calls torch.ops._C.weak_ref_tensor, which only its compiled extension defines.
Remove when it asks the platform.
"""

import torch

from vllm_ascend.graph.acl_graph import weak_ref


def apply() -> None:
    if not hasattr(torch.ops._C, "weak_ref_tensor"):
        torch.library.define("_C::weak_ref_tensor", "(Tensor input) -> Tensor")
    torch.library.impl("_C::weak_ref_tensor", "PrivateUse1", weak_ref)
