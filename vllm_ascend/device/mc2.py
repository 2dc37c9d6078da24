"""What each chip's MC2 operators take. They send a row only to the ranks of its experts.

The limits are from the tiling and the README of moe_distribute_dispatch_v2, in CANN's
ops-transformer.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from vllm_ascend.device.chips import CHIPS, Chip

MIB = 1 << 20
MAX_EXPERTS = 1024
MAX_TOP_K = 16
WORKSPACE_BYTES = 18 * MIB  # On either chip, whatever the shapes.


@dataclass(frozen=True)
class Mc2Shape:
    ranks: int
    experts: int  # On all ranks together.
    top_k: int
    hidden_size: int

    def received_rows(self, rows: int) -> int:
        """The most that reach one rank when each sends `rows`. The operator allocates for that."""
        return rows * self.ranks * min(self.experts // self.ranks, self.top_k)


class Mc2Limits(ABC):
    max_rows: int  # From one rank.
    comm_alg: str

    def obstacle(self, shape: Mc2Shape) -> str | None:
        """Why layers of this shape do not use MC2."""
        if shape.experts % shape.ranks:
            return f"{shape.ranks} ranks cannot share {shape.experts} experts evenly"
        if shape.experts > MAX_EXPERTS or shape.top_k > MAX_TOP_K:
            return f"MC2 takes at most {MAX_EXPERTS} experts, and {MAX_TOP_K} for a token"
        return None

    def buffer_mib(self, shape: Mc2Shape, rows: int) -> int:
        """The least HCCL_BUFFSIZE. int8 rows need as much, since their results come back wide."""
        return _round_up(self._buffer_bytes(shape, rows), MIB) // MIB

    @abstractmethod
    def _buffer_bytes(self, shape: Mc2Shape, rows: int) -> int: ...


class _A2Limits(Mc2Limits):
    max_rows = 256
    # Left empty, two of HCCL's variables could choose "hierarchy", which takes no mask.
    comm_alg = "fullmesh"
    RANKS = (2, 3, 4, 5, 6, 7, 8, 16, 32, 64, 128, 192, 256, 384)

    def obstacle(self, shape: Mc2Shape) -> str | None:
        if shape.ranks not in self.RANKS:
            return f"an A2's MC2 does not take {shape.ranks} ranks"
        if shape.hidden_size % 32 or shape.hidden_size > 10240:
            return f"an A2's MC2 does not take rows of {shape.hidden_size} values"
        # MC2 sends a copy to each expert, and a gather one to each rank. The official plugin
        # gathers here too. It does not on an A3, whose links are several times as fast.
        if shape.top_k > shape.ranks:
            return f"a token has {shape.top_k} experts on only {shape.ranks} ranks"
        return super().obstacle(shape)

    def _buffer_bytes(self, shape: Mc2Shape, rows: int) -> int:
        # The tiling only warns of a smaller buffer, and the kernel then writes past its end.
        return 2 * (shape.received_rows(rows) * 2 * shape.hidden_size + 2 * MIB)


class _A3Limits(Mc2Limits):
    max_rows = 512
    comm_alg = ""

    def obstacle(self, shape: Mc2Shape) -> str | None:
        if shape.ranks > 768:
            return f"an A3's MC2 does not take {shape.ranks} ranks"
        if not 1024 <= shape.hidden_size <= 8192:
            return f"an A3's MC2 does not take rows of {shape.hidden_size} values"
        return super().obstacle(shape)

    def _buffer_bytes(self, shape: Mc2Shape, rows: int) -> int:
        dispatched = _round_up(_round_up(2 * shape.hidden_size, 32) + 64, 512)
        combined = _round_up(2 * shape.hidden_size, 512)
        # By default it leaves room for one shared expert.
        return 2 * rows * (shape.experts * dispatched + (shape.top_k + 1) * combined)


def limits_of(chip: Chip) -> Mc2Limits:
    return {CHIPS["a2"]: _A2Limits, CHIPS["a3"]: _A3Limits}[chip]()


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
