"""The host tier: entries in a rank's own memory."""

import time
from collections import OrderedDict

from kvbaton.offload.entries import Content, Key

ENTRY_OVERHEAD_BYTES = 640  # Python's objects for one entry
_MAX_DISTRUSTED = 1024


class HostTier:
    """Keeps entries up to a size, and evicts the least recently used.

    Only the event loop may call it, except that any thread may ask whether it has a key. It does
    not compare checksums, since that is too slow for the loop: whoever uses an entry must do so.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.used_bytes = 0
        self._entries: OrderedDict[Key, Content] = OrderedDict()
        self._distrusted_at: dict[str, float] = {}  # by origin, the oldest first

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def has_room_for(self, num_bytes: int) -> bool:
        return num_bytes + ENTRY_OVERHEAD_BYTES <= self.max_bytes

    def get(self, key: Key) -> Content | None:
        """Also marks the entry as recently used."""
        content = self._entries.get(key)
        if content:
            self._entries.move_to_end(key)
        return content

    def put(self, key: Key, content: Content, copied_at: float) -> bool:
        """Refuses an entry that is too large, or has an origin distrusted since `copied_at`.

        That is when the save or the load began, on the monotonic clock.
        """
        if not self.has_room_for(len(content.data)):
            return False
        if self.is_distrusted(content.origins, since=copied_at):
            return False
        self.discard(key)
        self.used_bytes += len(content.data) + ENTRY_OVERHEAD_BYTES
        while self.used_bytes > self.max_bytes:
            self.discard(next(iter(self._entries)))
        self._entries[key] = content
        return True

    def discard(self, key: Key) -> None:
        if content := self._entries.pop(key, None):
            self.used_bytes -= len(content.data) + ENTRY_OVERHEAD_BYTES

    def distrust(self, origin: str) -> None:
        """Drops every entry that has this origin."""
        self._distrusted_at.pop(origin, None)
        self._distrusted_at[origin] = time.monotonic()
        if len(self._distrusted_at) > _MAX_DISTRUSTED:
            del self._distrusted_at[next(iter(self._distrusted_at))]
        for key in [key for key, each in self._entries.items() if origin in each.origins]:
            self.discard(key)

    def is_distrusted(self, origins: frozenset[str], *, since: float) -> bool:
        suspects = self._distrusted_at.keys() & origins
        return any(self._distrusted_at[suspect] >= since for suspect in suspects)
