"""A deployment's plan, as `vllm-ascend plan --json` prints it."""

from argparse import Namespace
from dataclasses import asdict
from typing import Any

from vllm.config import VllmConfig
from vllm.utils.mem_constants import GiB_bytes

from vllm_ascend import patches
from vllm_ascend.deployment.memory.account import Account, count_stages, tightest
from vllm_ascend.deployment.memory.advice import check_fit, state_limit
from vllm_ascend.deployment.memory.skeleton import Unbuildable
from vllm_ascend.deployment.plan import report, states
from vllm_ascend.deployment.plan.config import plan_of
from vllm_ascend.deployment.plan.model import Plan
from vllm_ascend.deployment.refusals.config import notes
from vllm_ascend.device import runtime
from vllm_ascend.device.chips import Chip
from vllm_ascend.spec_decode.configs import trained_block_advice


def facts_of(arguments: Namespace, config: VllmConfig, card_gib: float | None) -> dict[str, Any]:
    """Without `card_gib`, it asks this machine's card."""
    patches.apply(*patches.IN_WORKER)  # The models are built as a worker would build them.
    chip = runtime.current_chip()
    plan = plan_of(config, chip)
    limits, spec = report.limits(plan), config.speculative_config
    if spec is not None and (advice := trained_block_advice(spec)):
        limits.append(report.Limit(advice, ""))
    key = "num_speculative_tokens_per_batch_size"
    if (arguments.speculative_config or {}).get(key) and not getattr(spec, key):
        limits.append(report.dropped_schedule(plan))
    try:
        card = int(card_gib * GiB_bytes) if card_gib else runtime.card_memory()
        stages = count_stages(config, card)
        check_fit(account := tightest(stages), trust_estimates=True)
        memory = _memory(account)
        if limit := state_limit(account):
            limits.append(limit)
            states.admit(config, account.admitted())
            plan = plan_of(config, chip)
    except Unbuildable as error:
        if not error.needs_values:
            raise
        memory, stages = None, []
        limits.append(report.UNCOUNTED)
    said = {"limits": list(map(asdict, limits)), "notes": list(notes(config))}
    by_stage = [_stage(s, account, plan_of(config, chip, s.skeleton.stage)) for s in stages]
    return _graphs(plan, chip) | {"memory": memory, "stages": by_stage} | said


def _stage(account: Account, tightest: Account, plan: Plan) -> dict[str, Any]:
    return {
        "layers": account.skeleton.stage.layers,
        "weights_gib": account.skeleton.weights / GiB_bytes,
        "draft_gib": account.skeleton.draft / GiB_bytes,
        "activations_and_graphs_gib": (account.activations + account.graphs) / GiB_bytes,
        "kv_cache_gib": tightest.blocks * account.block_bytes / GiB_bytes,
        "streams": plan.streams,
        "limits_the_cache": account is tightest,
    }


def _memory(account: Account) -> dict[str, Any]:
    cache = account.cache()
    sizes = {
        "card": account.card,
        "budget": account.budget,
        "weights": account.skeleton.weights,
        "draft": account.skeleton.draft,
        "activations": account.activations,
        "graphs": account.graphs,
        "kv_cache": cache.size,
    }
    estimated = ["activations_gib", "graphs_gib"]
    if not account.fixed_cache:  # It gets what the estimates leave.
        estimated += ["kv_cache_gib", "kv_cache_tokens", "full_length_requests"]
    return {f"{name}_gib": size / GiB_bytes for name, size in sizes.items()} | {
        "kv_cache_tokens": cache.tokens,
        "full_length_requests": cache.requests,
        "max_model_len": cache.max_model_len,
        "estimated": estimated,
    }


def _graphs(plan: Plan, chip: Chip) -> dict[str, Any]:
    deployment = plan.deployment
    return {
        "chip": chip.name,
        "max_num_seqs": deployment.max_num_seqs,
        "admitted_requests": deployment.admitted,
        "token_budget": deployment.token_budget,
        "graph_mode": deployment.mode.name,
        "requests_with_graphs": plan.covered,
        "target_graphs": list(map(asdict, plan.target_graphs)),
        "draft_graphs": list(map(asdict, plan.draft_graphs)),
        "padding": plan.padding,
        "batches": [
            {"requests": batch, "rows": batch * plan.verify_len_at(batch), "graph_rows": rows}
            for batch, rows in enumerate(plan.padded_rows(), start=1)
        ],
        "streams": {"used": plan.streams, "available": deployment.streams.available},
    }
