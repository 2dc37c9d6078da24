"""What dense and sparse latent attention share: the cache's layout and the absorbed products."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import torch.nn.functional as F
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.attention.backend import AttentionImplBase
from vllm.v1.kv_cache_interface import AttentionSpec

from vllm_ascend.attention.backend import AscendBackend
from vllm_ascend.attention.kind import AscendLayer
from vllm_ascend.attention.latent.limits import LATENT_SIZE, ROPE_SIZE


def per_head(rows: Tensor, weights: Tensor) -> Tensor:
    """(rows, heads, K) by (heads, K, N) to a contiguous (rows, heads, N)."""
    rows = rows[:, : len(weights)]
    if rows.shape[1] * rows.shape[2] < 65536:  # The operator's limit for transposing by itself.
        return torch_npu.npu_transpose_batchmatmul(
            rows, weights, perm_x1=(1, 0, 2), perm_y=(1, 0, 2)
        )
    return torch_npu.npu_transpose_batchmatmul(rows.transpose(0, 1), weights, perm_y=(1, 0, 2))


class LatentWeights(Protocol):
    """What an implementation reads of the layer that calls it."""

    key_up: Tensor  # From the implementation's `key_up_of`.
    value_up: Tensor  # W_UV, as (heads, latent size, v_head_dim).

    @property
    def planes(self) -> list[Tensor]:
        """The caches of the latents, of the rotary keys, and last of any indexer's keys.

        An int8 cache has one plane for the first two.
        """

    @property
    def kv_b_proj(self) -> Callable[[Tensor], tuple[Tensor, Tensor | None]]: ...


class LatentAttention(AscendLayer, AttentionImplBase):
    # It takes (layer, q_nope, q_pe, metadata), and the top-k indices too if it is sparse. It
    # returns (rows, heads, v_head_dim).
    attend: Callable[..., Tensor]

    def __init__(
        self, num_heads: int, scale: float, qk_nope_head_dim: int, v_head_dim: int, **kwargs: Any
    ) -> None:
        self.num_heads = num_heads
        self.padded_heads = next_power_of_2(num_heads)
        self.scale = scale
        self.qk_nope_head_dim = qk_nope_head_dim
        self.v_head_dim = v_head_dim
        self.topk_indices_buffer: Tensor = kwargs.get("topk_indices_buffer")
        self.is_in_our_layer = False  # Only that one can call it.

    def features(self) -> Iterator[str]:
        yield "latent attention"
        if self.is_sparse:
            yield "an indexer"
        if not self.is_in_our_layer:
            yield "latent attention in a layer of the model's own"

    def key_up_of(self, w_uk: Tensor) -> Tensor:
        """W_UK, which is (heads, qk_nope_head_dim, latent size), as `attend` multiplies by it."""
        return F.pad(w_uk, (0, 0, 0, 0, 0, self.padded_heads - self.num_heads))

    def row_width(self) -> int:
        """The most values that a call holds for each row of the token budget."""
        qk_head_dim = self.qk_nope_head_dim + ROPE_SIZE
        return self.padded_heads * (2 * qk_head_dim + 3 * LATENT_SIZE + self.v_head_dim)

    def piece_row_width(self) -> int:
        """The query as it is projected and as it is handed on, and the output."""
        return self.padded_heads * (2 * (self.qk_nope_head_dim + ROPE_SIZE) + self.v_head_dim)


class PlaneBackend(AscendBackend):
    """A cache of one contiguous (blocks, block size, width), and no attention of its own."""

    IMPL: ClassVar[type] = LatentAttention

    @classmethod
    @override
    def is_mla(cls) -> bool:
        return True

    @classmethod
    @override
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """vLLM sizes a hybrid's blocks by a whole entry, but only the latent shares their pool."""
        if spec.head_size == LATENT_SIZE + ROPE_SIZE:
            return replace(spec, head_size=LATENT_SIZE)
        return spec


class NoPrefillBackend:
    """vLLM's MLAAttention always builds one, for the forward pass that ours replaces."""

    def __init__(self, **_: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"
