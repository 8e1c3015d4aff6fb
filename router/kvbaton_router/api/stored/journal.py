"""What the owner of a background response writes to the store, and what a later owner reads.

These structs are stored, so they may only gain fields at their ends, with defaults.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec
from msgspec import Struct

from kvbaton.protocol.messages import Token
from kvbaton_router.api.resuming.cursor import Position, Resolved
from kvbaton_router.store.errors import StoreError
from kvbaton_router.store.types import Batch, Job
from kvbaton_router.text.output import Piece

# With this much unwritten, the owner stops reading tokens, as a slow client would.
_MAX_UNWRITTEN_BYTES = 256 << 10


class StoredRequest(Struct, frozen=True, array_like=True):
    """It is written once."""

    body: bytes  # with no reference left in it
    resolved: Resolved
    request_id: str  # the log's


class _StoredToken(Struct, frozen=True, array_like=True, gc=False):
    position: int
    token: int
    logprob: float | None
    top: list[tuple[int, float]] | None


class _Progress(Struct, frozen=True, array_like=True):
    position: Position  # after its batch; it holds the fingerprint
    tokens: list[_StoredToken]  # since the batch before


class EarlierWork(NamedTuple):
    """What the earlier owners of a response have left."""

    request: StoredRequest
    position: Position
    tokens: list[Token]

    @classmethod
    def of(cls, job: Job) -> Self:
        position = Position.at_start(1)
        tokens = []
        for encoded in job.progress:
            progress = msgspec.msgpack.decode(encoded, type=_Progress)
            position = progress.position
            tokens += [Token(0, t.position, t.token, t.logprob, t.top) for t in progress.tokens]
        return cls(msgspec.msgpack.decode(job.request, type=StoredRequest), position, tokens)


class Journal:
    """Holds one response's events and tokens until they are written, and cuts them into batches.

    A batch never changes once it is cut, since a write that seemed to fail may have succeeded.
    """

    def __init__(self, num_events: int = 0, num_bytes: int = 0) -> None:
        """The arguments count what is stored already."""
        self.num_events = num_events
        self.num_bytes = num_bytes
        self._position = Position.at_start(1)
        self._events: list[bytes] = []
        self._tokens: list[_StoredToken] = []
        self._batches: list[Batch] = []
        self._num_unwritten_bytes = 0
        self._has_room = asyncio.Event()
        self._refusal: StoreError | None = None

    def add(
        self, events: Sequence[bytes], pieces: Sequence[tuple[int, Piece]], position: Position
    ) -> None:
        """`position` is the one after these. It may change in place, along with later calls."""
        self._position = position
        for _, piece in pieces:
            token = piece.token
            self._tokens.append(_StoredToken(token.position, token.token, token.logprob, token.top))
        self.add_events(events)

    def add_events(self, events: Sequence[bytes]) -> None:
        num_bytes = sum(map(len, events))
        self._events += events
        self.num_events += len(events)
        self.num_bytes += num_bytes
        self._num_unwritten_bytes += num_bytes

    async def wait_for_room(self) -> None:
        """Raises the error that `refuse_more` was given."""
        while self._num_unwritten_bytes > _MAX_UNWRITTEN_BYTES and not self._refusal:
            self._has_room.clear()
            await self._has_room.wait()
        if self._refusal:
            raise self._refusal

    def refuse_more(self, error: StoreError) -> None:
        self._refusal = error
        self._has_room.set()

    def unwritten(self) -> list[Batch]:
        """Tokens that have given no event yet wait for the next batch that has one."""
        if self._events:
            progress = msgspec.msgpack.encode(_Progress(self._position, self._tokens))
            self._batches.append(Batch(self.num_events, b"".join(self._events), progress))
            self.num_bytes += len(progress)
            self._events = []
            self._tokens = []
        return list(self._batches)

    def mark_written(self, batches: Sequence[Batch]) -> None:
        """`batches` are the first of those that `unwritten` returned."""
        del self._batches[: len(batches)]
        self._num_unwritten_bytes -= sum(len(batch.events) for batch in batches)
        self._has_room.set()
