"""Gives EAGLE3's and MTP's later passes a graph for every admitted batch, and for no other.

Cause: vLLM captures them up to --max-num-seqs, however few requests are active.
Remove when it sizes them by the active requests.

Every process needs it: vLLM derives sizes from these whenever it copies a configuration, and
refuses a copy whose sizes differ from the original's.
"""

from vllm.config import VllmConfig

from vllm_ascend.graph.sizes import graph_sizes

one_row_sizes = VllmConfig.get_draft_decode_cudagraph_request_sizes


def _admitted_sizes(self: VllmConfig) -> list[int]:
    max_num_active_seqs = self.scheduler_config.max_num_active_seqs
    sizes = one_row_sizes(self)
    return graph_sizes(max_num_active_seqs) if max_num_active_seqs and sizes else sizes


def apply() -> None:
    VllmConfig.get_draft_decode_cudagraph_request_sizes = _admitted_sizes
