"""The fork server's process: it does the slow part of a worker's start once, and forks workers.

`forking.py` describes the exchange with `serve`. A fork copies only the calling thread, so this
process starts no other: it has no log, computes nothing with torch, and does not load NIXL.
"""

import contextlib
import ctypes
import importlib
import os
import select
import socket
import sys
import time
from pathlib import Path

import msgspec

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton_cli.processes import parent
from kvbaton_cli.processes.forking import FORK_TIMEOUT_S, GO, MAX_MESSAGE_BYTES, ForkRequest
from kvbaton_cli.runtime.imports import long_lived_imports

_PR_SET_NAME = 15
_ADOPTION_CHECK_PERIOD_S = 0.001


def main() -> None:
    serve_pid, descriptor, model_folder = sys.argv[1:]
    parent.die_with(int(serve_pid))
    _set_name("fork server")
    with long_lived_imports():
        _preload(Checkpoint(Path(model_folder)))
        from kvbaton_cli.main import main as run_command

    with socket.socket(fileno=int(descriptor)) as requests:
        request = _fork_on_request(requests)
    _join_serve(request.parent)
    _set_name(request.name)
    os.environ[parent.VARIABLE] = msgspec.json.encode(request.parent).decode()
    sys.argv[1:] = request.arguments
    run_command()


def _preload(checkpoint: Checkpoint) -> None:
    # Otherwise importing numpy starts a thread for each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for module in ("kvbaton_prefill.service", "kvbaton_decode.service"):
        importlib.import_module(module)
    from kvbaton.executor.vocabulary import preload_vocabulary

    with contextlib.suppress(SetupError):  # each worker finds it again, and reports it
        preload_vocabulary(checkpoint)


def _fork_on_request(requests: socket.socket) -> ForkRequest:
    """Returns only in a new worker, whose descriptors the request then names."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, MAX_MESSAGE_BYTES, maxfds=3)
        if not message:
            os._exit(0)
        request = msgspec.json.decode(message, type=ForkRequest)
        handover = request.parent
        handover.main_fd, handover.admin_fd, handover.report_fd = descriptors
        middle_pid = os.fork()
        if middle_pid == 0:
            if os.fork() != 0:
                os._exit(0)
            return request
        for descriptor in descriptors:
            os.close(descriptor)
        os.waitpid(middle_pid, 0)


def _join_serve(serve: parent.Parent) -> None:
    """Returns once `serve` has adopted this process and knows of it. Otherwise it exits."""
    os.setpgid(0, 0)
    deadline = time.monotonic() + FORK_TIMEOUT_S
    with socket.socket(fileno=os.dup(serve.report_fd)) as reports, contextlib.suppress(OSError):
        # Until it has a pid to watch, `serve` sends nothing. So readable means closed.
        while os.getppid() != serve.pid and time.monotonic() < deadline:
            if select.select([reports], [], [], _ADOPTION_CHECK_PERIOD_S)[0]:
                break
        parent.die_with(serve.pid)
        reports.send(str(os.getpid()).encode())
        if select.select([reports], [], [], FORK_TIMEOUT_S)[0] and reports.recv(len(GO)) == GO:
            return
    os._exit(1)


def _set_name(name: str) -> None:
    """A fork keeps the server's command line, so only this name tells the processes apart."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


if __name__ == "__main__":
    main()
