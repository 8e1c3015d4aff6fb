"""Fetches an adapter from a router, piece by piece, and has every rank install it."""

from collections.abc import Callable

from kvbaton.core.actions import LoadAdapter
from kvbaton.protocol.messages import AdapterPiece, FetchAdapter
from kvbaton.worker.ranks.group import Group

# No content is larger than this: its values as float32, and the names of its modules.
_MAX_VALUE_BYTES = 4
_MAX_NAMES_BYTES = 64 << 20


class AdapterLoader:
    """Carries out one `LoadAdapter` at a time, on the event loop, and calls `on_end` once for each.

    `on_end` gets the cause of a failure, or None. It asks for a piece only when it has the one
    before, so other messages on the link wait for one piece at most. It needs no deadline, since a
    router answers at once and a link that falls silent ends.
    """

    def __init__(
        self,
        group: Group,
        send: Callable[[int, FetchAdapter], None],
        on_end: Callable[[str | None], None],
    ) -> None:
        self._group = group
        self._send = send  # to the router with that id
        self._on_end = on_end
        self._fetching: LoadAdapter | None = None
        self._content = bytearray()

    def start(self, load: LoadAdapter) -> None:
        self._fetching = load
        self._ask_for_next_piece(load)

    def on_piece(self, router_id: int, piece: AdapterPiece) -> None:
        load = self._fetching
        if load is None or load.router_id != router_id:
            return
        if (piece.digest, piece.offset) != (load.adapter.digest, len(self._content)):
            return
        self._content += piece.data
        max_bytes = _MAX_VALUE_BYTES * load.adapter.num_values + _MAX_NAMES_BYTES
        if not piece.data:
            self._fail("the router no longer has it")
        elif len(self._content) > max_bytes:
            self._fail("it is larger than its record says")
        else:
            self._group.followers.send(piece)
            if piece.final:
                self._group.install_adapter(load, self._end_fetch(), self._on_end)
            else:
                self._ask_for_next_piece(load)

    def on_router_lost(self, router_id: int) -> None:
        if self._fetching and self._fetching.router_id == router_id:
            self._fail("the link to its router has ended")

    def _ask_for_next_piece(self, load: LoadAdapter) -> None:
        self._send(load.router_id, FetchAdapter(load.adapter.digest, len(self._content)))

    def _fail(self, fault: str) -> None:
        self._end_fetch()
        self._on_end(fault)

    def _end_fetch(self) -> bytearray:
        content, self._content = self._content, bytearray()
        self._fetching = None
        return content
