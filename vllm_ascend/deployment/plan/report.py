"""A plan in words."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from vllm.config import CUDAGraphMode

from vllm_ascend.deployment.plan.model import Deployment, Graph, Plan, default_sizes
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.device.runtime import DRIVER_VERSION_FILE
from vllm_ascend.graph.streams import ADVICE


@dataclass(frozen=True)
class Limit:
    binds: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.binds} {self.remedy}".rstrip()


UNCOUNTED = Limit(
    "Memory is not counted: vLLM cannot build this model without real tensors.",
    "`vllm serve` may still refuse its layers or its size.",
)


def summary(plan: Plan) -> str:
    deployment = plan.deployment
    target = sum(graph.pieces == 1 for graph in plan.target_graphs)
    draft = sum(graph.pieces == 1 for graph in plan.draft_graphs)
    prompts = ""
    if plan.prompt_sizes:
        prompts = f"prompt steps up to {max(plan.prompt_sizes)} rows"
    if plan.num_pieces:
        prompts += f" ({plan.num_pieces} pieces)"
    decodes = (
        f"decode batches up to {plan.covered} "
        f"({target} target, {draft} draft, {plan.padding:.1%} padding)"
    )
    graphs = " and ".join(filter(None, ["" if deployment.pools else decodes, prompts]))
    return (
        f"{deployment.admitted} of {deployment.max_num_seqs} requests admitted; "
        f"{deployment.mode.name} graphs for {graphs or 'no step'}; "
        f"{plan.streams} of {deployment.streams.available} streams"
    )


def departures(plan: Plan, target: list[Graph], draft: list[Graph]) -> Iterator[str]:
    """How the graphs that were captured differ from the plan's."""
    models = [("target", plan.target_graphs, target), ("draft", plan.draft_graphs, draft)]
    for name, planned, captured in models:
        if Counter(planned) != Counter(captured):
            yield (
                f"The {name} captured {_graphs(captured)}, but the plan has {_graphs(planned)}. "
                "Its counts of streams and padding do not hold."
            )


def _graphs(graphs: list[Graph]) -> str:
    rows = sorted(graph.rows for graph in graphs)
    return f"{sum(graph.pieces for graph in graphs)} graphs for {rows} rows"


def stream_limit(plan: Plan) -> Limit:
    return Limit(
        f"{plan.num_graphs} graphs need {plan.streams} streams, "
        f"and the card has {plan.deployment.streams.available} for them.",
        ADVICE,
    )


def thinned_prompt_sizes(plan: Plan) -> Limit | None:
    """Only where the sizes are ours, and the driver's streams cut them short."""
    deployment = plan.deployment
    sizes = plan.prompt_sizes
    num_wanted = len(deployment.wanted_prompt_sizes)
    usual_mode = CUDAGraphMode.PIECEWISE if deployment.pools else CUDAGraphMode.FULL_AND_PIECEWISE
    if deployment.mode != usual_mode or len(sizes) >= num_wanted:
        return None
    if sizes != default_sizes(deployment, plan.sizes.decode_requests).prefill_tokens:
        return None
    eager = f"steps of over {max(sizes)} rows with a prompt" if sizes else "prompts"
    return Limit(
        f"The driver's streams hold {len(sizes)} of {num_wanted} sizes of graphs for prompts, so "
        f"{eager} run eagerly.",
        f"Drivers from 25.5.1 on hold more. If yours is one, make {DRIVER_VERSION_FILE} readable "
        "or set VLLM_ASCEND_DRIVER_VERSION.",
    )


def dropped_schedule(plan: Plan) -> Limit:
    return Limit(
        "vLLM dropped num_speculative_tokens_per_batch_size, so every batch drafts "
        f"{plan.deployment.verify_len - 1} tokens.",
        "An MoE's data-parallel ranks step together, and cannot each choose a number. "
        "Tensor parallelism alone keeps the schedule.",
    )


def budget_limit(deployment: Deployment) -> Limit | None:
    budget = deployment.token_budget
    verify_len = deployment.verify_len
    decode_tokens = deployment.max_num_seqs * verify_len
    prefill_room = budget - deployment.admitted * verify_len
    # With less than this beside the decodes, even a short prompt takes many steps.
    enough_room = min(BLOCK_SIZE, deployment.max_model_len - verify_len)
    admits_all = budget >= decode_tokens
    if admits_all and prefill_room >= enough_room:
        return None

    flags = deployment.budget_flags(decode_tokens + enough_room)
    default = f"Drop {' and '.join(flags)}: the default admits all and leaves room for prefill."
    if admits_all:
        return Limit(
            f"A budget of {budget} tokens leaves {prefill_room or 'none'} for prefill beside "
            f"{deployment.admitted} decoding requests, so prompts take many steps.",
            default,
        )
    least = " ".join(f"{flag} {decode_tokens}" for flag in deployment.budget_flags(decode_tokens))
    return Limit(
        f"A budget of {budget} tokens admits {deployment.admitted} of {deployment.max_num_seqs} "
        f"requests, at {verify_len} rows each.",
        f"{default} {least} is the least that admits all, and leaves none.",
    )


def limits(plan: Plan) -> list[Limit]:
    deployment = plan.deployment
    admitted = deployment.admitted
    max_num_seqs = deployment.max_num_seqs
    found = []
    if not deployment.pools and (limit := budget_limit(deployment)):
        found.append(limit)
    if admitted < max_num_seqs and deployment.token_budget >= max_num_seqs * deployment.verify_len:
        found.append(
            Limit(
                f"--max-num-active-seqs admits {admitted} of {max_num_seqs} requests.",
                "Drop it to admit all.",
            )
        )
    if deployment.mode and deployment.decodes and plan.covered < admitted:
        found.append(
            Limit(
                f"The capture sizes leave graphs for only {plan.covered} of {admitted} admitted "
                "requests; larger batches run eagerly, which is much slower.",
                "Drop max_cudagraph_capture_size and the other sizes from --compilation-config "
                "to give every batch a graph.",
            )
        )
    if deployment.mode and deployment.draft_block and not plan.draft_graphs:
        found.append(
            Limit(
                f"The draft has no graph under {deployment.mode.name} with these sizes.",
                '--compilation-config \'{"cudagraph_mode": "FULL_AND_PIECEWISE"}\' captures it.',
            )
        )
    if limit := thinned_prompt_sizes(plan):
        found.append(limit)
    if not plan.fits_streams:
        found.append(stream_limit(plan))
    return found
