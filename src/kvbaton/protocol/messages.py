"""The messages of a control stream between a router and a worker.

They hold ids and small plain values, never KV. An `epoch` names one stay of one sequence on one
worker. A router never reuses one, so a late message about an earlier stay finds nothing to harm.
"""

from collections.abc import Iterator

from msgspec import Struct

from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.lifecycle import Role, State
from kvbaton.protocol.record import Count, Record, TokenId

VERSION = 1
DEFAULT_MAX_RUNNING = 256  # also the limit of a worker that states none

ChunkReport = tuple[int, Count, Count]  # an epoch, the first position, and the end


class Endpoint(Struct, frozen=True):
    """How to read a worker's KV pool."""

    name: str  # new at each start
    metadata: bytes
    address: int
    blocks: int
    gpu: int | None = None  # the device that holds the pool, by the worker's own numbering
    heads: tuple[int, int] = (0, 1)  # the KV heads in each of its blocks: the first, and the end
    followers: tuple["Endpoint", ...] = ()  # the pools of the worker's other ranks

    def holders(self, heads: range) -> Iterator[tuple["Endpoint", range]]:
        """Where each of those heads can be read, once."""
        for pool in (self, *self.followers):
            if here := range(max(heads.start, pool.heads[0]), min(heads.stop, pool.heads[1])):
                yield pool, here
                heads = range(here.stop, heads.stop)


class ModelIdentity(Struct, frozen=True):
    """Which model a process was started with. The fingerprint tells its revisions apart."""

    names: tuple[str, ...]  # its name on the hub or its folder, and the names that it is served by
    from_hub: bool
    weights_sample: str | None  # a digest of parts of the weight files, if the process has them


class Hello(Struct, frozen=True):
    """A worker's first message: what stays the same for as long as it lives."""

    id: str
    role: Role
    version: str
    rank_pids: list[int]
    admin_port: int
    fingerprint: Fingerprint
    endpoint: Endpoint
    max_len: int  # of one sequence, by the context or the pool
    max_sequences: int  # running and waiting together
    stall_timeout_s: float
    features: tuple[str, ...] = ()
    max_running: int = DEFAULT_MAX_RUNNING  # its slots: the sequences that can hold blocks at once
    model: ModelIdentity | None = None


class Message(Struct, tag=True, omit_defaults=True):
    """Maps, not arrays, so that a release can add fields that the one before it ignores."""


class About(Message):
    epoch: int


# Both ways


class Heartbeat(Message):
    stalled_s: float = 0.0  # from a worker: how long a step has made no progress
    transports: dict[str, str] = {}  # from a worker: how it reads each peer that it is connected to
    clock: float | None = None  # from a worker: its wall clock, in seconds since 1970


class Lease(About):
    """More blocks that the source has finished writing. The router passes it to the destination."""

    blocks: list[Count]
    tokens: Count  # that all leased blocks hold together
    final: bool = False  # the cut notice: the source has stopped, and has sent its last token


# Router to worker


class Run(About):
    record: Record
    export: bool = False  # lease blocks as they fill, and cut after one token
    alone: bool = False  # isolate the sequence: it may crash workers, so it is to share no step


class Export(About):
    """Start leasing a running sequence's blocks, and go on with it."""


class Cut(About):
    """Stop the sequence and lease its tail."""


class Keep(About):
    """End the lease and go on in place. Answered by Revoked."""


class Commit(About):
    """The destination has read everything. Answered by Committed, unless Revoked is on its way."""


class Receive(About):
    record: Record
    source: Endpoint
    fingerprint: Fingerprint  # the source's
    needs_slot: bool = False  # refuse it rather than let it wait: the source could go on with it


class Resume(About):
    """The record, for a destination. It may use what it has read only if `commit`."""

    tokens: list[TokenId]
    computed_before: Count
    commit: bool
    unscored: Count = 0


class Cancel(About):
    pass


class Forget(Message):
    """A worker has gone; drop the connection to its pool."""

    peer: str


class Drain(Message):
    pass


# Worker to router


class Status(Message):
    state: State
    running: int
    waiting: int
    kv_blocks_used: int
    leaving: bool = False  # it will be drained soon
    prompt_token_s: float = 0.0  # as measured; 0 until then
    decode_step_s: float = 0.0
    hung_sources: tuple[
        str, ...
    ] = ()  # workers from which a read is overdue, with no success since


class Cached(Message):
    """Marks of prefixes that have entered and left the worker's cache. The first lists them all."""

    added: list[int] = []
    removed: list[int] = []


class Computing(Message):
    """What the steps in flight compute for this router, except the next tokens of running streams.

    Each chunk is an epoch, a first position and an end. A report replaces the one before it.
    """

    chunks: list[ChunkReport] = []


class Started(About):
    """The sequence has its blocks. Sent again after each preemption."""

    cached_tokens: int


class Token(About):
    position: int
    token: TokenId
    logprob: float | None = None
    top: list[tuple[TokenId, float]] | None = None


class Fetched(About):
    """The destination has caught up with the leases. After a final one it reads no more."""

    final: bool = False
    has_read: bool = False  # some blocks came from the source, and not all from its own cache


class FetchFailed(About):
    pass


class Committed(About):
    """The lease held throughout. The source has let the sequence go."""


class Revoked(About):
    """The lease is over, and nothing read under it may be used. The sequence stays."""

    kv_kept: bool


class Refused(About):
    """The worker's queue is full, or a destination has no slot. Another worker may take it."""


class Failed(About):
    """No worker with this fingerprint can continue the sequence."""

    reason: str
    code: str = "worker_error"


ToWorker = (
    Heartbeat | Lease | Run | Export | Cut | Keep | Commit | Receive | Resume | Cancel | Forget
) | Drain
ToRouter = (
    Heartbeat | Lease | Status | Started | Token | Fetched | FetchFailed | Committed | Revoked
) | (Refused | Failed | Cached | Computing)
