"""One model with its workers. A router has a pool for each of its models."""

from dataclasses import dataclass

from kvbaton_router.dispatcher import Dispatcher
from kvbaton_router.served import ServedModel
from kvbaton_router.supervision.clock import FleetClock
from kvbaton_router.supervision.supervisor import Supervisor
from kvbaton_router.telemetry.observer import Observer
from kvbaton_router.text.checker import GrammarChecker


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelPool:
    """Pools share no worker, queue or cache, so one model's trouble holds up no other's requests.

    Any thread may use `model`, and only the event loop the rest.
    """

    model: ServedModel
    supervisor: Supervisor
    clock: FleetClock
    dispatcher: Dispatcher
    checker: GrammarChecker
    observer: Observer

    def worker_max_lens(self) -> tuple[int, ...]:
        """The lengths up to which ready workers take sequences."""
        return tuple(self.supervisor.fleet.limits)
