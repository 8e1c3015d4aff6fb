"""The events of a stream, one by one, each with the position that it brings its reader to."""

import time
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from kvbaton_router.api.dialects.interface import Formatter
from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.generation import PING_PERIOD_S, Generation
from kvbaton_router.api.resuming.cursor import Position
from kvbaton_router.text.output import Piece

END_OF_EVENT = b"\n\n"

Label = Callable[[bytes, Position], bytes]


class Batch(NamedTuple):
    """It has no event if the stream is quiet, and may have none for a piece that is held back."""

    events: list[bytes]
    pieces: list[tuple[int, Piece]]  # with the index of their choice


class TrackedEvents:
    """Gives exactly the events after `start`, or all of them if that is None.

    A formatter has state, such as an open item or the text so far. So to resume, it is first given
    every piece that the reader has had, and the events that the reader has are left out. Nothing
    goes out until those pieces have proved to be the same as before.

    Read `batches` to its end, and then call `closing`. `position` changes in place, and is that
    of the latest batch unless that is empty. `label` sees each event with its position, and returns
    what is to be sent.
    """

    def __init__(
        self,
        generation: Generation,
        formatter: Formatter,
        start: Position | None = None,
        label: Label = lambda event, _: event,
    ) -> None:
        self.position = Position.at_start(len(generation.sequences))
        self._generation = generation
        self._formatter = formatter
        self._start = start or Position.at_start(len(generation.sequences))
        self._label = label

    async def batches(self) -> AsyncIterator[Batch]:
        """Raises ApiError if a choice fails. While it catches up, it yields only empty batches."""
        undelivered = self._undelivered(self._formatter.opening())
        quiet_since = time.monotonic()
        num_delivered = [choice.num_pieces for choice in self._start.choices]
        async for pieces in self._generation.pieces(up_to=num_delivered):
            for index, piece in pieces:
                undelivered += self._undelivered(self._format(index, piece))
            if time.monotonic() - quiet_since >= PING_PERIOD_S / 2:
                quiet_since = time.monotonic()
                yield Batch([], [])
        if self.position.checksum != self._start.checksum:
            message = "this stream cannot be resumed: the workers now give other tokens for it"
            raise ApiError(500, message, code="stream_changed")
        if undelivered:
            yield Batch(self._labelled(undelivered), [])

        async for pieces in self._generation.pieces():
            events = []
            for index, piece in pieces:
                events += self._labelled(_split(self._format(index, piece)))
            yield Batch(events, pieces)

    def closing(self) -> list[bytes]:
        return self._labelled(self._undelivered(self._formatter.closing()))

    def _format(self, index: int, piece: Piece) -> bytes:
        if not self.position.choices[index].num_pieces:
            seq = self._generation.sequences[index]
            assert seq.fingerprint is not None  # its first token has fixed it
            self.position.pin(index, seq.fingerprint.short, seq.cached_tokens or 0)
        self.position.add_piece(index, piece.token.token)
        return self._formatter.add(index, piece)

    def _undelivered(self, data: bytes) -> list[bytes]:
        """Counts the events that the reader already has, and returns the others."""
        events = _split(data)
        num_missing = max(0, self._start.num_events - self.position.num_events)
        self.position.num_events += min(num_missing, len(events))
        return events[num_missing:]

    def _labelled(self, events: list[bytes]) -> list[bytes]:
        labelled = []
        for event in events:
            self.position.num_events += 1
            labelled.append(self._label(event, self.position))
        return labelled


def _split(data: bytes) -> list[bytes]:
    return [event + END_OF_EVENT for event in data.split(END_OF_EVENT)[:-1]]
