"""The workers that a router is connected to."""

import itertools
import math
from collections import Counter

from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.messages import Status
from kvbaton.protocol.record import Adapter, Flow
from kvbaton_router.supervision.breakers import Breakers
from kvbaton_router.supervision.counters import Counters
from kvbaton_router.supervision.prefixes import PrefixIndex
from kvbaton_router.supervision.state import Sequence, Worker

_SAMPLE_SIZE = 8  # of each role
_RETURN_S = 60.0  # for which a fingerprint that has left is expected back
GOLDEN_RATIO_FRACTION = 0.6180339887498949


class Fleet:
    """Knows which workers there are, which are ready, what they cache and whose KV they can read.

    A worker is in it from its first Status until its link ends. Change a worker's status only with
    `set_status`, which keeps the lists of ready workers right. Code outside this package only
    reads the fleet, on the Supervisor's thread.
    """

    def __init__(self, counters: Counters) -> None:
        self.workers: dict[str, Worker] = {}  # by id
        self.now = 0.0  # the time of the supervisor's latest poll
        self.prefixes = PrefixIndex()
        self.breakers = Breakers(counters)
        self.limits: Counter[int] = Counter()  # how many ready workers have each `max_len`
        self._ready_prefill: list[Worker] = []
        self._ready_decode: list[Worker] = []
        self._with_prefix_gaps: dict[Worker, None] = {}  # a set that keeps its order
        self._num_released: Counter[Fingerprint] = Counter()  # workers that know no cache groups
        self._holders: dict[str, dict[Worker, None]] = {}  # by the digest of an adapter
        self._left_at: dict[str, float] = {}  # when a ready worker last left, by short fingerprint
        self._draws = itertools.count()

    def add(self, worker: Worker) -> None:
        self.workers[worker.hello.id] = worker
        self.prefixes.add_worker(worker)
        self._update_holders(worker, (), worker.status.adapters)
        if worker.has_prefix_gaps:
            self._with_prefix_gaps[worker] = None
        if not worker.knows_cache_groups:
            self._num_released[worker.hello.fingerprint] += 1
        self._update_prefix_gaps()
        if worker.ready:
            self._add_ready(worker)

    def remove(self, worker_id: str) -> Worker:
        """Forgets a worker. The caller must close its assignments."""
        worker = self.workers.pop(worker_id)
        self._update_holders(worker, worker.status.adapters, ())
        self._with_prefix_gaps.pop(worker, None)
        if not worker.knows_cache_groups:
            self._num_released -= Counter([worker.hello.fingerprint])
        self._update_prefix_gaps()
        if worker.ready:
            self._remove_ready(worker)
        self.prefixes.remove_worker(worker)
        self.breakers.forget(worker_id)
        return worker

    def set_status(self, worker: Worker, status: Status) -> None:
        was_ready = worker.ready
        if status.adapters != worker.status.adapters:
            self._update_holders(worker, worker.status.adapters, status.adapters)
        worker.status = status
        if was_ready and not worker.ready:
            self._remove_ready(worker)
        elif worker.ready and not was_ready:
            self._add_ready(worker)

    def is_connected(self, worker: Worker) -> bool:
        return self.workers.get(worker.hello.id) is worker

    def accepts_more_of(self, flow: Flow) -> bool:
        ready = itertools.chain(self._ready_prefill, self._ready_decode)
        return any(worker.accepts_more_of(flow) for worker in ready)

    def holders_of(self, adapter: Adapter) -> list[Worker]:
        """Returns a few of the workers on which the adapter is resident."""
        return list(itertools.islice(self._holders.get(adapter.digest, ()), _SAMPLE_SIZE))

    def adapter_values(self) -> int:
        """Returns the most memory for adapters that a ready worker has."""
        ready = itertools.chain(self._ready_prefill, self._ready_decode)
        return max((worker.hello.adapter_values or 0 for worker in ready), default=0)

    def has_worker_for(self, seq: Sequence) -> bool:
        """Whether some worker fits the sequence, even one that is full."""
        return any(worker.fits(seq) for worker in self.workers.values())

    def ready_fingerprints(self) -> set[Fingerprint]:
        return {worker.hello.fingerprint for worker in self.workers.values() if worker.ready}

    def expects_back(self, short_fingerprint: str) -> bool:
        """Whether a ready worker had it so recently that it may only be restarting."""
        return self.now - self._left_at.get(short_fingerprint, -math.inf) < _RETURN_S

    def has_features(self, needs: tuple[str, ...]) -> bool:
        return any(worker.ready and worker.has_features(needs) for worker in self.workers.values())

    def num_slots(self) -> int:
        """Counts the slots of the ready decode workers, or if there are none, of the others."""
        workers = self._ready_decode or self._ready_prefill
        return sum(worker.hello.max_running for worker in workers)

    def is_small(self) -> bool:
        """Whether a sample has every ready worker."""
        return max(len(self._ready_prefill), len(self._ready_decode)) <= _SAMPLE_SIZE

    def sample(self) -> list[Worker]:
        """Returns a few ready workers of each role. A large fleet gives other ones each time."""
        return self._sample_of(self._ready_prefill) + self._sample_of(self._ready_decode)

    def _sample_of(self, workers: list[Worker]) -> list[Worker]:
        if len(workers) <= _SAMPLE_SIZE:
            return workers
        return [self._draw(workers) for _ in range(_SAMPLE_SIZE)]

    def _draw(self, workers: list[Worker]) -> Worker:
        # Multiples of the golden ratio cover any number of workers evenly. Unlike random numbers,
        # they also replay in the simulator.
        fraction = (next(self._draws) * GOLDEN_RATIO_FRACTION) % 1
        return workers[int(fraction * len(workers))]

    def _update_holders(
        self, worker: Worker, before: tuple[str, ...], after: tuple[str, ...]
    ) -> None:
        for digest in set(before).difference(after):
            del self._holders[digest][worker]
            if not self._holders[digest]:
                del self._holders[digest]
        for digest in after:
            self._holders.setdefault(digest, {})[worker] = None

    def _update_prefix_gaps(self) -> None:
        self.prefixes.has_gaps = bool(self._with_prefix_gaps)
        for worker in self._with_prefix_gaps:
            worker.has_released_peer = worker.hello.fingerprint in self._num_released

    def _add_ready(self, worker: Worker) -> None:
        self._ready_in_role_of(worker).append(worker)
        self.limits[worker.hello.max_len] += 1

    def _remove_ready(self, worker: Worker) -> None:
        self._ready_in_role_of(worker).remove(worker)
        self._left_at = {each: at for each, at in self._left_at.items() if self.expects_back(each)}
        self._left_at[worker.hello.fingerprint.short] = self.now
        self.limits -= Counter([worker.hello.max_len])  # which also drops a count of 0

    def _ready_in_role_of(self, worker: Worker) -> list[Worker]:
        return self._ready_prefill if worker.is_prefill else self._ready_decode
