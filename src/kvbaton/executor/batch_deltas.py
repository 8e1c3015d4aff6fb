"""Batches as they travel to the following ranks, without the blocks that those already know.

Both ends remember the block tables of the latest batch, and no others. So a release needs no
message, and a sequence that has sat out a step has its whole table sent once more. The same goes
for the blocks of its recurrent state.
"""

from collections.abc import Sequence

from kvbaton.kernels.interface import Batch, Span


class DeltaEncoder:
    """The leader's end. Every batch that it returns must reach each follower, in order."""

    def __init__(self) -> None:
        self._num_sent: dict[int, int] = {}  # blocks, by sequence key

    def encode(self, batch: Batch) -> Batch:
        """Returns the batch with only the new blocks in its spans. It must have sequence keys."""
        spans = []
        num_sent = {}
        for key, (start, length, blocks) in zip(batch.sequence_keys, batch.spans, strict=True):
            spans.append(Span(start, length, blocks[self._num_sent.get(key, 0) :]))
            num_sent[key] = len(blocks)
        states = [
            state._replace(blocks=()) if key in self._num_sent else state
            for key, state in zip(batch.sequence_keys, batch.states, strict=False)
        ]
        self._num_sent = num_sent
        return batch._replace(spans=spans, states=states)


class DeltaDecoder:
    """A follower's end."""

    def __init__(self) -> None:
        self._tables: dict[int, list[int]] = {}  # by sequence key
        self._state_blocks: dict[int, Sequence[int]] = {}  # likewise

    def decode(self, delta: Batch) -> Batch:
        """Returns the batch that was encoded. The next call may append to its block tables."""
        spans = []
        tables = {}
        for key, (start, length, new_blocks) in zip(delta.sequence_keys, delta.spans, strict=True):
            table = self._tables.get(key, [])
            table += new_blocks
            spans.append(Span(start, length, table))
            tables[key] = table
        self._tables = tables
        states = {
            key: state._replace(blocks=state.blocks or self._state_blocks[key])
            for key, state in zip(delta.sequence_keys, delta.states, strict=False)
        }
        self._state_blocks = {key: state.blocks for key, state in states.items()}
        return delta._replace(spans=spans, states=list(states.values()))
