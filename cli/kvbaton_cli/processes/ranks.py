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

log = logging.getLogger(__name__)

COMMAND = (sys.executable, "-P", "-m", "kvbaton_cli", "rank")
_VARIABLE = "KVBATON_INVITATION"  # unlike an argument, other users cannot read it


class Processes:
    host, spans_hosts = "127.0.0.1", False

    def __init__(self, logging: logs.Settings) -> None:
        self._logging = logging
        self._started: list[subprocess.Popen[bytes]] = []

    def start(self, invitation: Invitation) -> "asyncio.Future[str | None]":
        handover = msgspec.json.encode((invitation, self._logging, os.getpid())).decode()
        environment = os.environ | {_VARIABLE: handover}
        process = subprocess.Popen(COMMAND, env=environment, stdin=subprocess.DEVNULL)
        self._started.append(process)
        ending: Future[str | None] = Future()

        def wait() -> None:
            ending.set_result(describe_exit(process.returncode) if process.wait() else None)

        threading.Thread(target=wait, name="rank", daemon=True).start()
        return asyncio.wrap_future(ending)

    def kill(self) -> None:
        for process in self._started:
            process.kill()


def rank() -> None:
    """Run one rank of a worker. Only that worker starts this."""
    if _VARIABLE not in os.environ:
        raise SetupError("workers start their own ranks; use --prefill-tp or --decode-tp")
    kind = tuple[Invitation, logs.Settings, int]
    invitation, logging, leader = msgspec.json.decode(os.environ.pop(_VARIABLE), type=kind)
    die_with(leader)
    follow(invitation, logging, leader)
    logs.exit_now(0)


def follow(invitation: Invitation, logging: logs.Settings, leader_pid: int | None) -> None:
    """Returns once told to stop. On any failure it ends the process."""
    logs.configure(logging, f"rank {invitation.rank}")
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
