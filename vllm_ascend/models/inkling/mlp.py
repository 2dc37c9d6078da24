"""Inkling's two kinds of MLP. Both return this rank's share of the sum."""

import torch
from torch import Tensor, nn
from transformers import InklingTextConfig
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from vllm_ascend.ops.activation import swiglu
from vllm_ascend.ops.moe.balance_weights import balanced_moe
from vllm_ascend.ops.moe.routing import Gating


def _fp32_parameter(size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size, dtype=torch.float32), requires_grad=False)


class _Projections(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int, prefix: str) -> None:
        super().__init__()
        self.gate_up_proj = MergedColumnParallelLinear(
            hidden_size,
            [intermediate_size, intermediate_size],
            bias=False,
            return_bias=False,
            prefix=f"{prefix}.gate_up_proj",
        )
        self.down_proj = RowParallelLinear(
            intermediate_size,
            hidden_size,
            bias=False,
            reduce_results=False,
            return_bias=False,
            prefix=f"{prefix}.down_proj",
        )


class InklingMLP(_Projections):
    def __init__(self, config: InklingTextConfig, prefix: str) -> None:
        super().__init__(config.hidden_size, config.intermediate_size, prefix)
        self.global_scale = nn.Parameter(torch.empty(1), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_up_proj(x))).mul_(self.global_scale)


class SharedExperts(_Projections):
    """One MLP, in which a rank has an equal run of columns from each expert."""

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        activated = swiglu(self.gate_up_proj(x))
        activated.unflatten(1, (weights.shape[1], -1)).mul_(weights[..., None])
        return self.down_proj(activated)


class InklingMoE(nn.Module):
    """The chosen experts' scores are normalised together with the shared experts'.

    The routed layer normalises the chosen ones alone, as other families' do. Its result is then
    scaled by their share of the whole.
    """

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self._gate_widths = config.n_routed_experts, config.n_shared_experts
        self._route_scale = config.route_scale
        self.gate = GateLinear(
            config.hidden_size,
            sum(self._gate_widths),
            out_dtype=torch.float32,
            force_fp32_compute=True,
            prefix=f"{prefix}.gate",
        )
        self.gate.e_score_correction_bias = _fp32_parameter(config.n_routed_experts)
        self.gate.global_scale = _fp32_parameter(1)
        self.experts = balanced_moe(
            num_experts=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            hidden_size=config.hidden_size,
            intermediate_size=config.moe_intermediate_size,
            scoring_func="sigmoid",
            e_score_correction_bias=self.gate.e_score_correction_bias,
            router_logits_dtype=torch.float32,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.experts",
        )
        # vLLM would overrule `reduce_results=False` under data and expert parallelism.
        self.experts.moe_config.skip_final_all_reduce = True
        self.shared_experts = SharedExperts(
            config.hidden_size,
            config.n_shared_experts * config.moe_intermediate_size,
            f"{prefix}.shared_experts",
        )

    def forward(self, x: Tensor) -> Tensor:
        logits, _ = self.gate(x)
        routed_logits = logits[:, : self._gate_widths[0]].contiguous()
        chosen = Gating.of(self.experts.routed_experts).route(routed_logits, None).topk_ids
        routed_scores, shared_scores = logits.sigmoid().split(self._gate_widths, dim=1)
        chosen_score = routed_scores.gather(1, chosen.long()).sum(1, keepdim=True)
        weights = torch.cat([chosen_score, shared_scores], dim=1)
        weights *= self._route_scale * self.gate.global_scale / weights.sum(1, keepdim=True)
        weights = weights.to(x.dtype)

        shared = self.shared_experts(x, weights[:, 1:])
        routed = self.experts(hidden_states=x, router_logits=routed_logits)
        return shared.addcmul_(routed, weights[:, :1])
