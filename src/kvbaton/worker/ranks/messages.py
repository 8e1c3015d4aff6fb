"""What a worker's leading rank and its followers tell each other. Never KV, and never a tensor.

Only the leader has an engine. A follower keeps nothing from one step to the next but its KV, so
ranks cannot disagree about a queue, and an idle follower waits here, outside any collective.
"""

from msgspec import Struct

from kvbaton.core.actions import Read
from kvbaton.kernels.interface import Batch
from kvbaton.models.memory_plan import ModelOptions
from kvbaton.models.shard import Shard
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.messages import Drain, Endpoint, Forget, Heartbeat, Message
from kvbaton.transport.agent import Reach
from kvbaton.transport.routes import Route, Transport

SILENCE_S = 6.0
LOADING_SILENCE_S = 120.0  # imports and parsing hold the GIL


class Joined(Struct, frozen=True):
    """A follower's first message."""

    rank: int
    pid: int


class RankTask(Struct, frozen=True, kw_only=True):
    """The answer to that: what a rank loads, and with what."""

    name: str  # the worker's
    model: str
    revision: str | None
    options: ModelOptions
    shard: Shard
    threads: int
    memory_bytes: int | None  # the worker's on this host; None for all that the host has
    neighbours: int  # the worker's ranks on this host
    seat: tuple[int, int]  # its number among the ranks that share the host's GPUs
    host: str  # at which the other ranks reach it
    store: tuple[str, int]  # where the ranks' collectives meet
    reach: Reach
    rdma_timeout_s: float | None  # of a trial read, if RDMA is required


# Leader to follower


class Ready(Message):
    """Every rank has loaded, so silence is no longer excused."""


class Step(Message):
    batch: Batch


class Fetch(Message):
    read: Read


class Stop(Message):
    pass


# Follower to leader


class Unready(Message):
    reason: str


class Loaded(Message):
    endpoint: Endpoint
    fingerprint: Fingerprint


class ReadEnded(Message):
    id: int
    ok: bool


class Traffic(Message):
    peers: dict[str, Route]
    bytes_asked: dict[Transport, int]


class Draining(Message):
    """Confirms Drain. If that was never sent, the follower has had a signal."""


class Failed(Message):
    reason: str


ToFollower = Heartbeat | Ready | Step | Fetch | Forget | Drain | Stop
ToLeader = Heartbeat | Unready | Loaded | ReadEnded | Traffic | Draining | Failed
