"""What `serve` hands to a service that it starts, and how that service reports back."""

import ctypes
import os
import signal

import msgspec
from msgspec import Struct

from kvbaton.shared_memory import SharedMemory
from kvbaton_cli.processes.private_store import PrivateStore

VARIABLE = "KVBATON_PARENT"
_PR_SET_PDEATHSIG = 1


def die_with(parent_pid: int) -> None:
    """Has the kernel kill this process when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # it died before that took effect
        os._exit(1)


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class Report(Struct, omit_defaults=True):
    """One line from a service to `serve`."""

    loaded: float | None = None  # the share of a worker's weights that it has loaded
    ready: bool = False  # the router has found its workers
    error: str | None = None  # why the service is about to exit


class HostResources(Struct, frozen=True, kw_only=True):
    """What the workers of one model have in common. The fields are as in WorkerSettings."""

    core_board: SharedMemory | None
    host_cores: int
    weights_memory: SharedMemory


class Parent(Struct, kw_only=True):
    """`serve`, as a service that it has started sees it. It arrives as JSON in VARIABLE."""

    pid: int
    # The parent keeps these two listening, so that a restarted service cannot lose its ports.
    main_fd: int
    admin_fd: int
    report_fd: int
    is_restart: bool  # the deployment has been ready before
    # For a router
    num_workers: int
    private_store: PrivateStore | None = None
    # For a worker, as in WorkerSettings
    memory_bytes: int
    first_local_rank: int
    local_world_size: int
    resources: HostResources

    @classmethod
    def adopt(cls) -> "Parent | None":
        """Ties this process's life to `serve`'s. Returns None if `serve` did not start it."""
        encoded = os.environ.pop(VARIABLE, None)
        if encoded is None:
            return None
        parent = msgspec.json.decode(encoded, type=cls)
        die_with(parent.pid)
        return parent

    def report(self, report: Report) -> None:
        os.write(self.report_fd, msgspec.json.encode(report) + b"\n")
