"""Keeps one request that may crash the worker from framing another."""

import math

from kvbaton.core.queues import Queues

_PAUSE_S = 1.0  # a router dials again within a quarter of this


class SuspectPause:
    """After a link has broken under an isolated sequence, it lets no other one start for a while.

    Until that link's router has connected again, it cannot tell the broken link from a crash in the
    isolated step. The next suspect is the likeliest request to crash the worker in that time.
    """

    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._now = 0.0
        self._ends_at = -math.inf

    def on_router_lost(self, router_id: int) -> None:
        """Call before the router's sequences are removed."""
        if any(seq.isolated and seq.router_id == router_id for seq in self._queues.running):
            self._ends_at = self._now + _PAUSE_S

    def advance(self, now: float) -> None:
        """Call at each poll, before steps are planned."""
        self._now = now
        self._queues.admits_isolated = now >= self._ends_at
