"""Starts the two ends of `kvbaton doctor`'s transfer, and talks to them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from kvbaton.errors import SetupError
from kvbaton_cli.tools.doctor.peer import Failed, Measured, Setup, Started

Answer = TypeVar("Answer", Started, Measured)

_MAX_ANSWER_BYTES = 1 << 22


class Peer:
    """The command's side of one process that runs `peer.py`. They exchange lines of JSON."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], channel: socket.socket) -> None:
        self._name = name
        self._process = process
        self._channel = channel
        self._answers = channel.makefile("rb")

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `expect` says how it ended
            self._channel.sendall(msgspec.json.encode(message) + b"\n")

    def expect(self, kind: type[Answer]) -> Answer:
        """The next answer. Raises SetupError if the process fails, ends or takes too long."""
        try:
            line = self._answers.readline(_MAX_ANSWER_BYTES)
        except TimeoutError:
            waited = f"{self._channel.gettimeout():g} s"
            raise SetupError(f"the {self._name} process gave no answer for {waited}") from None
        except OSError:
            line = b""
        if not line.endswith(b"\n"):
            status = self._process.wait(self._channel.gettimeout())
            ending = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise SetupError(f"the {self._name} process ended: {ending}")
        answer: Answer | Failed = msgspec.json.decode(line, type=kind | Failed)
        if isinstance(answer, Failed):
            raise SetupError(answer.reason)
        return answer


@contextlib.contextmanager
def running_peer(setup: Setup, log_level: str) -> Iterator[Peer]:
    """Starts one end of the transfer, and kills it when the block ends."""
    ours, theirs = socket.socketpair()
    ours.settimeout(3 * setup.timeout_s)  # longer than its own deadlines, which say more
    with ours:
        with theirs:
            fd = theirs.fileno()
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", Setup.__module__, str(fd), log_level],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # for a source tree
                stdin=subprocess.DEVNULL,
                pass_fds=[fd],
                process_group=0,
            )
        try:
            peer = Peer("source" if setup.is_source else "destination", process, ours)
            peer.send(setup)
            yield peer
        finally:
            process.kill()
            process.wait()
