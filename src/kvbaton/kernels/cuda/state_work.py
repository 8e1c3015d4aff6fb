"""Tells the kernels of recurrent layers where each span's state is read and written."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvbaton.kernels.cuda.block_tables import NO_TABLE, StateTables
from kvbaton.kernels.interface import Batch, Span


class StateItem(NamedTuple):
    """One span, as three legs of consecutive rows. Any leg may be empty.

    Each leg ends before its `end` row, and the state is then stored in the blocks of its table. A
    table is an offset in the block tables, or NO_TABLE.
    """

    first_row: int
    source_table: int  # with NO_TABLE, the span begins with zeros
    checkpoint_end: int
    checkpoint_table: int
    kept_end: int
    own_table: int
    draft_end: int
    draft_table: int = NO_TABLE


class StateRow(NamedTuple):
    """What a row needs of its span's item."""

    first_row: int
    source_table: int


def first_rows_of(spans: Sequence[Span]) -> list[int]:
    """Returns the row of the batch at which each span begins."""
    return list(accumulate((span.length for span in spans), initial=0))[:-1]


def max_state_work(max_spans: int, max_rows: int) -> int:
    return max_spans * len(StateItem._fields) + max_rows * len(StateRow._fields)


def pack_state_work(batch: Batch, all_tables: Sequence[StateTables]) -> NDArray[np.int32]:
    """Returns a StateItem for each span, and then a StateRow for each row.

    The longest spans come first, so that a GPU fits the decodes in beside them.
    """
    lengths = np.array([span.length for span in batch.spans])
    items = []
    for first_row, span, state, tables in zip(
        first_rows_of(batch.spans), batch.spans, batch.states, all_tables, strict=True
    ):
        end_row = first_row + span.length
        before_checkpoint = state.checkpoint_at - span.start if state.checkpoint else 0
        item = StateItem(
            first_row=first_row,
            source_table=tables.source,
            checkpoint_end=first_row + before_checkpoint,
            checkpoint_table=tables.checkpoint,
            kept_end=end_row - state.num_draft_tokens,
            own_table=tables.own,
            draft_end=end_row,
        )
        if not first_row <= item.checkpoint_end <= item.kept_end <= end_row:
            raise ValueError("a checkpoint and draft tokens must be within their span, in order")
        items.append(item)
    by_span = np.array(items, np.int32)
    by_row = by_span[:, : len(StateRow._fields)].repeat(lengths, axis=0)
    longest_first = np.argsort(-lengths, kind="stable")
    return np.concatenate([by_span[longest_first].ravel(), by_row.ravel()])
