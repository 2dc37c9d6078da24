"""Which rank holds which keys under decode context parallelism."""

from dataclasses import dataclass

from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.distributed import GroupCoordinator, get_dcp_group, get_tp_group
from vllm.utils.math_utils import cdiv, next_power_of_2
from vllm.utils.torch_utils import get_dtype_size

from vllm_ascend.attention.latent.limits import LATENT_SIZE, ROPE_SIZE


@dataclass(frozen=True)
class Shards:
    """A request's tokens go round `size` ranks, `interleave` at a time. Both are powers of two.

    Each rank packs its own tokens, in order, into the request's blocks.
    """

    size: int
    interleave: int
    rank: int = 0

    @classmethod
    def of(cls, parallel: ParallelConfig, rank: int = 0) -> "Shards":
        return cls(
            parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size, rank
        )

    @property
    def period(self) -> int:
        return self.size * self.interleave

    def local_len(self, length: int) -> int:
        """How many of a request's first `length` tokens this rank holds."""
        rounds, rest = divmod(length, self.period)
        last_share = min(max(rest - self.rank * self.interleave, 0), self.interleave)
        return rounds * self.interleave + last_share

    def whole_rounds(self, positions: range) -> range:
        """The places in a shard that hold `positions`, widened to be the same on every rank."""
        return range(
            positions.start // self.period * self.interleave,
            cdiv(positions.stop, self.period) * self.interleave,
        )

    def gathered_row_width(self, num_heads: int) -> int:
        """The values that a row holds at once while every rank's `num_heads` attend to a shard.

        Those are its queries and results, and the results again as they are sent and received.
        """
        attending = next_power_of_2(num_heads) * (2 * LATENT_SIZE + ROPE_SIZE)
        return self.size * (attending + 2 * num_heads * LATENT_SIZE)


def graph_bytes(model: ModelConfig, config: VllmConfig) -> int:
    """What the largest whole graph holds for its gathered rows, which it takes in one call."""
    shards = Shards.of(config.parallel_config)
    if shards.size == 1:
        return 0
    rows = decode_cudagraph_capture_max_tokens(config.compilation_config)
    width = shards.gathered_row_width(model.get_num_attention_heads(config.parallel_config))
    return rows * width * get_dtype_size(model.dtype)


def has_own_communicator(parallel: ParallelConfig) -> bool:
    """Ranks that are the whole tensor-parallel group use its one, and save 400 MB of buffers."""
    return 1 < parallel.decode_context_parallel_size < parallel.tensor_parallel_size


def shard_group() -> GroupCoordinator:
    """The ranks that hold a request's keys between them."""
    if get_dcp_group().world_size == get_tp_group().world_size:
        return get_tp_group()
    return get_dcp_group()
