"""Which LoRA adapters are resident on a worker, and where in the memory for adapters."""

from collections.abc import Container
from dataclasses import dataclass, field

from kvbaton.core.actions import LoadAdapter, Outbox
from kvbaton.core.counters import Counters
from kvbaton.core.sequence import Sequence
from kvbaton.protocol.record import Adapter


@dataclass(eq=False, slots=True)
class _Resident:
    adapter: Adapter
    slot: int
    offset: int
    is_loaded: bool = False
    users: dict[Sequence, None] = field(default_factory=dict)  # a set that keeps its order


class ResidentAdapters:
    """Keeps a bounded number of adapters, as a cache of those that routers have.

    A sequence acquires its adapter with its blocks, and releases it with them. An adapter that has
    a user is never evicted or moved, so no step reads memory that a load writes. Those that have
    none make room for new ones, the least recently used first.

    It is the only writer of `Sequence.awaits_adapter` and `Sequence.adapter_slot`.
    """

    def __init__(
        self, max_adapters: int, num_values: int, outbox: Outbox, counters: Counters
    ) -> None:
        self.residents: dict[str, _Resident] = {}  # by digest, the least recently used first
        self._loading: _Resident | None = None
        self._loading_from = 0  # a router's id
        self._max_adapters = max_adapters
        self._num_values = num_values
        self._outbox = outbox
        self._counters = counters

    def has_room_for(self, adapter: Adapter | None) -> bool:
        if adapter is None or adapter.digest in self.residents:
            return True
        return self._find_room(adapter) is not None

    def users_in_the_way(self, seq: Sequence, preemptible: list[Sequence]) -> list[Sequence]:
        """Returns those to preempt so that its adapter has room, or none if that would not help.

        `preemptible` begins with the sequence that should go first.
        """
        assert seq.record.adapter
        victims: list[Sequence] = []
        leaving: list[_Resident] = []
        passed: set[Sequence] = set()
        for other in preemptible:
            passed.add(other)
            resident = other.record.adapter and self.residents[other.record.adapter.digest]
            if resident and passed.issuperset(resident.users):
                victims += resident.users
                leaving.append(resident)
                if self._find_room(seq.record.adapter, leaving):
                    return victims
        return []

    def acquire(self, seq: Sequence) -> None:
        """There must be room for it. The sequence stays out of steps until the load has ended."""
        adapter = seq.record.adapter
        if adapter is None:
            return
        resident = self.residents.get(adapter.digest) or self._make_resident(adapter)
        resident.users[seq] = None
        seq.adapter_slot = resident.slot
        seq.awaits_adapter = not resident.is_loaded

    def release(self, seq: Sequence) -> None:
        """The sequence must be in no step. Nothing happens if it holds no adapter."""
        if seq.record.adapter is None or seq.adapter_slot is None:
            return
        resident = self.residents.pop(seq.record.adapter.digest)
        del resident.users[seq]
        seq.adapter_slot = None
        seq.awaits_adapter = False
        if resident.is_loaded or resident.users or resident is self._loading:
            self.residents[resident.adapter.digest] = resident

    def start_load(self) -> None:
        """Call at every poll. One adapter is loaded at a time, from a router that still has it."""
        if self._loading:
            return
        for resident in self.residents.values():
            if not resident.is_loaded:
                self._loading = resident
                self._loading_from = next(iter(resident.users)).router_id
                load = LoadAdapter(
                    resident.adapter, resident.slot, resident.offset, self._loading_from
                )
                self._outbox.actions.adapter_to_load = load
                return

    def on_load_end(self, *, ok: bool) -> list[Sequence]:
        """Returns the sequences that a failed load ends: those of the router that it was from.

        For those of other routers, the load begins again.
        """
        resident = self._loading
        assert resident
        self._loading = None
        if not ok:
            if not resident.users:
                del self.residents[resident.adapter.digest]
            return [seq for seq in resident.users if seq.router_id == self._loading_from]
        resident.is_loaded = True
        self._counters.adapter_loads += 1
        for seq in resident.users:
            seq.awaits_adapter = False
        return []

    def _make_resident(self, adapter: Adapter) -> _Resident:
        room = self._find_room(adapter)
        assert room
        kept, offset = room
        slot = min(set(range(self._max_adapters)) - {resident.slot for resident in kept})
        kept.append(_Resident(adapter, slot, offset))
        self.residents = {resident.adapter.digest: resident for resident in kept}
        return kept[-1]

    def _find_room(
        self, adapter: Adapter, leaving: Container[_Resident] = ()
    ) -> tuple[list[_Resident], int] | None:
        """Returns the residents that can stay beside the adapter, and its offset."""
        kept = list(self.residents.values())
        idle = [each for each in kept if not each.users or each in leaving]
        unused = [each for each in idle if each is not self._loading]
        while True:
            offset = self._first_gap(kept, adapter.num_values)
            if offset is not None and len(kept) < self._max_adapters:
                return kept, offset
            if not unused:
                return None
            kept.remove(unused.pop(0))

    def _first_gap(self, residents: list[_Resident], size: int) -> int | None:
        offset = 0
        for resident in sorted(residents, key=lambda each: each.offset):
            if resident.offset - offset >= size:
                break
            offset = resident.offset + resident.adapter.num_values
        return offset if offset + size <= self._num_values else None
