"""How a worker has its following ranks started: as processes on its host, or as Ray's actors."""

import asyncio
from typing import Protocol

from msgspec import Struct


class Invitation(Struct, frozen=True):
    """All that a follower is started with. It learns the rest from the leader."""

    leader: tuple[str, int]  # the host and port to dial
    secret: str  # for the handshake, in place of the cluster token
    rank: int


class Launcher(Protocol):
    """Starts and kills a worker's followers. The leader calls it on its event loop."""

    host: str  # the address at which followers reach the leader
    spans_hosts: bool  # whether a follower may run on another host

    def start(self, invitation: Invitation) -> "asyncio.Future[str | None]":
        """Starts one follower, without waiting for it.

        The future is done when the follower has exited. Its result is None after a clean exit, and
        otherwise a phrase such as "exited with status 1".
        """

    def kill(self) -> None:
        """Kills the followers that still run."""
