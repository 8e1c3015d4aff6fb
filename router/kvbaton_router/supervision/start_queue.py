"""A router's view of one worker's queue, and the wait that a newcomer should expect there."""

from typing import NamedTuple

from kvbaton.protocol.record import Age, Flow, Record

# A burst, or a queue behind one long prompt, may all start in the next step. So neither a short
# wait nor a few starts say how fast it moves.
_MIN_STARTS = 8
_MAX_EXTRAPOLATION = 10  # times the longest wait so far


class _Entry(NamedTuple):
    age: Age
    queued_at: float
    num_starts_before: int


class StartQueue:
    """The sequences of one flow that this router has sent to a worker, and that have not started.

    The estimate goes by how fast the queue has really moved, so it holds whether the worker is
    short of compute, slots or blocks, and whatever other routers send it. It counts only the
    sequences that are older than the newcomer, which passes the others.
    """

    def __init__(self, now: float) -> None:
        self.busy_since = now
        self._entries: dict[int, _Entry] = {}  # by epoch, in the order in which they came
        self._num_starts = 0
        self._last_start_at = 0.0
        self._last_start_in_turn_at = 0.0  # of a sequence that had passed no other

    @property
    def num_waiting(self) -> int:
        return len(self._entries)

    def add(self, epoch: int, age: Age, now: float) -> None:
        self._entries[epoch] = _Entry(age, now, self._num_starts)

    def discard(self, epoch: int) -> None:
        self._entries.pop(epoch, None)

    def on_start(self, epoch: int, now: float) -> None:
        if epoch == next(iter(self._entries), None):
            self._last_start_in_turn_at = now
        if self._entries.pop(epoch, None):
            self._num_starts += 1
            self._last_start_at = now

    def expected_wait_s(self, record: Record, now: float, num_running: int) -> float:
        """Extrapolates from how many sequences have started while the first one ahead waited."""
        ahead = [entry for entry in self._entries.values() if entry.age < record.age]
        if not ahead:
            return 0.0
        head = ahead[0]
        standstill_s = now - max(head.queued_at, self._last_start_at)
        # Those that keep passing the head will pass the newcomer too, but only until its deadline.
        passed_for_s = now - max(head.queued_at, self._last_start_in_turn_at)
        least_wait_s = max(standstill_s, min(passed_for_s, record.max_delay_s))
        num_starts = self._num_starts - head.num_starts_before
        if num_starts < _MIN_STARTS:
            return least_wait_s
        # Decodes that began together end together, so each running one counts as a start to come.
        num_rounds = min(len(ahead) / max(num_starts, num_running), _MAX_EXTRAPOLATION)
        return max(least_wait_s, num_rounds * (now - head.queued_at))


class StartQueues:
    """One worker's StartQueue for each flow that has a sequence waiting there.

    Flows of one priority take turns, so a newcomer waits by its own flow's queue: the heaviest flow
    is the first to be refused. It also waits for as long as more urgent flows keep queueing.
    """

    def __init__(self) -> None:
        self._queues: dict[Flow, StartQueue] = {}

    def count(self, flow: Flow) -> int:
        queue = self._queues.get(flow)
        return queue.num_waiting if queue else 0

    def add(self, epoch: int, record: Record, now: float) -> None:
        self._queues.setdefault(record.flow, StartQueue(now)).add(epoch, record.age, now)

    def discard(self, epoch: int, flow: Flow) -> None:
        if queue := self._queues.get(flow):
            queue.discard(epoch)
            if not queue.num_waiting:
                del self._queues[flow]

    def on_start(self, epoch: int, flow: Flow, now: float) -> None:
        if queue := self._queues.get(flow):
            queue.on_start(epoch, now)
            self.discard(epoch, flow)

    def expected_wait_s(self, record: Record, now: float, num_running: int) -> float:
        waits_s = [0.0]
        for flow, queue in self._queues.items():
            if flow == record.flow:
                waits_s.append(queue.expected_wait_s(record, now, num_running))
            elif flow.priority < record.priority:
                waits_s.append(now - queue.busy_since)
        return max(waits_s)
