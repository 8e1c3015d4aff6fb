"""Finds out from UCX's own output how it carries reads from a peer, since no API says so.

With UCX_PROTO_INFO set, UCX prints a table like this at the first read:

    | remote memory read by ucp_get*(multi) into host memory from host |
    | 0..inf | zero-copy | rc_verbs/rxe0:1 |

A row has a range of message sizes, a method, and the lanes that it uses. A lane is UCX's word for
one transport on one device. tests/transport/recorded/ has whole examples.
"""

import math
import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class Transport(StrEnum):
    """How KV travels. The values are public: they are labels of metrics, and in `status`."""

    RDMA = "rdma"  # the card writes straight into the pool, on a GPU too
    CUDA_IPC = "cuda_ipc"
    SAME_HOST = "same_host"
    TCP = "tcp"
    # Staged: processors copy the bytes through buffers in host memory.
    STAGED_RDMA = "staged_rdma"
    STAGED_SAME_HOST = "staged_same_host"
    STAGED_TCP = "staged_tcp"
    UNKNOWN = "unknown"

    @property
    def as_good_as_rdma(self) -> bool:
        return self in (Transport.RDMA, Transport.CUDA_IPC, Transport.SAME_HOST)


class Route(NamedTuple):
    """How KV comes from one peer."""

    transport: Transport
    detail: str  # in UCX's words

    def __str__(self) -> str:
        return f"{self.transport} ({self.detail})"


_UCX_TRANSPORTS = {
    Transport.RDMA: {"rc_verbs", "rc_mlx5", "dc_mlx5", "gga_mlx5", "ud_verbs", "ud_mlx5", "srd"},
    Transport.CUDA_IPC: {"cuda_ipc"},
    Transport.SAME_HOST: {"cma", "knem", "xpmem", "posix", "sysv", "self"},
    Transport.TCP: {"tcp"},
}
_STAGED = {
    Transport.RDMA: Transport.STAGED_RDMA,
    Transport.SAME_HOST: Transport.STAGED_SAME_HOST,
    Transport.TCP: Transport.STAGED_TCP,
}

_UNIT_BYTES = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}

# In a table
_READ_TABLE_TITLE = re.compile(
    r"remote memory read by ucp_get\S* into (?P<local>\w+).* from (?P<remote>\w+)"
)
_SIZE_RANGE = re.compile(r"(?P<low>\d+[KMGT]?)(?:\.\.(?P<high>\d+[KMGT]?|inf))?")
_STAGING_METHOD = re.compile(r"software emulation|copy-in|copy-out|frag host")
_UCX_TRANSPORT_NAME = re.compile(r"(?:^|\s)(\w+)/")

# In the debug log, which calls a connection an "ep"
_OPENED_BY_US = "from api call"
_CREATED = re.compile(
    rf"created ep (?P<id>0x[0-9a-f]+) to .* (?P<cause>{_OPENED_BY_US}|remote-request)"
)
_LANE = re.compile(r"\bep (?P<id>0x[0-9a-f]+): (?P<lane>lane\[.*|am_lane .*|err mode .*)")


def parse_routes(lines: Sequence[str], message_bytes: int) -> list[Route]:
    """The route that reads of `message_bytes` take, by each of UCX's tables about reads."""
    routes = []
    title: re.Match[str] | None = None  # while the lines are those of a table about reads
    for line in lines:
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) == 1:
            title = _READ_TABLE_TITLE.search(cells[0])
        elif len(cells) == 3 and title:
            sizes, method, lanes = cells
            if _range_includes(sizes, message_bytes):
                in_host_memory = title["local"] == title["remote"] == "host"
                transport = _classify(method, lanes, in_host_memory=in_host_memory)
                routes.append(Route(transport, f"{method} over {lanes}" if lanes else method))
    return routes


def parse_lanes(lines: Sequence[str]) -> str:
    """Sums up a new connection's debug log in a text that is equal for peers set up alike."""
    # A peer may open a connection at the same moment, and UCX describes that one too.
    causes = {found["id"]: found["cause"] for found in map(_CREATED.search, lines) if found}
    own_cause = _OPENED_BY_US if _OPENED_BY_US in causes.values() else None
    lanes = {
        found["lane"]
        for found in map(_LANE.search, lines)
        if found and causes.get(found["id"]) == own_cause
    }
    # An index into the peer's list of addresses is no part of the set-up.
    return "\n".join(sorted(re.sub(r"addr\[\d+\]", "", lane) for lane in lanes))


class _Setup(NamedTuple):
    """What two peers must have in common for UCX to give them the same route."""

    lanes: str  # empty if the peer opened the connection first, for then UCX shows none
    from_gpu: bool

    def may_equal(self, other: "_Setup") -> bool:
        lanes_may_equal = self.lanes == other.lanes or not self.lanes or not other.lanes
        return lanes_may_equal and self.from_gpu == other.from_gpu


class RouteBook:
    """Remembers UCX's tables, since it prints one only for the first of the peers set up alike."""

    def __init__(self) -> None:
        self._printed: dict[_Setup, list[Route]] = {}  # UCX bounds the number of set-ups

    def identify(self, lines: Sequence[str], message_bytes: int, *, from_gpu: bool) -> Route:
        """The route from a new peer. Its transport is UNKNOWN unless the evidence agrees on one.

        `lines` are what UCX printed while it connected to the peer and started the first read.
        """
        setup = _Setup(parse_lanes(lines), from_gpu)
        routes = parse_routes(lines, message_bytes)
        if routes:
            self._printed.setdefault(setup, []).extend(routes)
        else:
            for earlier_setup, earlier_routes in self._printed.items():
                if earlier_setup.may_equal(setup):
                    routes += earlier_routes
        if not routes:
            return Route(Transport.UNKNOWN, "UCX did not print its choice")
        detail = ", or ".join(dict.fromkeys(route.detail for route in routes))
        agreed = len({route.transport for route in routes}) == 1
        return Route(routes[0].transport if agreed else Transport.UNKNOWN, detail)


def _range_includes(sizes: str, num_bytes: int) -> bool:
    """`sizes` is a cell such as "0", "1..8K" or "8193..inf"."""
    found = _SIZE_RANGE.fullmatch(sizes)
    if not found:
        return False
    return _parse_size(found["low"]) <= num_bytes <= _parse_size(found["high"] or found["low"])


def _parse_size(text: str) -> float:
    if text == "inf":
        return math.inf
    return int(text.rstrip("KMGT")) * _UNIT_BYTES.get(text[-1], 1)


def _classify(method: str, lanes: str, *, in_host_memory: bool) -> Transport:
    """Names the transport of one row of a table. Whatever it does not recognise is UNKNOWN."""
    carrier = _find_carrier(lanes)
    if carrier is Transport.UNKNOWN:
        return Transport.UNKNOWN
    if in_host_memory and carrier is not Transport.RDMA:  # these are copies however UCX makes them
        return carrier
    if _STAGING_METHOD.search(method):
        return _STAGED.get(carrier, Transport.UNKNOWN)
    if carrier is Transport.RDMA and method == "zero-copy":
        return Transport.RDMA
    if carrier is Transport.CUDA_IPC and "zero-copy" in method:
        return Transport.CUDA_IPC
    return Transport.UNKNOWN


def _find_carrier(lanes: str) -> Transport:
    """The kind of transport that all the lanes use, whether or not the bytes are staged."""
    used = set(_UCX_TRANSPORT_NAME.findall(lanes))
    for carrier, names in _UCX_TRANSPORTS.items():
        if used and used <= names:
            return carrier
    return Transport.UNKNOWN
