"""The collectives of ranks that share a host. Only the C++ back end has these operations.

They run inside the native step, so no Python comes between two layers. Elsewhere a collective is
a `HostCall`. Every rank must run the same operations on the same batches.
"""

from dataclasses import dataclass
from typing import Generic

from kvbaton.kernels.ops import ExpertsOp, Op, T

SIGNAL_FLOATS = 16  # a cache line


@dataclass(frozen=True, eq=False, kw_only=True)
class SharedExchange(Generic[T]):
    """Memory that all ranks have mapped, for the all-gathers of one buffer. It begins as zeros."""

    # Each rank has SIGNAL_FLOATS of these, in which it counts the all-gathers that it has reached.
    signals: T
    copies: T  # as wide as the buffer, with twice its rows
    rank: int
    timeout_s: float  # a longer wait for another rank raises


@dataclass(frozen=True, eq=False, kw_only=True)
class GatherColumns(Op[T]):
    """Fills `out` with every rank's `own`, side by side."""

    own: T
    first_column: int  # of `own` within `out`
    exchange: SharedExchange[T]
    rows_per_token: int = 1
    logits_only: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class GatherEmbeddings(Op[T]):
    """Takes each row of `out` from the rank that has its token, and copies its columns to `own`."""

    own: T
    first_column: int
    exchange: SharedExchange[T]
    # This rank has the tokens from `first_token` to before `end_token`.
    first_token: int
    end_token: int
    vocab_size: int


@dataclass(frozen=True, eq=False, kw_only=True)
class ScatterResults(ExpertsOp[T]):
    """Fills `out` with this rank's columns of the ExpertsResults of all ranks."""

    results: T
    first_column: int  # of `out` within `results`
    exchange: SharedExchange[T]
    # This rank has the experts from `first_expert` to before `end_expert`.
    first_expert: int
    end_expert: int
