"""The connected workers, the stays on them, and the messages waiting to go to them."""

import itertools
from collections import Counter

from msgspec.structs import replace

from kvbaton.protocol import messages as m
from kvbaton.protocol.record import Record
from kvbaton_router.supervision.breakers import Breakers
from kvbaton_router.supervision.prefixes import PrefixIndex
from kvbaton_router.supervision.state import Change, Counters, Event, Sequence, Stay, Worker

_SAMPLE = 8


def snapshot(record: Record) -> Record:
    """A message is sent later than it is made, and by then the record may have grown."""
    return replace(record, tokens=list(record.tokens))


class Fleet:
    def __init__(self, counters: Counters) -> None:
        self.workers: dict[str, Worker] = {}
        self.now = 0.0  # of the supervisor's latest poll
        self.prefixes = PrefixIndex()
        self.breakers = Breakers(counters)
        self.limits: Counter[int] = Counter()  # ready workers, by the longest sequence they take
        self._ready: dict[bool, list[Worker]] = {True: [], False: []}  # by `prefills`
        self._draws = itertools.count()
        self._with_messages: dict[Worker, None] = {}
        self._epochs = itertools.count()
        self._events: list[Event] = []

    def add(self, worker: Worker) -> None:
        self.workers[worker.hello.id] = worker
        self._note(worker, +1)

    def remove(self, worker_id: str) -> Worker:
        self._note(worker := self.workers.pop(worker_id), -1)
        self.prefixes.update(worker, [], list(worker.marks))
        self.breakers.forget(worker_id)
        self._with_messages.pop(worker, None)
        return worker

    def set_status(self, worker: Worker, status: m.Status) -> None:
        if changed := status.state is not worker.status.state:
            self._note(worker, -1)
        worker.status = status
        if changed:
            self._note(worker, +1)

    def accepts_more(self) -> bool:
        return any(worker.accepts_more for ready in self._ready.values() for worker in ready)

    def has_worker_for(self, seq: Sequence) -> bool:
        return any(worker.fits(seq) for worker in self.workers.values())

    def has_features(self, needs: tuple[str, ...]) -> bool:
        return any(worker.ready and worker.has(needs) for worker in self.workers.values())

    def num_slots(self) -> int:
        """Counts those of the ready workers that streams run on."""
        workers = self._ready[False] or self._ready[True]
        return sum(worker.hello.max_running for worker in workers)

    def is_small(self) -> bool:
        """Whether a sample has every ready worker."""
        return all(len(ready) <= _SAMPLE for ready in self._ready.values())

    def sample(self) -> list[Worker]:
        """A few ready workers of each role, and other ones the next time."""
        sample: list[Worker] = []
        for ready in self._ready.values():
            sample += (
                ready if len(ready) <= _SAMPLE else [self._draw(ready) for _ in range(_SAMPLE)]
            )
        return sample

    def _draw(self, workers: list[Worker]) -> Worker:
        # Steps of the golden ratio cover any number of workers evenly, and replay in the simulator.
        return workers[int(next(self._draws) * 0.6180339887498949 % 1 * len(workers))]

    def _note(self, worker: Worker, change: int) -> None:
        if worker.ready:
            ready = self._ready[worker.prefills]
            ready.append(worker) if change > 0 else ready.remove(worker)
            self.limits += Counter({worker.hello.max_len: change})

    def open(self, worker: Worker, seq: Sequence) -> Stay:
        stay = Stay(next(self._epochs), worker, seq)
        worker.stays[stay.epoch] = stay
        return stay

    def close(self, stay: Stay) -> None:
        """For a stay that its worker has ended already."""
        self.queue_tokens(stay, 0)
        stay.worker.start_queue.discard(stay.epoch)
        del stay.worker.stays[stay.epoch]

    def cancel(self, stay: Stay) -> None:
        self.close(stay)
        self.send(stay.worker, m.Cancel(stay.epoch))

    def queue_tokens(self, stay: Stay, tokens: int) -> None:
        stay.worker.queued_tokens += tokens - stay.queued_tokens
        stay.queued_tokens = tokens

    def send(self, worker: Worker, message: m.ToWorker) -> None:
        if self.workers.get(worker.hello.id) is worker:
            worker.send_queue.put(message)
            self._with_messages[worker] = None

    def on_drained(self, worker: Worker) -> None:
        worker.send_queue.on_drained()
        self._with_messages[worker] = None

    def tell(self, change: Change, stay: Stay) -> None:
        self._events.append(Event(change, stay.sequence, stay.worker.hello))

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def take_messages(self) -> dict[str, list[m.ToWorker]]:
        workers, self._with_messages = self._with_messages, {}
        taken = {worker.hello.id: worker.send_queue.take() for worker in workers}
        return {worker_id: messages for worker_id, messages in taken.items() if messages}
