"""A deployment's plan, as `vllm-ascend plan --json` prints it."""

from argparse import Namespace
from dataclasses import asdict

from vllm.config import VllmConfig
from vllm.utils.mem_constants import GiB_bytes, MiB_bytes

from vllm_ascend import patches
from vllm_ascend.cli.plan.table import Facts
from vllm_ascend.deployment.memory.account import Account, count_stages, tightest
from vllm_ascend.deployment.memory.advice import check_fit, state_limit
from vllm_ascend.deployment.memory.host import host_memory, offloaded_tokens
from vllm_ascend.deployment.memory.skeleton import Unbuildable
from vllm_ascend.deployment.plan import report, states
from vllm_ascend.deployment.plan.config import plan_of
from vllm_ascend.deployment.plan.model import Plan
from vllm_ascend.deployment.refusals.config import notes
from vllm_ascend.device import runtime
from vllm_ascend.device.chips import Chip
from vllm_ascend.ops.moe.exchange import largest_decode
from vllm_ascend.spec_decode.configs import trained_block_advice


def facts_of(arguments: Namespace, config: VllmConfig, card_gib: float | None) -> Facts:
    """Without `card_gib`, it asks this machine's card."""
    patches.apply(*patches.IN_WORKER)  # The models are built as a worker would build them.
    chip = runtime.current_chip()
    plan = plan_of(config, chip)
    limits = report.limits(plan) + _draft_limits(arguments, config, plan)
    stages = []
    experts = None
    try:
        card = int(card_gib * GiB_bytes) if card_gib else runtime.card_memory()
        accounts = count_stages(config, card)
        tightest_account = tightest(accounts)
        check_fit(tightest_account, trust_estimates=True)
        memory = _memory(tightest_account) | _host_memory(config, accounts)
        experts = _experts(accounts)
        if limit := state_limit(tightest_account):
            limits.append(limit)
            states.admit(config, tightest_account.admitted())
            plan = plan_of(config, chip)
        for account in accounts:
            stage_plan = plan_of(config, chip, account.skeleton.stage)
            stages.append(_stage(account, tightest_account, stage_plan))
    except Unbuildable as error:
        if not error.needs_values:
            raise
        memory = None
        limits.append(report.UNCOUNTED)
    return _graphs(plan, chip) | {
        "memory": memory,
        "experts": experts,
        "stages": stages,
        "limits": [asdict(limit) for limit in limits],
        "notes": list(notes(config)),
    }


def _draft_limits(arguments: Namespace, config: VllmConfig, plan: Plan) -> list[report.Limit]:
    spec = config.speculative_config
    if spec is None:
        return []
    limits = []
    if advice := trained_block_advice(spec):
        limits.append(report.Limit(advice, ""))
    given = arguments.speculative_config or {}
    gave_schedule = given.get("num_speculative_tokens_per_batch_size")
    if gave_schedule and not spec.num_speculative_tokens_per_batch_size:
        limits.append(report.dropped_schedule(plan))
    return limits


def _stage(account: Account, tightest: Account, plan: Plan) -> Facts:
    return {
        "layers": account.skeleton.stage.layers,
        "weights_gib": account.skeleton.weights / GiB_bytes,
        "draft_gib": account.skeleton.draft / GiB_bytes,
        "activations_and_graphs_gib": (account.activations + account.graphs) / GiB_bytes,
        "kv_cache_gib": tightest.blocks * account.block_bytes / GiB_bytes,
        "streams": plan.streams,
        "limits_the_cache": account is tightest,
    }


def _experts(accounts: list[Account]) -> Facts | None:
    """None unless rows travel between replicas."""
    skeleton = max((stage.skeleton for stage in accounts), key=lambda it: len(it.exchange.layers))
    exchange = skeleton.exchange
    if exchange.dp_size == 1:
        return None
    decode_tokens = largest_decode(skeleton.config)
    return {
        "mc2_tokens": exchange.mc2_tokens,
        "why_not_mc2": exchange.obstacle,
        "hccl_buffer_mib": exchange.buffer_mib,
        "decode_tokens": decode_tokens,
        "decode_dispatcher": "MC2" if decode_tokens <= exchange.mc2_tokens else "all-gather",
        "decode_mib_sent": exchange.bytes_sent(decode_tokens) / MiB_bytes,
    }


def _memory(account: Account) -> Facts:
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
    if not account.fixed_cache:  # The cache gets what the estimates leave.
        estimated += ["kv_cache_gib", "kv_cache_tokens", "full_length_requests"]
    return {f"{name}_gib": size / GiB_bytes for name, size in sizes.items()} | {
        "kv_cache_tokens": cache.tokens,
        "full_length_requests": cache.requests,
        "max_model_len": cache.max_model_len,
        "estimated": estimated,
        "balancer": _balancer(account),
        "adapters": _adapters(account),
    }


def _balancer(account: Account) -> Facts | None:
    parallel = account.config.parallel_config
    if not parallel.enable_eplb:
        return None
    memory = account.skeleton.balancer
    return {
        "redundant_experts": parallel.eplb_config.num_redundant_experts,
        "redundant_experts_gib": memory.redundant_experts / GiB_bytes,
        "buffers_gib": memory.buffers / GiB_bytes,
    }


def _adapters(account: Account) -> Facts | None:
    lora = account.config.lora_config
    if lora is None:
        return None
    return {
        "max_loras": lora.max_loras,
        "max_lora_rank": lora.max_lora_rank,
        "slots_gib": account.skeleton.adapters / GiB_bytes,
    }


def _host_memory(config: VllmConfig, stages: list[Account]) -> Facts:
    host = host_memory(config)
    facts: Facts = {}
    if host.offloading:
        facts["offloading_gib"] = host.offloading / GiB_bytes
        facts["offloading_tokens"] = offloaded_tokens(stages)
    if host.store:
        facts["store_gib"] = host.store / GiB_bytes
    return facts


def _graphs(plan: Plan, chip: Chip) -> Facts:
    deployment = plan.deployment
    padded_decodes = [] if deployment.pools else plan.padded_rows()
    return {
        "chip": chip.name,
        "max_num_seqs": deployment.max_num_seqs,
        "admitted_requests": deployment.admitted,
        "token_budget": deployment.token_budget,
        "graph_mode": deployment.mode.name,
        "requests_with_graphs": plan.covered,
        "target_graphs": [asdict(graph) for graph in plan.target_graphs],
        "has_adapter_graphs": deployment.has_adapters,
        "draft_graphs": [asdict(graph) for graph in plan.draft_graphs],
        "padding": None if deployment.pools else plan.padding,
        "batches": [
            {"requests": batch, "rows": batch * plan.verify_len_at(batch), "graph_rows": rows}
            for batch, rows in enumerate(padded_decodes, start=1)
        ],
        "streams": {"used": plan.streams, "available": deployment.streams.available},
    }
