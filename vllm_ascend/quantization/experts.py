"""What the methods of quantised experts share."""

from collections.abc import Callable

import torch
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.utils import set_weight_attrs

from vllm_ascend.checkpoints.schemes import Scheme
from vllm_ascend.ops.activation import activate, has_plain_swiglu
from vllm_ascend.ops.moe.experts import AscendMoEMethodBase
from vllm_ascend.quantization.operators import Quantizer

# The name of each parameter, with the shape and the dtype that it has for one expert.
Parameters = dict[str, tuple[tuple[int, ...], torch.dtype]]
_BY_ROW = Quantizer()


class QuantisedMoEMethod(AscendMoEMethodBase):
    def __init__(self, moe: FusedMoEConfig, scheme: Scheme) -> None:
        super().__init__(moe)
        (self.strategy,) = scheme.strategies

    @override
    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels read one."""

    def add_parameters(
        self,
        layer: RoutedExperts,
        num_experts: int,
        parameters: Parameters,
        weight_loader: Callable[..., object],
    ) -> None:
        attributes = {"weight_loader": weight_loader, "quant_method": self.strategy}
        for name, (shape, dtype) in parameters.items():
            data = torch.empty((num_experts, *shape), dtype=dtype)
            parameter = torch.nn.Parameter(data, requires_grad=False)
            layer.register_parameter(name, parameter)
            set_weight_attrs(parameter, attributes)

    def check_widths(self, name: str, hidden_size: int, rank_width: int, unit: int) -> None:
        """Refuses experts unless both of their products take a whole number of `unit` inputs."""
        num_ranks = self.moe.tp_size
        width = rank_width * num_ranks
        if hidden_size % unit or width % unit:
            raise ValueError(
                f"The model's experts are {hidden_size} by {width}, and {name} on Ascend takes "
                f"only multiples of {unit}. Use a W8A8 checkpoint, or an unquantised one."
            )
        if rank_width % unit:
            fewer = max(count for count in range(1, num_ranks) if width % (count * unit) == 0)
            raise ValueError(
                f"Each of {num_ranks} ranks would hold {rank_width} of an expert's {width} "
                f"columns, and {name} on Ascend takes only multiples of {unit}. Add "
                f"--enable-expert-parallel, or make --tensor-parallel-size times "
                f"--data-parallel-size {fewer}."
            )


def activate_and_quantise(
    layer: RoutedExperts, gate_up: Tensor, group_list: Tensor
) -> tuple[Tensor, Tensor]:
    """The int8 input of the experts' second product, and the scale of each of its rows."""
    if has_plain_swiglu(layer):
        activated = _BY_ROW.swiglu(gate_up)
    else:
        activated = _BY_ROW(activate(layer, gate_up, group_list))
    return activated.data, activated.scale
