"""The messages on the link between a router and a worker.

They hold ids, small plain values and pieces of adapters, but never KV.
A link delivers them in order, or ends.

An `epoch` names one assignment: one sequence on one worker. A router never uses an epoch twice, and
both ends drop a message whose epoch they do not know, so a late message finds nothing to harm.

The names of these classes and of their fields are the wire format, which docs/compatibility.md
pins. The router's `supervision/handoff.py` shows the order of a handoff's messages, and
`fetch_messages.py` has those by which workers share their prefix caches.
"""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType, field

from kvbaton.protocol.cache_groups import ONE_FULL_GROUP, CacheGroups
from kvbaton.protocol.fetch_messages import FetchToRouter, FetchToWorker
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.lifecycle import Role, State
from kvbaton.protocol.message_parts import Endpoint as Endpoint
from kvbaton.protocol.message_parts import Message as Message
from kvbaton.protocol.record import Count, Record, TokenId

VERSION = 1  # of the handshake
DEFAULT_MAX_RUNNING = 256  # also the limit of a worker that states none

ChunkReport = tuple[int, Count, Count]  # an epoch, the first position, and the end


def with_overflow(max_sequences: int) -> int:
    """Beyond a limit on sequences there is some room, which routers keep for lighter flows."""
    return max_sequences + max_sequences // 4


def describe_place(pod: str | None, node: str | None) -> str:
    """It is empty for a worker of the first release, which states neither."""
    names = {"pod": pod, "node": node}
    return ", ".join(f"{kind} {name}" for kind, name in names.items() if name)


class ModelIdentity(Struct, frozen=True):
    """Which model a process was started with. The fingerprint tells its revisions apart."""

    names: tuple[str, ...]  # its name on the hub or its folder, and the names that it is served by
    from_hub: bool
    weights_sample: str | None  # a digest of parts of the weight files, if the process has them


class Hello(Struct, frozen=True):
    """A worker's first message: what stays the same for as long as it lives."""

    id: str  # new at each start
    role: Role
    version: str
    rank_pids: list[int]
    admin_port: int
    fingerprint: Fingerprint
    endpoint: Endpoint
    max_len: int  # of one sequence; the context or the pool sets it
    max_sequences: int  # running and waiting together
    stall_timeout_s: float  # a router gives it up when a step makes no progress for this long
    features: tuple[str, ...] = ()
    max_running: int = DEFAULT_MAX_RUNNING  # its slots: the sequences that can hold blocks at once
    model: ModelIdentity | None = None
    # It is left out for one full group, which is all that the first release has.
    stated_groups: CacheGroups | UnsetType = field(default=UNSET, name="cache_groups")
    # Its siblings lend it their cores, and part of its batch would read most of the weights again.
    wants_whole_batch: bool | UnsetType = UNSET
    # Its memory for adapters, in the unit of `Adapter.num_values`. It is left out if it has none.
    adapter_values: int | UnsetType = UNSET
    max_adapters: int | UnsetType = UNSET  # that are resident at once; left out likewise
    tier_blocks: int | UnsetType = UNSET  # that its larger tier holds; left out if it has none
    # Where it runs. Outside Kubernetes it has no pod, and its node is its host's name.
    pod: str | None = None
    node: str | None = None

    @property
    def place(self) -> str:
        return describe_place(self.pod, self.node)

    @property
    def id_and_place(self) -> str:
        return f"{self.id} ({self.place})" if self.place else self.id

    @property
    def cache_groups(self) -> CacheGroups:
        return self.stated_groups or ONE_FULL_GROUP


class About(Message):
    """A message about one assignment."""

    epoch: int


# Both ways


class Heartbeat(Message):
    """Shows that the sender is alive. Each end gives up a link that stays silent."""

    stalled_s: float = 0.0  # from a worker: how long a step has made no progress
    transports: dict[str, str] = {}  # from a worker: how it reads each peer that it is connected to
    clock: float | None = None  # from a worker: its wall clock, in seconds since 1970


class Lease(About):
    """More blocks that the source has finished writing. The router passes it to the destination.

    With several cache groups, `BlockTable.lease` defines the order of the blocks. The final lease
    ends with the blocks of the recurrent state, if the model has one.
    """

    blocks: list[Count]  # in the source's pool; they follow those of the earlier leases
    tokens: Count  # whose KV is in this lease and the earlier ones together
    final: bool = False  # this is the cut: the source has stopped, and has sent its last token


class Billed(Message):
    """How much of a resumable stream its routers have counted as usage, all of them together.

    A router sends it when its part of the stream ends. The worker passes it on to each router that
    runs or recalls the stream there, before or later.
    """

    stream_id: str
    prompt_tokens: Count = 0
    cached_tokens: Count = 0
    output_tokens: Count = 0

    def merged_with(self, other: "Billed") -> "Billed":
        return Billed(
            self.stream_id,
            prompt_tokens=max(self.prompt_tokens, other.prompt_tokens),
            cached_tokens=max(self.cached_tokens, other.cached_tokens),
            output_tokens=max(self.output_tokens, other.output_tokens),
        )


# Router to worker


class Run(About):
    """Compute a sequence from its record. The worker answers Started, Refused or Failed."""

    record: Record
    export: bool = False  # lease blocks as they fill, and cut after one token
    alone: bool = False  # isolate the sequence until its next token: it may crash workers
    # For a model whose only cache group is a window: free the blocks that the window has left. A
    # worker of the first release then cannot take the sequence's KV. Other models ignore this.
    frees_blocks: bool = False
    fetches: bool = False  # a peer may have more of its prefix, so send PrefixWanted first


class Export(About):
    """Become a running sequence's source: lease its blocks, and go on computing it."""


class Cut(About):
    """Stop computing the sequence. The source answers with its final Lease."""


class Keep(About):
    """End the lease, and go on with the sequence. The source answers Revoked."""


class Commit(About):
    """The destination has read everything. The source answers Committed, unless it has revoked."""


class Receive(About):
    """Become a sequence's destination: read what each Lease names, and wait for Resume."""

    record: Record
    source: Endpoint
    fingerprint: Fingerprint  # the source's
    needs_slot: bool = False  # refuse it rather than let it wait: the source could go on with it
    frees_blocks: bool = False  # as in the Run or Receive that the source got


class Resume(About):
    """Take the sequence over. The fields but `commit` replace those of the record in Receive."""

    tokens: list[TokenId]
    computed_before: Count
    commit: bool  # the source has committed, so the KV that was read may be used
    unscored: Count = 0
    origins: tuple[str, ...] = ()  # as in Committed
    reports_origins: bool = False  # answer Resumed, unless Started is to follow


class Cancel(About):
    """End the sequence, whatever its phase. There is no answer."""


class Recall(Message):
    """Asks what the worker has of a stream that a client is resuming. It answers Recalled."""

    stream_id: str


class Forget(Message):
    """A worker has gone, so drop the connection to its pool."""

    peer: str


class Drain(Message):
    """Begin to drain, and exit once routers have moved or finished every sequence."""


class Distrust(Message):
    """An audit has put an origin in doubt, so every worker drops all KV that has it."""

    origin: str
    is_proven: bool = False  # its worker is at fault, and not only one of several suspects


class KnownAnswer(Message):
    """What the worker has computed for the audits' fixed prompt. It keeps only the first."""

    digest: int


class AdapterPiece(Message):
    """Answers FetchAdapter with the next bytes of an adapter's content."""

    digest: str
    offset: Annotated[int, Meta(ge=0)]
    data: bytes  # empty if the router no longer has the adapter
    final: bool = False


# Worker to router


class Status(Message):
    """The worker's state, which it sends on a new link and after every change."""

    state: State
    running: int  # sequences of all routers that have a slot
    waiting: int  # those that do not
    kv_blocks_used: int
    leaving: bool = False  # it will be drained soon
    # These two times are 0 until a step has measured them.
    prompt_token_s: float = 0.0  # for one token of a prefill
    decode_step_s: float = 0.0  # for a step that only decodes
    # The workers from which a read is overdue, with no success since.
    hung_sources: tuple[str, ...] = ()
    # The time for a prompt's token to attend to one key, as a share of `prompt_token_s`.
    key_cost: float = 0.0
    adapters: tuple[str, ...] = ()  # the digests of those that are resident, or being loaded
    fetch_token_s: float = 0.0  # to read a token's KV from a peer; 0 unless that has been slow
    cache_generation: Count = 0  # how often an audit has cost it its cache
    known_answer: int = 0  # the digest that it keeps, if any


class FetchAdapter(Message):
    """Asks for one piece of an adapter that a record of this router has named."""

    digest: str
    offset: Annotated[int, Meta(ge=0)]


class Cached(Message):
    """The keys of prefixes that have entered and left the cache. A link's first lists them all."""

    added: list[int] = []
    removed: list[int] = []


class Recalled(Message):
    """The generated tokens that the worker has for a stream's choices, which may be none."""

    stream_id: str
    outputs: dict[Count, list[TokenId]] = {}  # by the index of the choice


class Computing(Message):
    """What the steps in flight compute for this router, leaving out decodes.

    The worker sends it before those steps begin. Each report replaces the one before it.
    """

    chunks: list[ChunkReport] = []


class Started(About):
    """The sequence has its blocks. It is sent again when a preempted sequence is admitted."""

    cached_tokens: int  # whose KV the prefix cache had
    fetched: tuple[tuple[str, Count], ...] = ()  # how many of those have just come from each tier
    origins: tuple[str, ...] = ()  # of their KV


class Resumed(About):
    """The destination has taken the sequence over, with what it read and its own cache hits."""

    origins: tuple[str, ...]


class Preempted(About):
    """The sequence has lost its blocks, and waits for its turn. Started follows when it has it."""


class Token(About):
    """A sampled token, or at a position within the prompt, that token's prompt logprobs."""

    position: int
    token: TokenId
    logprob: float | None = None
    top: list[tuple[TokenId, float]] | None = None
    # On the first sampled token after Started: the time between the two, by the worker's clock.
    prefill_s: float | None = None


class Fetched(About):
    """The destination has caught up with the leases. After a final one it reads no more."""

    final: bool = False
    has_read: bool = False  # some blocks came from the source, and not all from its own cache


class FetchFailed(About):
    """The destination cannot get the KV, and reads no more. It can still recompute."""


class Committed(About):
    """The lease held throughout. The source has let the sequence go."""

    origins: tuple[str, ...] = ()  # of the KV that was read, as `origins.stated_by` lists them


class Revoked(About):
    """The lease is over, and nothing read under it may be used. The sequence stays."""

    kv_kept: bool  # false if the sequence has no blocks, and so has to be admitted again


class Refused(About):
    """The worker's queue is full, or a destination has no slot for it or for its adapter.

    A worker that audits have found at fault twice gives all of its sequences back in this way.
    """


# This one code of a Failed says that the fault may be the worker's, so that another should try.
ADAPTER_NOT_LOADED = "adapter_not_loaded"


class Failed(About):
    """The worker has ended the sequence, and another with its fingerprint would do the same."""

    reason: str
    code: str = "worker_error"  # of the error that the client gets


ToWorker = (
    Heartbeat
    | Lease
    | Run
    | Export
    | Cut
    | Keep
    | Commit
    | Receive
    | Resume
    | Cancel
    | Forget
    | Drain
    | AdapterPiece
    | Recall
    | Billed
    | Distrust
    | KnownAnswer
    | FetchToWorker
)
ToRouter = (
    Heartbeat
    | Lease
    | Status
    | Started
    | Resumed
    | Preempted
    | Token
    | Fetched
    | FetchFailed
    | Committed
    | Revoked
    | Refused
    | Failed
    | Cached
    | Computing
    | FetchAdapter
    | Recalled
    | Billed
    | FetchToRouter
)
