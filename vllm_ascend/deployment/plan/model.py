"""The plan: what is admitted, which graphs are captured, and what limits either."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass

from vllm.config.compilation import CUDAGraphMode, decode_cudagraph_capture_shapes

from vllm_ascend.graph.sizes import graph_sizes
from vllm_ascend.graph.streams import StreamBudget

PLAIN_DECODES = 256  # vLLM's default, for which it gives 2048 tokens.
PREFILL_ROOM = 2048 - PLAIN_DECODES
PREFILL_SIZES = (16, 32, 64, 128, 256, 512)


def default_token_budget(vllm_default: int, max_num_seqs: int, draft_tokens: int) -> int:
    return max(vllm_default, max_num_seqs * (draft_tokens + 1) + PREFILL_ROOM)


@dataclass(frozen=True)
class Deployment:
    max_num_seqs: int
    max_active_seqs: int
    token_budget: int
    max_model_len: int
    mode: CUDAGraphMode
    layers: int
    streams: StreamBudget
    verify_len: int = 1  # A request's rows in a target step: 1 + draft tokens.
    # Each length that a step may verify, with the largest batch that uses it.
    verify_lens: Mapping[int, int] | None = None
    adaptive: bool = False
    draft_block: int = 0  # A request's rows in a DFlash or DSpark pass.
    eagle_layers: int = 0  # In a pass of EAGLE3 or MTP.
    batched_tokens: int = 0  # Above `token_budget` where --max-num-scheduled-tokens sets that.

    def budget_flags(self, needed: int) -> list[str]:
        """The flags that hold a step below `needed` tokens."""
        flags = ["--max-num-scheduled-tokens"] * (
            self.token_budget < min(self.batched_tokens, needed)
        )
        return flags + ["--max-num-batched-tokens"] * (self.batched_tokens < needed)

    @property
    def admitted(self) -> int:
        """More could be running, but no step would hold them, and it would run eagerly."""
        return min(self.max_active_seqs, self.token_budget // self.verify_len)

    @property
    def has_decode_graphs(self) -> bool:
        return self.mode.separate_routine()


@dataclass(frozen=True)
class Sizes:
    """vLLM's capture options."""

    decode_requests: list[int]
    prefill_tokens: list[int]
    decode_token_cap: int
    draft_token_cap: int


@dataclass(frozen=True, order=True)
class Graph:
    rows: int
    requests: int | None = None  # None where any batch of up to `rows` rows fits.
    pieces: int = 1

    @property
    def rows_per_request(self) -> int | None:
        return self.rows // self.requests if self.requests else None


def default_sizes(deployment: Deployment) -> Sizes:
    admitted, verify_len = deployment.admitted, deployment.verify_len
    cap = admitted * verify_len

    def graphs(decode: list[int], prefill: list[int]) -> int:
        return Plan(deployment, Sizes(decode, prefill, cap, cap)).num_graphs

    most, decode = deployment.streams.max_graphs, graph_sizes(admitted)
    while len(decode) > 1 and graphs(decode, []) > most:
        decode = graph_sizes(admitted, at_most=len(decode) - 1)
    if not deployment.mode.mixed_mode():
        return Sizes(decode, [], cap, cap)

    # Graphs keyed by rows come out of the streams that the decode graphs leave.
    longest = min(deployment.token_budget, deployment.max_num_seqs * deployment.max_model_len)
    prefill = [size for size in PREFILL_SIZES if size <= longest]
    taken = graphs(decode, [])
    room = (most - taken) // (graphs(decode, [1]) - taken)
    sizes = []
    if not deployment.has_decode_graphs:
        sizes = [count * verify_len for count in graph_sizes(admitted, at_most=room)]
        prefill = [size for size in prefill if size > cap]
    spare = max(room - len(sizes), 0)
    return Sizes(decode, sizes + prefill[len(prefill) - min(spare, len(prefill)) :], cap, cap)


@dataclass(frozen=True)
class Plan:
    """Mirrors what vLLM's graph managers capture; a property test holds the two equal."""

    deployment: Deployment
    sizes: Sizes

    @property
    def target_graphs(self) -> list[Graph]:
        return self._verifier_graphs(self.deployment.layers)

    @property
    def draft_graphs(self) -> list[Graph]:
        deployment, sizes = self.deployment, self.sizes
        graphs = self._verifier_graphs(deployment.eagle_layers) if deployment.eagle_layers else []
        if deployment.mode.decode_mode() != CUDAGraphMode.FULL:
            return graphs
        seqs = deployment.max_num_seqs
        if deployment.draft_block:
            lens = {deployment.draft_block: seqs}
            return _uniform_graphs(sizes.decode_requests, lens, sizes.draft_token_cap)
        if deployment.eagle_layers and deployment.verify_len > 2 and sizes.decode_requests:
            one_row = graph_sizes(deployment.admitted)
            graphs += _uniform_graphs(one_row, {1: seqs}, sizes.decode_token_cap)
        return graphs

    def _verifier_graphs(self, layers: int) -> list[Graph]:
        deployment, sizes = self.deployment, self.sizes
        graphs = []
        if deployment.has_decode_graphs and deployment.adaptive:
            rows = max(sizes.decode_requests, default=0) * deployment.verify_len
            rows = min(rows, sizes.decode_token_cap, deployment.token_budget)
            graphs = [Graph(size) for size in graph_sizes(rows)]
        elif deployment.has_decode_graphs:
            lens = deployment.verify_lens or {deployment.verify_len: deployment.max_num_seqs}
            graphs = _uniform_graphs(sizes.decode_requests, lens, sizes.decode_token_cap)
        if mixed := deployment.mode.mixed_mode():
            pieces = layers + 1 if mixed == CUDAGraphMode.PIECEWISE else 1
            longest = deployment.max_num_seqs * deployment.max_model_len
            graphs += [Graph(n, None, pieces) for n in sizes.prefill_tokens if n <= longest]
        return graphs

    @property
    def num_graphs(self) -> int:
        return sum(graph.pieces for graph in self.target_graphs + self.draft_graphs)

    @property
    def streams(self) -> int:
        return self.num_graphs * self.deployment.streams.per_graph

    @property
    def fits_streams(self) -> bool:
        return self.streams <= self.deployment.streams.available

    def verify_len_at(self, batch: int) -> int:
        tiers = sorted((top, n) for n, top in (self.deployment.verify_lens or {}).items())
        return next((n for top, n in tiers if batch <= top), self.deployment.verify_len)

    def padded_rows(self) -> list[int | None]:
        """For each admitted batch size, the rows of the target graph that decodes it."""
        graphs = self.target_graphs
        # vLLM prefers a graph of the batch's own shape, then a whole graph, then pieces.
        kinds: dict[tuple[int | None, bool], list[int]] = {}
        for graph in sorted(graphs, key=lambda graph: graph.rows):
            kinds.setdefault((graph.rows_per_request, graph.pieces > 1), []).append(graph.rows)
        padded = []
        for batch in range(1, self.deployment.admitted + 1):
            length = self.verify_len_at(batch)
            rows = batch * length
            choices = (kinds.get(key, []) for key in ((length, False), (None, False), (None, True)))
            fitting = (c[bisect.bisect_left(c, rows)] for c in choices if c and c[-1] >= rows)
            padded.append(next(fitting, None))
        return padded

    @property
    def covered(self) -> int:
        """Every decode batch of up to this many requests has a target graph."""
        return [*self.padded_rows(), None].index(None)

    @property
    def padding(self) -> float:
        """Padding rows over real rows, across the batch sizes that have a graph."""
        pairs = [
            (padded, batch * self.verify_len_at(batch))
            for batch, padded in enumerate(self.padded_rows(), start=1)
            if padded
        ]
        return sum(a - b for a, b in pairs) / sum(b for _, b in pairs) if pairs else 0.0


def _uniform_graphs(requests: list[int], lens: Mapping[int, int], cap: int) -> list[Graph]:
    return [Graph(n * rows, n) for n, rows in decode_cudagraph_capture_shapes(requests, lens, cap)]
