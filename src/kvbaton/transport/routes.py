"""Reads from UCX's own output how it carries reads from a peer. No API of NIXL or UCX says so."""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class Transport(StrEnum):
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
    transport: Transport
    detail: str  # in UCX's words

    def __str__(self) -> str:
        return f"{self.transport} ({self.detail})"


_CARRIERS = {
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

_TITLE = re.compile(r"remote memory read by ucp_get\S* into (\w+).* from (\w+)")
_RANGE = re.compile(r"(\d+[KMGT]?)(?:\.\.(\d+[KMGT]?|inf))?")
_CARRIER = re.compile(r"(?:^|\s)(\w+)/")
_CREATED = re.compile(r"created ep (0x[0-9a-f]+) to .* (from api call|remote-request)")
_LANE = re.compile(r"\bep (0x[0-9a-f]+): (lane\[.*|am_lane .*|err mode .*)")


def parse_routes(lines: Sequence[str], message_bytes: int) -> list[Route]:
    """A route for each table of UCX_PROTO_INFO that is about reads. It depends on their size."""
    routes = []
    memory: tuple[str, ...] | None = None  # the local and remote kinds, inside such a table
    for line in lines:
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) == 1:
            memory = title.groups() if (title := _TITLE.search(cells[0])) else None
        elif len(cells) == 3 and memory and _covers(cells[0], message_bytes):
            _, method, lanes = cells
            transport = _classify(method, lanes, on_host=set(memory) == {"host"})
            routes.append(Route(transport, f"{method} over {lanes}" if lanes else method))
    return routes


def parse_lanes(lines: Sequence[str]) -> str:
    """From the debug log of a new connection: a text that peers set up alike share."""
    # A peer may open a connection at the same moment, and UCX describes that one too.
    causes = {match[1]: match[2] for line in lines if (match := _CREATED.search(line))}
    own = "from api call" if "from api call" in causes.values() else None
    described = (match for line in lines if (match := _LANE.search(line)))
    found = {match[2] for match in described if causes.get(match[1]) == own}
    # An index into the peer's list of addresses is no part of the set-up.
    return "\n".join(sorted(re.sub(r"addr\[\d+\]", "", lane) for lane in found))


class RouteBook:
    """UCX prints a table only for the first of the peers that it sets up alike."""

    def __init__(self) -> None:
        # By lanes and whether the peer's pool is on a GPU. UCX bounds the number of set-ups.
        self._printed: dict[tuple[str, bool], list[Route]] = {}

    def identify(self, lines: Sequence[str], message_bytes: int, *, from_gpu: bool) -> Route:
        """`lines` are what UCX printed while it connected to a peer and started the first read."""
        lanes = parse_lanes(lines)
        if routes := parse_routes(lines, message_bytes):
            self._printed.setdefault((lanes, from_gpu), []).extend(routes)
        else:  # A connection that the peer opened first shows no lanes, so it may be like any.
            for (known, gpu), printed in self._printed.items():
                if gpu == from_gpu and (known == lanes or not known or not lanes):
                    routes += printed
        if not routes:
            return Route(Transport.UNKNOWN, "UCX did not print its choice")
        detail = ", or ".join(dict.fromkeys(route.detail for route in routes))
        agreed = len({route.transport for route in routes}) == 1
        return Route(routes[0].transport if agreed else Transport.UNKNOWN, detail)


def _covers(cell: str, size: int) -> bool:
    match = _RANGE.fullmatch(cell)
    return bool(match and _bytes(match[1]) <= size <= _bytes(match[2] or match[1]))


def _bytes(text: str) -> float:
    if text == "inf":
        return float("inf")
    return int(text.rstrip("KMGT")) << 10 * ("KMGT".find(text[-1]) + 1)


def _classify(method: str, lanes: str, *, on_host: bool) -> Transport:
    names = set(_CARRIER.findall(lanes))
    carrier = next((each for each, own in _CARRIERS.items() if names and names <= own), None)
    if carrier is None:
        return Transport.UNKNOWN
    if on_host and carrier is not Transport.RDMA:  # these are copies however UCX makes them
        return carrier
    if re.search(r"software emulation|copy-in|copy-out|frag host", method):
        return _STAGED.get(carrier, Transport.UNKNOWN)
    if method == "zero-copy" or (carrier is Transport.CUDA_IPC and "zero-copy" in method):
        return carrier if carrier in (Transport.RDMA, Transport.CUDA_IPC) else Transport.UNKNOWN
    return Transport.UNKNOWN
