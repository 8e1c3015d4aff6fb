"""Which sequence has which row of a table on the device."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Slot:
    index: int
    num_sent: int = 0  # of its sequence's blocks or tokens. With 0, the row may hold anything


class Slots:
    """Keeps the rows of a table as a cache of the sequences that ran most recently.

    A new sequence takes the slot that has gone unused for longest, so no release is needed. A
    sequence that has lost its slot gets an empty one, and the caller sends all of its state again.
    """

    def __init__(self, num_slots: int) -> None:
        # By sequence key, the least recently used first. An `object()` is the key of no sequence.
        self._slots: OrderedDict[object, Slot] = OrderedDict(
            (object(), Slot(index)) for index in range(num_slots)
        )

    def assign(self, keys: Sequence[int | None]) -> list[Slot]:
        """Returns a slot for each of one step's keys, which must be no more than there are slots.

        Equal keys share a slot, but each None gets an empty one of its own.
        """
        for key in keys:  # first, so that none of these loses its slot to another in this step
            if key in self._slots:
                self._slots.move_to_end(key)
        return [self._slots.get(key) or self._take_oldest(key) for key in keys]

    def _take_oldest(self, key: int | None) -> Slot:
        _, oldest = self._slots.popitem(last=False)
        slot = Slot(oldest.index)
        self._slots[object() if key is None else key] = slot
        return slot
