"""Collects a supervisor's messages and events until its next poll."""

from kvbaton.protocol import messages as m
from kvbaton_router.supervision.events import Change, Event
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.state import Assignment, Worker


class Outbox:
    """Passes each message through its worker's SendQueue, and drops those for a lost worker.

    A message is encoded later than it is made, so it must share nothing that can change.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._with_messages: dict[Worker, None] = {}  # a set that keeps its order
        self._events: list[Event] = []

    def send(self, worker: Worker, message: m.ToWorker) -> None:
        worker.send_queue.put(message)
        self._with_messages[worker] = None

    def on_flushed(self, worker: Worker) -> None:
        worker.send_queue.on_flushed()
        self._with_messages[worker] = None

    def report(self, change: Change, assignment: Assignment, took_s: float = 0.0) -> None:
        seq = assignment.sequence
        worker = assignment.worker.hello
        self._events.append(Event(change, seq, worker, seq.num_generated_here, took_s))

    def take_messages(self) -> dict[str, list[m.ToWorker]]:
        """Returns the messages that may be sent now, by worker id."""
        workers, self._with_messages = self._with_messages, {}
        by_worker = {}
        for worker in workers:
            messages = worker.send_queue.take()
            if messages and self._fleet.is_connected(worker):
                by_worker[worker.hello.id] = messages
        return by_worker

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events
