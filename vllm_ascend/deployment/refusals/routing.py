"""Names what a layer of experts uses, as the support table does."""

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.utils.math_utils import round_up

# Our experts route by the layer's settings, so they would pass over any other router.
ROUTERS = (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter)
# These are from op-plugin's page for npu_moe_gating_top_k.
MOST_EXPERTS = 2048
SMALLEST_GROUP = 3


def features(moe: MoERunner) -> dict[str, bool]:
    """Whether the layer uses each feature, by its name."""
    experts = moe.routed_experts
    config = moe.moe_config
    router = moe.router
    scoring_func = experts.scoring_func
    scaling_factor = experts.routed_scaling_factor
    special_routing = {
        "hash routing": config.has_hash_routing,
        f"hash routing with {scoring_func} scoring": (
            config.has_hash_routing and scoring_func != "sqrtsoftplus"
        ),
        "a routing function of its own": experts.custom_routing_function is not None,
        "a routing bias for images": getattr(router, "bias_vl", None) is not None,
    }
    is_known_router = type(router) in ROUTERS
    # Only the clamping operator scales and shifts.
    takes_alpha_and_beta = (
        experts.activation is MoEActivation.SWIGLUOAI_UNINTERLEAVE
        and experts.swiglu_limit is not None
    )
    return {
        **special_routing,
        **_beyond_the_operator(experts, config.num_logical_experts),
        "top-k routing": is_known_router,
        f"the router {type(router).__name__}": (
            not is_known_router and not any(special_routing.values())
        ),
        "grouped routing": experts.use_grouped_topk,
        "a routing bias": experts.e_score_correction_bias is not None,
        "a routed scaling factor": scaling_factor != 1.0,
        "a scaling factor that vLLM's router ignores": (
            is_known_router and getattr(router, "routed_scaling_factor", 1.0) != scaling_factor
        ),
        f"{scoring_func} scoring": True,
        "substituted experts": config.require_partial_expert_execution,
        "router weights on the input": experts.apply_router_weight_on_input,
        f"{experts.activation.value} experts": True,
        "a clamped SwiGLU": experts.swiglu_limit is not None,
        "a scaled or shifted SwiGLU": (
            (experts.swiglu_alpha not in (None, 1) or bool(experts.swiglu_beta))
            and not takes_alpha_and_beta
        ),
        "expert biases": config.has_bias,
        "experts that vLLM builds without regard to --enable-eplb": (
            config.moe_parallel_config.enable_eplb and moe.eplb_state is None
        ),
        "shared experts": moe.shared_experts is not None,
    }


def _beyond_the_operator(experts: RoutedExperts, num_experts: int) -> dict[str, bool]:
    # Importing ops/ registers all its layers with vLLM, so it waits until a model has been built.
    from vllm_ascend.ops.moe.routing import Gating

    gating = Gating.of(experts)
    if gating.is_softmax_alone:
        return {}
    num_groups = gating.num_expert_group
    group_size = num_experts // num_groups
    return {
        "sigmoid weights that are not normalised": (
            gating.scoring_func == "sigmoid" and not gating.renormalize
        ),
        "sqrtsoftplus scores in groups, or not normalised": (
            gating.scoring_func == "sqrtsoftplus" and (num_groups > 1 or not gating.renormalize)
        ),
        "unequal groups of experts": num_experts % num_groups != 0,
        f"fewer than {SMALLEST_GROUP} experts in a group": group_size < SMALLEST_GROUP,
        "groups that hold too few experts for a token": (
            group_size * gating.topk_group < gating.top_k
        ),
        f"over {MOST_EXPERTS} experts with each group rounded up to 32": (
            num_groups * round_up(group_size, 32) > MOST_EXPERTS
        ),
    }
