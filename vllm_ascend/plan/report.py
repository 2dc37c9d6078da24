"""A plan in words."""

from dataclasses import dataclass

from vllm_ascend.plan.model import Plan
from vllm_ascend.plan.streams import ADVICE


@dataclass(frozen=True)
class Limit:
    binds: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.binds} {self.remedy}"


def summary(plan: Plan) -> str:
    deployment = plan.deployment
    return (
        f"{deployment.admitted} of {deployment.max_num_seqs} requests admitted; "
        f"{deployment.mode.name} graphs for decode batches up to {plan.covered} "
        f"({len(plan.target_graphs)} target, {len(plan.draft_graphs)} draft, "
        f"{plan.padding:.1%} padding); {plan.streams} of {deployment.streams.available} streams"
    )


def stream_limit(plan: Plan) -> Limit:
    return Limit(
        f"{plan.num_graphs} graphs need {plan.streams} streams, "
        f"and the card has {plan.deployment.streams.available} for them.",
        ADVICE,
    )


def limits(plan: Plan) -> list[Limit]:
    deployment = plan.deployment
    admitted, seqs = deployment.admitted, deployment.max_num_seqs
    found = []
    if deployment.token_budget < seqs * deployment.verify_len:
        found.append(
            Limit(
                f"A budget of {deployment.token_budget} tokens admits {admitted} of {seqs} "
                f"requests, at {deployment.verify_len} rows each.",
                f"--max-num-batched-tokens {seqs * deployment.verify_len} admits all.",
            )
        )
    elif admitted < seqs:
        found.append(
            Limit(
                f"--max-num-active-seqs admits {admitted} of {seqs} requests.",
                "Drop it to admit all.",
            )
        )
    if deployment.mode and plan.covered < admitted:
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
                '--compilation-config \'{"cudagraph_mode": "FULL_DECODE_ONLY"}\' captures it.',
            )
        )
    if not plan.fits_streams:
        found.append(stream_limit(plan))
    return found
