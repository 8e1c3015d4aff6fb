"""How a worker has its other ranks started: as processes on its host, or as Ray's actors."""

import asyncio
from typing import Protocol

from msgspec import Struct


class Invitation(Struct, frozen=True):
    """All that a follower is started with."""

    leader: tuple[str, int]
    secret: str
    rank: int


class Launcher(Protocol):
    host: str  # at which followers reach the leader
    spans_hosts: bool

    def start(self, invitation: Invitation) -> "asyncio.Future[str | None]":
        """The result comes when the follower has ended: None if cleanly, or else how."""

    def kill(self) -> None:
        """Ends those that still run."""
