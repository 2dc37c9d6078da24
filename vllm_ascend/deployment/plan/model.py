"""The plan: what is admitted, which graphs are captured, and what limits either."""

import bisect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from vllm.config.compilation import CUDAGraphMode, decode_cudagraph_capture_shapes

from vllm_ascend.graph.sizes import graph_sizes, prompt_step_sizes
from vllm_ascend.graph.streams import StreamBudget

PLAIN_DECODES = 256  # vLLM's default, for which it gives the budget below.
PLAIN_BUDGET = 2048
PREFILL_ROOM = PLAIN_BUDGET - PLAIN_DECODES


def default_token_budget(vllm_default: int, max_num_seqs: int, draft_tokens: int) -> int:
    return max(vllm_default, max_num_seqs * (draft_tokens + 1) + PREFILL_ROOM)


def least_default_budget(max_num_seqs: int, draft_tokens: int) -> int:
    return default_token_budget(PLAIN_BUDGET, max_num_seqs, draft_tokens)


@dataclass(frozen=True)
class Deployment:
    max_num_seqs: int
    max_active_seqs: int
    token_budget: int
    max_model_len: int
    mode: CUDAGraphMode
    layers: int  # The target's, counted by how often they cut a piecewise graph.
    streams: StreamBudget
    verify_len: int = 1  # A request's rows in a target step: 1 + draft tokens.
    # Each length that a step may verify, with the largest batch that uses it.
    verify_lens: Mapping[int, int] | None = None
    adaptive: bool = False
    draft_block: int = 0  # A request's rows in a DFlash or DSpark pass.
    eagle_layers: int = 0  # The layers in a pass of EAGLE3 or MTP.
    has_mtp_modules: bool = False  # Whether each pass of MTP has a module of its own.
    lookup_only: int = 0  # The last positions of a step, for which the draft makes no pass.
    # It is above `token_budget` where --max-num-scheduled-tokens sets that.
    batched_tokens: int = 0
    decodes: bool = True  # A prefill server's requests end with their first token.
    pools: bool = False  # Its steps hold only prompts, whose states a pooler takes.
    has_adapters: bool = False

    def budget_flags(self, needed: int) -> list[str]:
        """The flags that hold a step below `needed` tokens."""
        flags = []
        if self.token_budget < min(self.batched_tokens, needed):
            flags.append("--max-num-scheduled-tokens")
        if self.batched_tokens < needed:
            flags.append("--max-num-batched-tokens")
        return flags

    @property
    def admitted(self) -> int:
        """More could be running, but no step would hold them, and it would run eagerly."""
        return min(self.max_active_seqs, self.token_budget // self.verify_len)

    @property
    def has_decode_graphs(self) -> bool:
        return self.mode.separate_routine()

    @property
    def wanted_prompt_sizes(self) -> list[int]:
        """The rows of the graphs that prompts get if streams allow, the most needed first."""
        longest = min(self.token_budget, self.max_num_seqs * self.max_model_len)
        # A pooling model's clients send whole batches of prompts, which make steps of any size.
        other_rows = longest if self.pools else self.admitted * self.verify_len
        return prompt_step_sizes(other_rows, limit=longest)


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


def default_sizes(deployment: Deployment, given_decode_sizes: list[int] | None = None) -> Sizes:
    """Sizes that give every admitted batch a graph, thinned out until the streams hold them."""
    admitted = deployment.admitted
    max_decode_tokens = admitted * deployment.verify_len
    max_graphs = deployment.streams.max_graphs

    def sizes_of(decode_requests: list[int], prefill_tokens: list[int]) -> Sizes:
        return Sizes(
            decode_requests=decode_requests,
            prefill_tokens=prefill_tokens,
            decode_token_cap=max_decode_tokens,
            draft_token_cap=max_decode_tokens,
        )

    def num_graphs(decode_requests: list[int], prefill_tokens: list[int]) -> int:
        return Plan(deployment, sizes_of(decode_requests, prefill_tokens)).num_graphs

    decode = graph_sizes(admitted if deployment.decodes else 1)
    while len(decode) > 1 and num_graphs(decode, []) > max_graphs:
        decode = graph_sizes(admitted, at_most=len(decode) - 1)
    if given_decode_sizes is not None:
        decode = given_decode_sizes
    if not deployment.mode.mixed_mode():
        return sizes_of(decode, [])

    # Graphs keyed by rows come out of the streams that the decode graphs leave.
    num_decode_graphs = num_graphs(decode, [])
    graphs_per_size = num_graphs(decode, [1]) - num_decode_graphs
    for_decodes = []
    for_prompts = deployment.wanted_prompt_sizes
    if deployment.has_decode_graphs or deployment.pools:
        max_sizes = (deployment.streams.safe_graphs - num_decode_graphs) // graphs_per_size
    else:  # Decodes run in these graphs too, and come first.
        max_sizes = (max_graphs - num_decode_graphs) // graphs_per_size
        batch_sizes = graph_sizes(admitted, at_most=max_sizes)
        for_decodes = [num_reqs * deployment.verify_len for num_reqs in batch_sizes]
        for_prompts = [size for size in for_prompts if size > max_decode_tokens]
    num_spare = max(max_sizes - len(for_decodes), 0)
    return sizes_of(decode, for_decodes + sorted(for_prompts[:num_spare]))


@dataclass(frozen=True)
class Plan:
    """Mirrors what vLLM's graph managers capture; a property test holds the two equal."""

    deployment: Deployment
    sizes: Sizes

    @property
    def target_graphs(self) -> list[Graph]:
        graphs = self._verifier_graphs(self.deployment.layers)
        # Each is captured without adapters, and again with them.
        return graphs * 2 if self.deployment.has_adapters else graphs

    @property
    def draft_graphs(self) -> list[Graph]:
        deployment = self.deployment
        sizes = self.sizes
        # The first pass of EAGLE3 or MTP has the shape of the target's step.
        graphs = self._verifier_graphs(deployment.eagle_layers) if deployment.eagle_layers else []
        if deployment.has_mtp_modules:  # A whole graph holds all modules, and pieces only one.
            in_pieces = [graph for graph in graphs if graph.pieces > 1]
            return graphs + in_pieces * (deployment.verify_len - 2)
        if deployment.mode.decode_mode() != CUDAGraphMode.FULL:
            return graphs
        if deployment.draft_block:
            query_lens = {deployment.draft_block: deployment.max_num_seqs}
            return _uniform_graphs(sizes.decode_requests, query_lens, sizes.draft_token_cap)
        num_passes = deployment.verify_len - 1 - deployment.lookup_only
        if deployment.eagle_layers and num_passes > 1 and sizes.decode_requests:
            # Its later passes have one row for each request.
            batch_sizes = graph_sizes(deployment.admitted)
            query_lens = {1: deployment.max_num_seqs}
            graphs += _uniform_graphs(batch_sizes, query_lens, sizes.decode_token_cap)
        return graphs

    def _verifier_graphs(self, layers: int) -> list[Graph]:
        deployment = self.deployment
        sizes = self.sizes
        graphs = []
        if deployment.has_decode_graphs and deployment.adaptive:
            rows = max(sizes.decode_requests, default=0) * deployment.verify_len
            rows = min(rows, sizes.decode_token_cap, deployment.token_budget)
            graphs = [Graph(size) for size in graph_sizes(rows)]
        elif deployment.has_decode_graphs:
            lens = deployment.verify_lens or {deployment.verify_len: deployment.max_num_seqs}
            graphs = _uniform_graphs(sizes.decode_requests, lens, sizes.decode_token_cap)
        if mixed_mode := deployment.mode.mixed_mode():
            pieces = layers + 1 if mixed_mode == CUDAGraphMode.PIECEWISE else 1
            graphs += [Graph(rows, pieces=pieces) for rows in self.prompt_sizes]
        return graphs

    @property
    def prompt_sizes(self) -> list[int]:
        """The rows of the graphs that take a step with a prompt."""
        deployment = self.deployment
        if not deployment.mode.mixed_mode():
            return []
        longest = deployment.max_num_seqs * deployment.max_model_len
        return [rows for rows in self.sizes.prefill_tokens if rows <= longest]

    @property
    def num_graphs(self) -> int:
        return sum(graph.pieces for graph in self.target_graphs + self.draft_graphs)

    @property
    def num_pieces(self) -> int:
        graphs = self.target_graphs + self.draft_graphs
        return sum(graph.pieces for graph in graphs if graph.pieces > 1)

    @property
    def streams(self) -> int:
        return self.num_graphs * self.deployment.streams.per_graph

    @property
    def fits_streams(self) -> bool:
        return self.streams <= self.deployment.streams.available

    def verify_len_at(self, batch: int) -> int:
        """The rows that each request has in a step of this many requests."""
        verify_lens = self.deployment.verify_lens or {}
        tiers = sorted((largest_batch, length) for length, largest_batch in verify_lens.items())
        for largest_batch, length in tiers:
            if batch <= largest_batch:
                return length
        return self.deployment.verify_len

    def padded_rows(self) -> list[int | None]:
        """For each admitted batch size, the rows of the target graph that decodes it."""
        # The sizes of each kind of graph, by its rows for a request and whether it is piecewise.
        sizes_by_kind: dict[tuple[int | None, bool], list[int]] = defaultdict(list)
        for graph in sorted(self.target_graphs, key=lambda graph: graph.rows):
            sizes_by_kind[graph.rows_per_request, graph.pieces > 1].append(graph.rows)

        def graph_rows(batch: int) -> int | None:
            length = self.verify_len_at(batch)
            # vLLM prefers a graph of the batch's own shape, then a whole graph, then pieces.
            for kind in ((length, False), (None, False), (None, True)):
                sizes = sizes_by_kind[kind]
                index = bisect.bisect_left(sizes, batch * length)
                if index < len(sizes):
                    return sizes[index]
            return None

        return [graph_rows(batch) for batch in range(1, self.deployment.admitted + 1)]

    @property
    def covered(self) -> int:
        """Every decode batch of up to this many requests has a target graph."""
        padded_rows = self.padded_rows()
        return padded_rows.index(None) if None in padded_rows else len(padded_rows)

    @property
    def padding(self) -> float:
        """Padding rows over real rows, across the batch sizes that have a graph."""
        real_rows = 0
        graph_rows = 0
        for batch, padded in enumerate(self.padded_rows(), start=1):
            if padded:
                real_rows += batch * self.verify_len_at(batch)
                graph_rows += padded
        return (graph_rows - real_rows) / real_rows if real_rows else 0.0


def _uniform_graphs(
    batch_sizes: list[int], query_lens: Mapping[int, int], max_tokens: int
) -> list[Graph]:
    shapes = decode_cudagraph_capture_shapes(batch_sizes, query_lens, max_tokens)
    return [Graph(rows=num_reqs * query_len, requests=num_reqs) for num_reqs, query_len in shapes]
