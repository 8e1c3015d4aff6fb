"""Which origins of KV a worker has been told to distrust, its own among them."""

from kvbaton.protocol.messages import Distrust
from kvbaton.protocol.origins import Origins, origin_of, worker_id_of

_FAULTS_TO_LEAVE = 2
_MAX_REMEMBERED = 1024


class Trust:
    """Is the worker's record of what audits have found. `DistrustedKv` acts on it."""

    def __init__(self, own_id: str) -> None:
        self.generation = 0  # of this worker's cache
        self.undropped: set[str] = set()  # distrusted origins whose KV may still be here
        self._distrusted: dict[str, None] = {}  # the oldest first
        # Several audits, on several routers, may find one fault. It counts once.
        self._faulty_generations: set[str] = set()
        self._own_id = own_id

    @property
    def own_origin(self) -> str:
        return origin_of(self._own_id, self.generation)

    @property
    def num_own_faults(self) -> int:
        return len(self._faulty_generations)

    @property
    def must_leave(self) -> bool:
        """Whether this worker has erred again, after it had lost its cache."""
        return self.num_own_faults >= _FAULTS_TO_LEAVE

    def accepts(self, origins: Origins) -> bool:
        return self._distrusted.keys().isdisjoint(origins)

    def add(self, distrust: Distrust) -> None:
        origin = distrust.origin
        if distrust.is_proven and worker_id_of(origin) == self._own_id:
            self._faulty_generations.add(origin)
        if origin in self._distrusted:
            return
        self.undropped.add(origin)
        self._distrusted[origin] = None
        if len(self._distrusted) > _MAX_REMEMBERED:
            del self._distrusted[next(iter(self._distrusted))]

    def on_dropped(self) -> list[str]:
        """No distrusted KV is left. Returns the origins that are new since the last call."""
        if self.own_origin in self.undropped:
            self.generation += 1
        origins, self.undropped = self.undropped, set()
        return sorted(origins)
