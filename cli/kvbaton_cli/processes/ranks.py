"""A worker's following ranks, as processes on its own host."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future

import msgspec
import uvloop

from kvbaton.errors import SetupError, WorkerError
from kvbaton.worker.ranks.launch import Invitation
from kvbaton_cli.processes.parent import describe_exit, die_with
from kvbaton_cli.runtime import logs
from kvbaton_cli.runtime.imports import long_lived_imports

log = logging.getLogger(__name__)

COMMAND = (sys.executable, "-P", "-m", "kvbaton_cli", "rank")
_VARIABLE = "KVBATON_INVITATION"  # unlike an argument, other users cannot read it


class _Handover(msgspec.Struct):
    """What a follower's process finds in _VARIABLE."""

    invitation: Invitation
    log_settings: logs.Settings
    leader_pid: int


class Processes:
    """The `Launcher` that runs each follower as a child process, with the hidden command `rank`."""

    host = "127.0.0.1"
    spans_hosts = False

    def __init__(self, log_settings: logs.Settings) -> None:
        self._log_settings = log_settings
        self._started: list[subprocess.Popen[bytes]] = []

    def start(self, invitation: Invitation) -> "asyncio.Future[str | None]":
        handover = _Handover(invitation, self._log_settings, os.getpid())
        environment = os.environ | {_VARIABLE: msgspec.json.encode(handover).decode()}
        process = subprocess.Popen(COMMAND, env=environment, stdin=subprocess.DEVNULL)
        self._started.append(process)
        exited: Future[str | None] = Future()

        def wait() -> None:
            status = process.wait()
            exited.set_result(describe_exit(status) if status else None)

        threading.Thread(target=wait, name="rank", daemon=True).start()
        return asyncio.wrap_future(exited)

    def kill(self) -> None:
        for process in self._started:
            process.kill()


def rank() -> None:
    """Run one rank of a worker. Only that worker starts this."""
    if _VARIABLE not in os.environ:
        raise SetupError("workers start their own ranks; use --prefill-tp or --decode-tp")
    handover = msgspec.json.decode(os.environ.pop(_VARIABLE), type=_Handover)
    die_with(handover.leader_pid)
    follow(handover.invitation, handover.log_settings, handover.leader_pid)
    logs.exit_now(0)


def follow(invitation: Invitation, log_settings: logs.Settings, leader_pid: int | None) -> None:
    """Runs a follower, and returns once it is told to stop. On any failure it ends the process.

    `leader_pid` is None unless the leader is known to be on this host.
    """
    logs.configure(log_settings, f"rank {invitation.rank}")
    with long_lived_imports():
        from kvbaton.worker.ranks.follower import LeaderFrozen, run_follower

    try:
        uvloop.run(run_follower(invitation))
        return
    except SetupError:
        pass  # the leader reports it
    except WorkerError as error:
        log.error("%s", error)
        if leader_pid and isinstance(error, LeaderFrozen):  # or it would keep its device for ever
            os.kill(leader_pid, signal.SIGKILL)
    except Exception:
        log.exception("crashed")
    logs.exit_now(1)
