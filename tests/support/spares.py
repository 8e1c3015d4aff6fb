"""Children that a command forks before it runs, and that take the place of those that it starts.

A spare is a real child, with the arguments, environment and descriptors that were asked for. It
only skips the imports. Once the spares are used up, children start in the usual way.
"""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
from types import SimpleNamespace

import msgspec

from kvbaton_cli.processes import ranks, reaper

_MAX_ORDER_BYTES = 1 << 17


class Order(msgspec.Struct):
    arguments: list[str]  # those after `python -m`
    environment: dict[str, str]
    descriptors: list[int]
    process_group: int | None


class _Spare:
    """What `serve` and a leading rank use of Popen."""

    def __init__(self, pid, orders):
        self.pid, self.orders, self.returncode = pid, orders, None

    def wait(self):
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode

    def kill(self):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def fork_spares(count):
    """Returns None in the parent. In a spare it returns the order, once there is one."""
    spares = []
    for _ in range(count):
        orders, spares_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with spares_end:
            pid = os.fork()
            spares.append(_Spare(pid, orders))
            if pid == 0:
                for spare in spares:
                    spare.orders.close()
                return _take_order(spares_end)

    def start(command, *, env, stdin, pass_fds=(), process_group=None):
        if not spares:
            return subprocess.Popen(
                command, env=env, stdin=stdin, pass_fds=pass_fds, process_group=process_group
            )
        spare, arguments = spares.pop(0), command[command.index("-m") + 1 :]
        order = Order(list(arguments), dict(env), list(pass_fds), process_group)
        with spare.orders:
            socket.send_fds(spare.orders, [msgspec.json.encode(order)], pass_fds)
        return spare

    reaper.subprocess = ranks.subprocess = SimpleNamespace(Popen=start, DEVNULL=subprocess.DEVNULL)
    return None


def _take_order(orders):
    with orders:
        message, received, _, _ = socket.recv_fds(orders, _MAX_ORDER_BYTES, maxfds=8)
    if not message:  # the parent has ended
        os._exit(0)
    order = msgspec.json.decode(message, type=Order)
    _renumber(received, order.descriptors)
    if order.process_group is not None:
        os.setpgid(0, order.process_group)
    return order


def _renumber(descriptors, numbers):
    """Moves all out of the way first, since one may have the number that another is to get."""
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for each, number in zip(moved, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)
