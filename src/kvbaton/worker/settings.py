"""What a worker is started with."""

import socket
from collections.abc import Callable
from dataclasses import dataclass

from kvbaton.models.memory_plan import ModelOptions
from kvbaton.net.auth import Tokens
from kvbaton.targets import Targets
from kvbaton.worker.ranks.launch import Launcher


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    model: str
    revision: str | None
    served_model_names: tuple[str, ...] = ()
    options: ModelOptions
    ranks: int = 1
    launcher: Launcher
    threads: int  # of each rank
    memory_bytes: int  # of its ranks on this host together
    seat: tuple[int, int] = (0, 1)  # its first rank's number among those that share the host's GPUs
    cluster_tokens: Tokens
    control: socket.socket
    admin: socket.socket
    pod_uid: str | None = None
    overlap: bool = True
    speculative_tokens: int = 0
    token_gap_s: float = Targets.token_gap_s
    require_rdma: bool = False
    wait_for_rdma: bool = True  # unready, as against ending with an error
    stall_timeout_s: float = 30.0
    transfer_timeout_s: float = 10.0
    lease_timeout_s: float = 30.0
    drain_timeout_s: float = 600.0
    on_progress: Callable[[float], None] = lambda _: None  # the share of the weights loaded
