"""Real engines and supervisors on virtual time, with simulated links, steps and reads."""

import heapq
import itertools
import random
from collections import Counter

from kvbaton.protocol.lifecycle import Role
from kvbaton.targets import Targets
from kvbaton_router.supervision.audits import auditor
from kvbaton_router.supervision.placement import Placement
from tests.sim import invariants
from tests.sim.links import Link
from tests.sim.nodes import SimRouter, SimWorker

TICK_S = 0.25


class World:
    def __init__(self, seed=0, *, jitter=0.0, spread=0.5, network=None, targets=None):
        self.random = random.Random(seed)
        self.now = 0.0
        self.jitter = jitter  # the chance that a message, step or read is very slow
        self.spread = spread  # of every duration, either way
        self.network = network  # None for links of unlimited speed
        self.targets = targets or Targets()  # of the routers
        self.read_s = lambda read: (0.002, 0.02)  # until a read has its data, and then to land
        self.workers = []
        self.routers = []
        self.rare_events = Counter()  # how often each has happened
        self.trace = []  # (worker, message), both ways, as they arrive
        self.hold_reads = False
        self.hang_reads = False  # the same, but `release_reads` does not end it
        self.fail_reads = False
        self.held_reads = []
        self.ambushes = []  # that have yet to be sprung
        self._events = []
        self._order = itertools.count()
        self.after(TICK_S, self._tick)

    def add_worker(self, role=Role.MIXED, **options):
        worker = SimWorker(self, Role(role), f"{role}-{len(self.workers)}", **options)
        self.workers.append(worker)
        for router in self.routers:
            Link(self, router, worker)
        return worker

    def add_router(
        self, placement=Placement.SPLIT, worker_timeout_s=120, on_actions=None, **options
    ):
        router = SimRouter(self, placement, worker_timeout_s, on_actions, **options)
        self.routers.append(router)
        for worker in self.workers:
            Link(self, router, worker)
        return router

    def after(self, delay_s, action, *arguments):
        heapq.heappush(self._events, (self.now + delay_s, next(self._order), action, arguments))

    def duration(self, usual_s):
        slow = self.jitter and self.random.random() < self.jitter
        return (
            usual_s * self.random.uniform(1 - self.spread, 1 + self.spread) * (100 if slow else 1)
        )

    def note(self, rare_event):
        self.rare_events[rare_event] += 1

    def ambush(self, is_wanted, action, for_s):
        """Calls `action` with the worker of the first wanted message to arrive within that time."""
        self.ambushes.append((is_wanted, action, self.now + for_s))

    def record(self, worker, message):
        self.trace.append((worker, message))
        for ambush in list(self.ambushes):
            is_wanted, action, ends_at = ambush
            if self.now > ends_at:
                self.ambushes.remove(ambush)
            elif is_wanted(message):
                self.ambushes.remove(ambush)
                self.after(0, action, worker)

    def release_reads(self):
        self.hold_reads = False
        while self.held_reads:
            self.after(0, self.held_reads.pop())  # last first

    def run_until(self, condition, within_s=600):
        deadline = self.now + within_s
        while not condition():
            self.now, _, action, arguments = heapq.heappop(self._events)
            assert self.now <= deadline, "nothing more happens"
            action(*arguments)

    def run_for(self, duration_s):
        over = []
        self.after(duration_s, over.append, True)
        self.run_until(lambda: over, duration_s)

    def connect(self):
        """Runs until every router knows every worker that is alive."""
        alive = {worker.name for worker in self.workers if worker.alive}
        self.run_until(lambda: all(alive <= set(r.supervisor.fleet.workers) for r in self.routers))

    def finish(self, within_s=600, clean_within_s=0.2):
        """Runs until every sequence and audit has ended, then checks that nothing is held."""
        self.run_until(
            lambda: not any(r.alive and r.supervisor.sequences for r in self.routers), within_s
        )
        self.run_until(
            lambda: not any(r.alive and r.supervisor.auditor.open for r in self.routers),
            within_s=2 * auditor.TIMEOUT_S,
        )
        self.assert_clean(clean_within_s)

    def assert_clean(self, within_s=0.2):
        """By default that is too soon for any deadline to have helped."""
        deadline = self.now + within_s
        self.run_until(lambda: not invariants.held(self) or self._events[0][0] > deadline)
        assert not invariants.held(self)

    def total(self, counter):
        nodes = [w.engine for w in self.workers] + [r.supervisor for r in self.routers]
        return sum(getattr(node.counters, counter, 0) for node in nodes)

    def fetched(self, tier):
        return sum(worker.engine.fetched_tokens[tier] for worker in self.workers)

    def seen(self, kind, **fields):
        return [
            message
            for _, message in self.trace
            if isinstance(message, kind)
            and all(getattr(message, k) == v for k, v in fields.items())
        ]

    def _tick(self):
        for node in (*self.workers, *self.routers):
            if not node.frozen:
                node.act()
        self.after(TICK_S, self._tick)
