"""The operands of a graph. Each stands for a tensor that the executor loads or allocates."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Split(Enum):
    """How the ranks of a worker share a run of a matrix's outputs."""

    NONE = auto()  # every rank has all of them
    EVENLY = auto()
    BY_QUERY_HEAD = auto()
    BY_KV_HEAD = auto()
    BY_STATE_HEAD = auto()  # see StateLayout
    # With these two, one rank has the whole run: the one that has its `owner`.
    WITH_EXPERT = auto()
    WITH_QUERY_HEAD = auto()


class Outputs(NamedTuple):
    """A run of a matrix's outputs: rows of its weights, and columns of its result."""

    size: int
    split: Split
    owner: int | None = None  # the expert or the query head, if the run goes with one


class Stored(NamedTuple):
    """The rows that one tensor of the checkpoint gives to a weight."""

    name: str
    outputs: Outputs
    # A fused tensor, such as qkv_proj, has the rows of other parts too.
    rows_before: int = 0
    rows_after: int = 0
    # If this is given, the part is the transpose of that many rows of the tensor.
    transposed_rows: int | None = None

    @property
    def tensor_rows(self) -> int:
        return self.rows_before + (self.transposed_rows or self.outputs.size) + self.rows_after

    def tensor_columns(self, num_inputs: int) -> int:
        """`num_inputs` are those of the matrix that this is a part of."""
        return self.outputs.size if self.transposed_rows else num_inputs


@dataclass(frozen=True, eq=False)
class Weight:
    """A vector, or a matrix's storage: rows of the checkpoint, one part after another."""

    parts: tuple[Stored, ...]
    # A router is tiny and decides much, so it is not converted to int8. The gate of a shared
    # expert and the head weights of an indexer count as routers too.
    is_router: bool = False
    is_embedding: bool = False  # a table that is looked up cannot keep a checkpoint's format
    is_by_head: bool = False  # a HeadLinear's matrix is never quantised in memory
    offset: float = 0.0  # is added to a vector, in float32

    @property
    def num_rows(self) -> int:
        return sum(part.outputs.size for part in self.parts)


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvWeight(Weight):
    """A tensor of [channel, 1, conv_size], which is loaded as a vector of [conv_size, channel].

    The sizes in its parts count values, and not channels.
    """

    conv_size: int


@dataclass(frozen=True, eq=False)
class Constant:
    """A vector that follows from config.json."""

    values: tuple[float, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Activation:
    """A buffer with a row for each token, and these runs of columns.

    An operation writes only its rank's columns. The ranks then all-gather the buffer, so that
    the next operation reads all of it.
    """

    columns: tuple[Outputs, ...]
    stays_on_rank: bool = False  # there is no all-gather: the reader wants only its rank's columns
    # The other way round: the writer gives all columns of some rows, and zero bits in the rest.
    # After a reduce-scatter, the reader gets its rank's columns of all rows.
    is_scattered: bool = False
    is_operand: bool = False  # only matrix multiplications read it, so it may have 16 bits
    is_integer: bool = False  # it holds int32, such as positions
    rows_per_token: int = 1
    logits_only: bool = False  # it has a row for each of the batch's `logits_indices` instead

    @property
    def width(self) -> int:
        return sum(run.size for run in self.columns)


@dataclass(frozen=True, eq=False)
class KvCache:
    """One layer of the KV pool. Only attention and indexers are counted as layers."""

    layer: int


@dataclass(frozen=True, eq=False)
class KvScales:
    """The scales of one layer of an FP8 cache. With any other cache, it stands for None."""

    # The attention, below which a checkpoint may store them. An indexer has None, and scales of 1:
    # no checkpoint is calibrated for its keys, and their layer norm keeps them in E4M3's range.
    module: str | None


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """One recurrent layer's part of every sequence's state."""

    size: int  # the float32 values of one state head: a multiple of STATE_RUN


Symbol = Weight | Constant | Activation | KvCache | KvScales | RecurrentState


def module_of(name: str) -> str:
    """Returns the name of the module that holds a tensor, or another module."""
    return name.rpartition(".")[0]
