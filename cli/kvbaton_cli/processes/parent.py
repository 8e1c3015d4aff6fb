"""What `serve` hands to a service that it starts, and how that service reports back."""

import ctypes
import os
import signal

import msgspec
from msgspec import Struct

VARIABLE = "KVBATON_PARENT"
_PR_SET_PDEATHSIG = 1


def die_with(parent_pid: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # it died before that took effect
        os._exit(1)


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class Report(Struct, omit_defaults=True):
    loaded: float | None = None  # the share of a worker's weights
    ready: bool = False
    error: str | None = None


class Parent(Struct):
    pid: int
    # The parent keeps these listening, so that a restarted service cannot lose its ports.
    main_fd: int
    admin_fd: int
    report_fd: int
    workers: int
    memory_bytes: int  # a worker's share
    first_local_rank: int
    local_world_size: int
    restart: bool  # the deployment has been ready before

    @classmethod
    def adopt(cls) -> "Parent | None":
        """None for a service that was started on its own."""
        if (encoded := os.environ.pop(VARIABLE, None)) is None:
            return None
        parent = msgspec.json.decode(encoded, type=cls)
        die_with(parent.pid)
        return parent

    def report(self, report: Report) -> None:
        os.write(self.report_fd, msgspec.json.encode(report) + b"\n")
