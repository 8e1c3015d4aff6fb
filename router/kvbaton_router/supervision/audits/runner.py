"""Runs the computations of audits on workers."""

from collections import Counter
from itertools import islice

from kvbaton.protocol import messages as m
from kvbaton.protocol.record import MAX_PRIORITY
from kvbaton_router.supervision.assignments import Assignments
from kvbaton_router.supervision.audits.computation import Computation
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.state import Worker

_MAX_ATTEMPTS = 4
# Of the lowest priority, on one worker. More would wait there, and count toward its load.
_MAX_PER_WORKER = 2
_RETRY_PERIOD_S = 0.5  # while no worker has room for one


class ComputationRunner:
    """Sees each computation through until it `has_ended`.

    One that may choose its worker starts over elsewhere if that worker drains, fails it or is lost.
    It never moves with its KV, since that is what it has to be independent of.
    """

    def __init__(self, fleet: Fleet, assignments: Assignments, outbox: Outbox) -> None:
        self.running: dict[int, Computation] = {}  # by epoch
        self.unplaced: dict[Computation, float] = {}  # with the time of its next try
        self._fleet = fleet
        self._assignments = assignments
        self._outbox = outbox

    def add(self, computation: Computation) -> None:
        self.unplaced[computation] = self._fleet.now

    def give_up(self, computation: Computation) -> None:
        self._take_back(computation)
        self.unplaced.pop(computation, None)
        computation.has_ended = True

    def on_message(self, worker: Worker, message: m.About) -> None:
        computation = self.running.get(message.epoch)
        if computation is None or computation.worker is not worker:
            return
        match message:
            case m.Started():
                computation.started = computation.started or message
            case m.Token():
                computation.add_token(message)
                if computation.has_ended:
                    del self.running[message.epoch]
                    computation.epoch = None
                    for waiting in islice(self.unplaced, _MAX_PER_WORKER):
                        self.unplaced[waiting] = self._fleet.now
            case m.Refused() | m.Failed():
                self._start_over(computation)

    def on_worker_lost(self, worker: Worker) -> None:
        for computation in list(self.running.values()):
            if computation.worker is worker:
                self._start_over(computation)

    def advance(self, now: float) -> None:
        for computation in list(self.running.values()):
            if computation.worker and not computation.worker.ready:
                self._start_over(computation)
        for computation, try_at in list(self.unplaced.items()):
            if now >= try_at:
                self._place(computation, now)

    def _place(self, computation: Computation, now: float) -> None:
        """It waits for one of the best workers, rather than run on a less independent one."""
        pinned = computation.worker
        if rank := computation.rank:
            ranks = {
                each: rank(each) for each in self._fleet.workers.values() if computation.fits(each)
            }
            best = min(ranks.values(), default=None)
            workers = [worker for worker, own in ranks.items() if own == best]
        elif pinned and self._fleet.is_connected(pinned) and computation.fits(pinned):
            workers = [pinned]
        else:
            self.give_up(computation)
            return
        workers = [worker for worker in workers if worker.accepts_more]
        if computation.record.priority == MAX_PRIORITY:
            num_running = Counter(each.worker for each in self.running.values())
            workers = [
                each
                for each in workers
                if each.has_free_slot and num_running[each] < _MAX_PER_WORKER
            ]
        if workers:
            self._start(computation, min(workers, key=lambda worker: worker.load))
        else:
            self.unplaced[computation] = now + _RETRY_PERIOD_S

    def _start(self, computation: Computation, worker: Worker) -> None:
        del self.unplaced[computation]
        computation.worker = worker
        computation.epoch = self._assignments.new_epoch()
        computation.origin = worker.origin
        computation.num_attempts += 1
        self.running[computation.epoch] = computation
        self._outbox.send(worker, m.Run(computation.epoch, computation.record.snapshot()))

    def _start_over(self, computation: Computation) -> None:
        self._take_back(computation)
        computation.started = None
        computation.scores = {}
        if computation.num_attempts < _MAX_ATTEMPTS:
            self.unplaced[computation] = self._fleet.now + _RETRY_PERIOD_S
        else:
            computation.has_ended = True

    def _take_back(self, computation: Computation) -> None:
        if computation.epoch is not None and computation.worker:
            del self.running[computation.epoch]
            self._outbox.send(computation.worker, m.Cancel(computation.epoch))
            computation.epoch = None
