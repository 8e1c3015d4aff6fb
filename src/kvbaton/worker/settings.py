"""What a worker is started with."""

import socket
from collections.abc import Callable
from dataclasses import dataclass

from kvbaton.models.options import ModelOptions
from kvbaton.net.auth import Tokens
from kvbaton.offload.settings import NO_TIERS, TierSettings
from kvbaton.shared_memory import SharedMemory
from kvbaton.targets import Targets
from kvbaton.worker.ranks.launch import Launcher


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    model: str
    revision: str | None
    served_model_names: tuple[str, ...] = ()
    options: ModelOptions
    tiers: TierSettings = NO_TIERS
    ranks: int = 1  # the tensor-parallel size
    launcher: Launcher
    threads: int  # of each rank
    # Where the ranks on this host lend one another cores, and how many cores they have together.
    core_board: SharedMemory | None = None
    host_cores: int = 0
    weights_memory: SharedMemory | None = None  # where the workers of `serve` share their weights
    is_restart: bool = False  # it replaces a worker that has ended, so streams may be waiting
    memory_bytes: int  # of its ranks on this host together
    # Several workers may share a host's GPUs. These are the index of this worker's first rank among
    # all of their ranks, and the number of those ranks.
    first_local_rank: int = 0
    local_world_size: int = 1
    cluster_tokens: Tokens
    control: socket.socket  # listens for routers
    admin: socket.socket  # listens for probes, scrapes and orders
    pod_uid: str | None = None
    pod_name: str | None = None
    node_name: str | None = None
    overlap: bool = True  # plan each step while the one before it runs
    speculative_tokens: int = 0  # the most draft tokens for one sequence in one step
    token_gap_s: float = Targets.token_gap_s  # the target for inter-token latency
    require_rdma: bool = False
    wait_for_rdma: bool = True  # if RDMA is required but missing: stay unready, or else exit
    # docs/reliability.md says what happens at each of these deadlines.
    stall_timeout_s: float = 30.0
    transfer_timeout_s: float = 10.0
    lease_timeout_s: float = 30.0
    drain_timeout_s: float = 600.0
    # The loading thread calls it with the share of the weights that it has loaded.
    on_progress: Callable[[float], None] = lambda _: None
