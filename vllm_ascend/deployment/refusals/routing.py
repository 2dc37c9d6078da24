"""Names what a layer of experts uses, as the support table does."""

from typing import Any

from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.utils.math_utils import round_up

# Our experts route by the layer's settings, so they would pass over any other router.
ROUTERS = (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter)
MOST_EXPERTS, SMALLEST_GROUP = 2048, 3  # op-plugin's page for npu_moe_gating_top_k.


def features(moe: Any) -> dict[str, object]:
    experts, config, router = moe.routed_experts, moe.moe_config, moe.router
    named = {
        "hash routing": config.has_hash_routing,
        f"hash routing with {experts.scoring_func} scoring": config.has_hash_routing
        and experts.scoring_func != "sqrtsoftplus",
        "a routing function of its own": experts.custom_routing_function is not None,
        "a routing bias for images": getattr(router, "bias_vl", None) is not None,
    }
    known, scale = type(router) in ROUTERS, experts.routed_scaling_factor
    return (
        named
        | _beyond_the_operator(experts, config.num_experts)
        | {
            "top-k routing": known,
            f"the router {type(router).__name__}": not (known or any(named.values())),
            "grouped routing": experts.use_grouped_topk,
            "a routing bias": experts.e_score_correction_bias is not None,
            "a routed scaling factor": scale != 1.0,
            "a scaling factor that vLLM's router ignores": known
            and getattr(router, "routed_scaling_factor", 1.0) != scale,
            f"{experts.scoring_func} scoring": True,
            "substituted experts": config.require_partial_expert_execution,
            "router weights on the input": experts.apply_router_weight_on_input,
            f"{experts.activation.value} experts": True,
            "a clamped SwiGLU": experts.swiglu_limit is not None,
            "a scaled or shifted SwiGLU": experts.swiglu_alpha not in (None, 1)
            or bool(experts.swiglu_beta),
            "expert biases": config.has_bias,
            "shared experts": moe.shared_experts is not None,
        }
    )


def _beyond_the_operator(experts: Any, count: int) -> dict[str, object]:
    from vllm_ascend.ops.moe.routing import Gating

    gating = Gating.of(experts)
    size, rest = divmod(count, gating.groups)
    limits = {
        "sigmoid weights that are not normalised": gating.sigmoid and not gating.renormalize,
        "sqrtsoftplus scores in groups, or not normalised": gating.roots
        and (gating.groups > 1 or not gating.renormalize),
        "unequal groups of experts": rest,
        f"fewer than {SMALLEST_GROUP} experts in a group": size < SMALLEST_GROUP,
        "groups that hold too few experts for a token": size * gating.kept_groups < gating.top_k,
        f"over {MOST_EXPERTS} experts with each group rounded up to 32": (
            gating.groups * round_up(size, 32) > MOST_EXPERTS
        ),
    }
    return {} if gating.is_plain else limits
