"""The deadlines of an HTTP connection, and the cap on a process's connections."""

import asyncio
import resource
from dataclasses import dataclass

from kvbaton import host

_MAX_CONNECTIONS = 32_768


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one connection to a port may take, in time and in size, before it is closed."""

    keep_alive_s: float = 75.0  # between requests; above clients' own, so that they close first
    request_s: float = 60.0  # for a request's headers, or the rest of a body after its reply
    unread_s: float = 300.0  # for a client to take any more of a reply
    header_bytes: int = 128 << 10
    pipelined_requests: int = 1024


class ConnectionTable:
    """Keeps the connections of all of a process's HTTP ports below a cap.

    A connection is either being answered or waiting for its client. At the cap, a new connection
    takes the place of the one that has waited longest. No port may answer more than `max_replies`
    long requests at once, so there is always such a place, for a probe for example.
    """

    def __init__(self, max_connections: int) -> None:
        self.max_replies = max_connections * 7 // 8
        self._max_connections = max_connections
        self._open: set[asyncio.Transport] = set()
        self._waiting: dict[asyncio.Transport, None] = {}  # the longest wait first

    @classmethod
    def within_file_limit(cls) -> "ConnectionTable":
        """A quarter of the files are left for links, KV transfers and subprocesses."""
        host.allow_many_sockets()
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return cls(min(files * 3 // 4, _MAX_CONNECTIONS))

    def __len__(self) -> int:
        return len(self._open)

    def add(self, transport: asyncio.Transport) -> None:
        """Adds a new connection. Beyond the cap, it aborts the one that has waited longest."""
        self._open.add(transport)
        self.mark_waiting(transport)
        if len(self._open) > self._max_connections:
            oldest = next(iter(self._waiting))
            self.remove(oldest)
            oldest.abort()

    def remove(self, transport: asyncio.Transport) -> None:
        self._open.discard(transport)
        self._waiting.pop(transport, None)

    def mark_waiting(self, transport: asyncio.Transport) -> None:
        """Notes that the connection waits for its client, from now on."""
        self._waiting.pop(transport, None)
        if transport in self._open:
            self._waiting[transport] = None

    def mark_replying(self, transport: asyncio.Transport) -> None:
        self._waiting.pop(transport, None)
