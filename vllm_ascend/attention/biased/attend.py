"""Biased attention, in two calls of the fused operator.

The operator takes a bias only for every key of a call. So one call has a fixed number of *near*
blocks, which the device picks, and another has the *far* keys before them, which are all visible
and unbiased. A window has no far keys, and so needs no task update.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_ascend.attention.backend import NO_MASK
from vllm_ascend.attention.biased.backend import BiasedMetadata
from vllm_ascend.attention.biased.kernels.near_keys import NearKeys, near_bias
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.graph.acl_graph import AclGraph


@dataclass
class BiasedKeys:
    """A layer's cache, and how its rows see it."""

    key_cache: Tensor  # (blocks, block size, heads x head size), as is `value_cache`.
    value_cache: Tensor
    bias_table: Tensor  # (relative size, extent). Its last column is for a row's own key.
    is_window: bool

    def attend(
        self, query: Tensor, relative: Tensor, metadata: BiasedMetadata, output: Tensor
    ) -> None:
        """`query` is already scaled. It, `relative` and `output` are (rows, heads, size)."""
        if graph := AclGraph.capturing:
            self._capture(graph, query, relative, metadata, output)
            return
        for tiles in metadata.tiles:
            tiled_query = tiles.gather(query)
            near = metadata.near_keys(tiles, extent=self.bias_table.shape[1])
            result, near_lse = self._attend_near(tiled_query, tiles.gather(relative), near)
            if not self.is_window and (arguments := metadata.far_arguments(tiles)):
                far, far_lse = torch_npu.npu_fused_infer_attention_score(
                    tiled_query.flatten(0, 1),
                    self.key_cache,
                    self.value_cache,
                    **self._options(query, "TND"),
                    **arguments,
                )
                _merge(result, near_lse, far, far_lse, near)
            tiles.scatter(result, output)
        num_real_rows = metadata.tiles[-1].rows.stop
        if num_real_rows < len(output):
            output[num_real_rows:].zero_()

    def _capture(
        self,
        graph: AclGraph,
        query: Tensor,
        relative: Tensor,
        metadata: BiasedMetadata,
        output: Tensor,
    ) -> None:
        num_reqs = len(metadata.block_table)
        shape = num_reqs, len(query) // num_reqs
        near = metadata.captured_near_keys(graph, shape[1], extent=self.bias_table.shape[1])
        result, near_lse = self._attend_near(
            query.unflatten(0, shape), relative.unflatten(0, shape), near
        )
        if not self.is_window:
            far = torch.empty_like(query)
            far_lse = query.new_empty(*query.shape[:2], 1, dtype=torch.float32)
            inputs = query, self.key_cache, self.value_cache
            metadata.capture(graph, inputs, self._options(query, "TND"), far, far_lse)
            _merge(result, near_lse, far, far_lse, near)
        output.copy_(result.flatten(0, 1))

    def _attend_near(
        self, query: Tensor, relative: Tensor, near: NearKeys
    ) -> tuple[Tensor, Tensor]:
        bias = near_bias(relative @ self.bias_table, near, self.is_window)
        return torch_npu.npu_fused_infer_attention_score(
            query,
            self.key_cache,
            self.value_cache,
            pse_shift=bias,
            block_table=near.block_table,
            actual_seq_lengths_kv=[bias.shape[-1]] * len(query),
            **self._options(query, "BSND"),
        )

    def _options(self, query: Tensor, layout: str) -> dict[str, Any]:
        num_heads, head_size = query.shape[-2:]
        return {
            "num_heads": num_heads,
            "num_key_value_heads": self.key_cache.shape[-1] // head_size,
            "scale": 1.0,
            "input_layout": layout,
            "block_size": BLOCK_SIZE,
            "sparse_mode": NO_MASK,
            "softmax_lse_flag": not self.is_window,
        }


def _merge(result: Tensor, near_lse: Tensor, far: Tensor, far_lse: Tensor, near: NearKeys) -> None:
    """Adds the far keys' share to the near keys' `result`, which is (tiles, rows, heads, size)."""
    near_lse = near_lse.transpose(1, 2)
    far_share = (far_lse.view(near_lse.shape) - near_lse).add_(near.far_gates).sigmoid_()
    result.lerp_(far.view_as(result), far_share.to(result.dtype))
