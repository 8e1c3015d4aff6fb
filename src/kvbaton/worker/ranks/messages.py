"""The messages between a worker's leading rank and its followers. None holds KV or a tensor.

Only the leader has an engine. A follower keeps only its KV and the latest batch's block tables, so
ranks cannot disagree about a queue, and an idle follower waits on its link, outside any collective.
All ranks of a worker are of one release, so these messages may change from release to release.
"""

from msgspec import Struct

from kvbaton.core import tier_actions
from kvbaton.core.actions import LoadAdapter, Read
from kvbaton.kernels.interface import Batch
from kvbaton.models.options import ModelOptions
from kvbaton.models.shard import Shard
from kvbaton.offload.settings import NO_TIERS, TierSettings
from kvbaton.offload.stats import Counts
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.messages import AdapterPiece, Drain, Endpoint, Forget, Heartbeat, Message
from kvbaton.shared_memory import SharedMemory
from kvbaton.transport.agent import Reach
from kvbaton.transport.routes import Route, Transport

# How long a rank may be silent before the other end of its link gives it up.
SILENCE_S = 6.0
LOADING_SILENCE_S = 120.0  # imports and parsing hold the GIL, and so hold up heartbeats


class Joined(Struct, frozen=True):
    """A follower's first message after the handshake."""

    rank: int
    pid: int


class RankTask(Struct, frozen=True, kw_only=True):
    """What a rank must load, and the resources that it may use. It is the answer to `Joined`."""

    worker_id: str
    model: str
    revision: str | None
    options: ModelOptions
    tiers: TierSettings = NO_TIERS
    shard: Shard
    threads: int
    # Where the ranks that `serve` starts on its host lend one another cores, and how many cores
    # they have together. There is no board for a rank that keeps to its own threads.
    core_board: SharedMemory | None = None
    host_cores: int = 0
    weights_memory: SharedMemory | None = None  # where the workers of `serve` share their weights
    is_restart: bool = False  # then it serves before its KV pool has all of its pages
    # The memory that this worker's ranks on this host divide. None means all that the host has.
    memory_bytes: int | None
    num_ranks_on_host: int  # of this worker
    shares_host_with_previous_rank: bool = False
    # This rank's index among all ranks that share the host's GPUs, other workers' included, and
    # the number of those. Ray shows each rank only its own GPU, so there they are 0 and 1.
    local_rank: int
    local_world_size: int
    host: str  # the address at which the other ranks reach this one
    store_address: tuple[str, int]  # of torch.distributed's store, which the leader serves
    reach: Reach
    rdma_timeout_s: float | None  # for the trial read of --require-rdma; None without that flag


# From the leader to a follower


class Ready(Message):
    """Every rank has loaded, so from here on SILENCE_S applies."""


class RunBatch(Message):
    """Run this rank's part of one forward pass. The batch is from a DeltaEncoder."""

    batch: Batch


class StartRead(Message):
    """Read this rank's KV heads of these blocks, and answer with `ReadEnded`."""

    read: Read


class InstallAdapter(Message):
    """Install the adapter whose pieces came last, and answer with `AdapterInstalled`."""

    load: LoadAdapter


class CopyEntries(Message):
    """The first half of a save, for this rank's heads. Answer with `TierJobEnded`."""

    id: int
    entries: list[tier_actions.TierEntry]


class CommitEntries(Message):
    """The second half of a save. Answer with `TierJobEnded`."""

    id: int
    is_valid: list[bool]


class LoadEntries(Message):
    """Load this rank's heads from its tiers until the first miss. Answer with `TierJobEnded`."""

    id: int
    entries: list[tier_actions.TierEntry]
    compute_s: float  # the time that loading them all would save


class DistrustOrigins(Message):
    """The tiers must not give out KV that has one of these origins."""

    origins: list[str]


class Stop(Message):
    """The worker has drained, so exit with status 0."""


# From a follower to the leader


class Unready(Message):
    """The trial read of --require-rdma has failed. The follower will try again."""

    reason: str


class Loaded(Message):
    endpoint: Endpoint
    fingerprint: Fingerprint


class ReadEnded(Message):
    """This rank's part of a read can write no more."""

    id: int
    ok: bool


class AdapterInstalled(Message):
    fault: str | None


class TierJobEnded(Message):
    id: int
    loaded: tier_actions.Loaded
    counts: Counts  # of this rank so far, for the leader's metrics


class Traffic(Message):
    """The routes and totals of this rank's NIXL agent, for the leader's metrics."""

    peers: dict[str, Route]
    bytes_asked: dict[Transport, int]


class Draining(Message):
    """Confirms `Drain`. A follower that gets a signal also sends it, to make the worker drain."""


class Failed(Message):
    """The follower is about to exit with an error."""

    reason: str


TierJob = CopyEntries | CommitEntries | LoadEntries
ToFollower = (
    Heartbeat
    | Ready
    | RunBatch
    | StartRead
    | AdapterPiece
    | InstallAdapter
    | TierJob
    | DistrustOrigins
    | Forget
    | Drain
    | Stop
)
ToLeader = (
    Heartbeat
    | Unready
    | Loaded
    | ReadEnded
    | AdapterInstalled
    | TierJobEnded
    | Traffic
    | Draining
    | Failed
)
