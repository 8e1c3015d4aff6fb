"""Starts `python -m MODULE` by a fork of a process that has done the slow imports.

They take most of a worker's start, and the tests start hundreds. In /proc, a fork has the command
line, environment and libraries of the process that it came from. So use a plain `Process` or
`Server` to test those, memory, or how a process starts. The drill reads command lines too.
"""

import contextlib
import multiprocessing
import os
import re
import runpy
import subprocess
import sys

from benchmarks.server import ON_GPU, Process, Server
from tests.support.spares import fork_spares

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        __name__,
        "kvbaton_cli.main",
        "kvbaton_router.service",
        "kvbaton_prefill.service",
        "kvbaton_decode.service",
        "kvbaton.worker.ranks.follower",
    ]
)


class Forked(Process):
    """Its first children are forks too, unless NO_SPARES is set."""

    def _start(self, command, environment, log):
        assert command[:2] == [sys.executable, "-m"]
        return _Handle(_context.Process(target=_run, args=(command[2:], environment, log)))


class ForkedServer(Server):
    process_class = Process if ON_GPU else Forked


class _Handle:
    """What tests use of Popen."""

    def __init__(self, process):
        process.daemon = True
        process.start()
        self._process, self.pid = process, process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.poll()

    def send_signal(self, signum):
        with contextlib.suppress(ProcessLookupError):
            if self.poll() is None:
                os.kill(self.pid, signum)

    def kill(self):
        self._process.kill()


def _num_children(arguments):
    """Counts the Python processes that a command starts at first."""
    if arguments[1] == "serve":
        return 2  # the router and the fork server
    num_ranks = re.search(r" --(?:prefill|decode)-tp=(\d+)", " ".join(arguments))
    return int(num_ranks[1]) - 1 if num_ranks else 0


def _run(arguments, environment, log):
    with log.open("wb") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if "NO_SPARES" not in environment and (order := fork_spares(_num_children(arguments))):
        arguments, environment = order.arguments, order.environment
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
