"""Cuts a step's rows into tiles of equal size, as attention needs to take a bias."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend.attention.biased.limits import TILE_ROWS


@dataclass(eq=False)
class Tiles:
    """Consecutive rows of a step, for one call of attention. Arrays have an entry for each tile."""

    rows: slice
    requests: np.ndarray
    offsets: np.ndarray  # Of a tile's first row, within its request.
    lengths: np.ndarray
    device: torch.device

    @cached_property
    def tile_rows(self) -> int:
        return int(self.lengths.max())

    @cached_property
    def places(self) -> Tensor:
        """`requests` and `offsets`, on the device."""
        return self._upload(np.stack([self.requests, self.offsets]))

    def gather(self, x: Tensor) -> Tensor:
        """(tiles, tile rows, ...) from a step's rows. A short tile repeats its last."""
        x = x[self.rows]
        if self._are_padded:
            x = x.index_select(0, self._sources)
        return x.unflatten(0, (len(self.lengths), self.tile_rows))

    def scatter(self, tiled: Tensor, output: Tensor) -> None:
        """The reverse of `gather`."""
        tiled = tiled.flatten(0, 1)
        if self._are_padded:
            tiled = tiled.index_select(0, self._kept)
        output[self.rows].copy_(tiled)

    @cached_property
    def _are_padded(self) -> bool:
        return self.lengths.min() < self.tile_rows

    @cached_property
    def _sources(self) -> Tensor:
        starts = self.lengths.cumsum() - self.lengths
        within = np.minimum(np.arange(self.tile_rows), self.lengths[:, None] - 1)
        return self._upload((starts[:, None] + within).ravel())

    @cached_property
    def _kept(self) -> Tensor:
        return self._upload(np.flatnonzero(np.arange(self.tile_rows) < self.lengths[:, None]))

    def _upload(self, values: np.ndarray) -> Tensor:
        return async_tensor_h2d(values.astype(np.int32), self.device)


def cut(
    query_starts: list[int], decode_rows: int, max_rows: int, device: torch.device
) -> Iterator[Tiles]:
    """Decodes go apart from prompts, whose tiles are far longer. No call exceeds `max_rows`."""
    spans = enumerate(itertools.pairwise(query_starts))
    query_lens = [(request, end - start) for request, (start, end) in spans if end > start]
    first_row = 0
    for _, alike in itertools.groupby(query_lens, key=lambda entry: entry[1] > decode_rows):
        tiles = np.array(
            [
                (request, offset, min(query_len - offset, TILE_ROWS))
                for request, query_len in alike
                for offset in range(0, query_len, TILE_ROWS)
            ]
        )
        tiles_in_call = max_rows // tiles[:, 2].max()
        for first in range(0, len(tiles), tiles_in_call):
            requests, offsets, lengths = tiles[first : first + tiles_in_call].T
            rows = slice(first_row, first_row + int(lengths.sum()))
            yield Tiles(rows, requests, offsets, lengths, device)
            first_row = rows.stop
