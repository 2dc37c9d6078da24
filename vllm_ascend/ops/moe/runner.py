"""vLLM's runner of a layer of experts, with a cheaper end to some of MC2's steps."""

from torch import Tensor
from typing_extensions import override
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_ascend.ops.moe.experts import AscendMoEMethodBase


@MoERunner.register_oot
class AscendMoERunner(MoERunner):
    @override
    def _maybe_reduce_final_output(
        self, states: Tensor, trunc_size: int | None, output_is_reduced: bool | None = None
    ) -> Tensor:
        """If a replica's ranks each have whole rows, gathering moves half of what adding would."""
        moe = self.moe_config
        method = self.routed_experts.quant_method
        would_add = not (moe.is_sequence_parallel or moe.skip_final_all_reduce or output_is_reduced)
        is_routed_alone = self.shared_experts is None and self.routed_output_transform is None
        if would_add and is_routed_alone and isinstance(method, AscendMoEMethodBase):
            share = method.share_for_mc2()
            if share is not None and get_tp_group().world_size > 1:
                states = get_tp_group().all_gather(share.of(states), dim=0)[: len(states)]
                output_is_reduced = True
        return super()._maybe_reduce_final_output(states, trunc_size, output_is_reduced)
