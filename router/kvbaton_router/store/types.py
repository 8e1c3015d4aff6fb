"""What goes into the store and comes out. All `bytes` here mean something only to the caller."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Item(NamedTuple):
    """A message, a tool call or the like, in a response's input or output."""

    body: bytes
    id: str | None = None  # if a later request may refer to it


@dataclass(frozen=True, kw_only=True)
class NewResponse:
    id: str
    tenant: str
    input: Sequence[Item]
    previous_id: str | None = None
    # All items of that one's conversation. They are written only if it has been removed meanwhile.
    history: Sequence[Item] = ()

    @property
    def num_bytes(self) -> int:
        return size_of(self.input)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a response has ended."""

    status: str
    body: bytes
    output: Sequence[Item] = ()

    @property
    def num_bytes(self) -> int:
        return len(self.body) + size_of(self.output)


class StoredResponse(NamedTuple):
    status: str  # a cancelled response's body still has the one that it began with
    body: bytes
    is_background: bool


class Conversation(NamedTuple):
    """The items of a response, oldest first."""

    status: str
    input: list[bytes]  # it begins with the input and output of the responses that it continues
    output: list[bytes]


class Lease(NamedTuple):
    """The right to write a background response. It ends when the store's epoch moves on."""

    response_id: str
    epoch: int
    num_takeovers: int = 0  # since its last batch, with this one; a handover is none


class LeaseEnd(Enum):
    FINISHED = auto()  # its owner wrote the response's end
    WITHDRAWN = auto()  # the response was cancelled or deleted under it
    PASSED_ON = auto()  # the response has or had a later owner


class Batch(NamedTuple):
    """The next events of a background response, with what a later owner needs to continue them."""

    end: int  # the number of events up to and with these
    events: bytes
    progress: bytes

    @property
    def num_bytes(self) -> int:
        return len(self.events) + len(self.progress)


class Job(NamedTuple):
    """A background response, as its next owner finds it."""

    tenant: str
    request: bytes
    body: bytes
    progress: list[bytes]  # of each batch
    num_events: int
    num_bytes: int


class Tail(NamedTuple):
    """Some of a background response's events, and how it stands."""

    events: bytes  # they may begin before the one that was asked for
    end: int  # the number of events up to and with these
    num_events: int  # that are stored
    status: str
    has_owner: bool


IN_PROGRESS = "in_progress"
CANCELLED = "cancelled"


def size_of(items: Sequence[Item]) -> int:
    return sum(len(item.body) for item in items)
