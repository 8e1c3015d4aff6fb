"""Clients that resume their streams on any router, and the faults that make them do so."""

from kvbaton.protocol import messages as m
from kvbaton_router.supervision.placement import Placement
from tests.sim import invariants

RECALLED = "a resumed stream went on from kept tokens and cached KV"
REGENERATED = "a resumed stream had to generate delivered tokens again"
ALREADY_OVER = "a resumed stream had finished before"
RESUMED_TWICE = "a stream was resumed twice"
UNANSWERED = "a recall passed its deadline"
RARE_EVENTS = {RECALLED, REGENERATED, ALREADY_OVER, RESUMED_TWICE, UNANSWERED}


class Client:
    """It has only what a cursor holds: for each choice, a count of tokens and a fingerprint.

    It reads at its own pace, so what it had not yet read is lost with its router.
    """

    def __init__(self, world, stream_id, prompt, n, sampling):
        self.received = [[] for _ in range(n)]
        self.sequences = []  # on its present router
        self.is_done = False
        # Without logprobs, it can also be sent the kept tokens that it has not had.
        self.wants_logprobs = sampling["prompt_logprobs"] or world.random.random() < 0.5
        self._world, self._stream_id = world, stream_id
        self._prompt, self._sampling = prompt, sampling
        self._fingerprints = [None] * n
        self._router = self._recall = None
        self._num_attempts = 0
        self._arrived_at = world.now
        self._turn()

    def break_connection(self):
        """The router notices at once, or only after the client has resumed elsewhere."""
        if self._router and not self.is_done:
            self._world.after(self._world.random.choice([0, 0, 1]), self._leave())

    def _leave(self):
        router, sequences, recall = self._router, self.sequences, self._recall
        self._router, self.sequences, self._recall = None, [], None
        router.left.update(sequences)

        def notice():
            for seq in sequences:
                router.cancel(seq)
            billed = m.Billed(self._stream_id, len(self._prompt))
            router.act(router.supervisor.recalls.report_billed, billed, sequences)
            if recall:
                router.act(router.supervisor.recalls.close, recall)

        return notice

    def _turn(self):
        if self._router and not self._router.alive:
            self._leave()
        if not self._router:
            self._connect()
        elif not self.sequences:
            if self._recall in self._router.answered:
                self._submit()
        else:
            self._read()
        if not self.is_done:
            self._world.after(self._world.random.choice([0.005, 0.02, 0.1]), self._turn)

    def _connect(self):
        routers = [router for router in self._world.routers if router.alive]
        if not routers:
            return
        self._router = router = self._world.random.choice(routers)
        self._num_attempts += 1
        if self._num_attempts == 3:
            self._world.note(RESUMED_TWICE)
        if any(self.received):
            self._recall = router.supervisor.recalls.open(self._stream_id, router.clock)
            router.act()
        else:
            self._submit()

    def _submit(self):
        router, siblings = self._router, []
        if self._recall and router.clock >= self._recall.deadline:
            self._world.note(UNANSWERED)
        for index, received in enumerate(self.received):
            seq = router.submit(
                self._prompt,
                siblings=siblings,
                choice=index,
                stream=(self._stream_id, index),
                arrived_at=self._arrived_at,
                **self._sampling,
            )
            if received:
                self._restore(seq, index)
        self.sequences = siblings

    def _restore(self, seq, index):
        num_received = len(self.received[index])
        limit = num_received if self.wants_logprobs else seq.record.sampling.max_tokens
        earlier = self._recall.earlier_output(
            index,
            self._fingerprints[index],
            cached_tokens=0,
            prompt_len=len(self._prompt),
            limit=0 if self._sampling["prompt_logprobs"] else limit,
        )
        self._router.supervisor.restore(seq, earlier)
        if seq.record.finish_reason():
            self._world.note(ALREADY_OVER)
        elif len(earlier.tokens) < num_received:
            self._world.note(REGENERATED)

    def _read(self):
        for index, (seq, received) in enumerate(zip(self.sequences, self.received, strict=True)):
            output = invariants.output(seq)
            received += output[len(received) : len(received) + self._world.random.randint(1, 8)]
            if received:
                self._fingerprints[index] = self._fingerprints[index] or seq.fingerprint
            if seq.num_restored and seq.max_cached_tokens > seq.record.prompt_len:
                self._world.note(RECALLED)
        pairs = zip(self.sequences, self.received, strict=True)
        if all(_has_ended(seq) and len(received) >= len(seq.output) for seq, received in pairs):
            self.is_done = True
            if self._recall:
                self._router.act(self._router.supervisor.recalls.close, self._recall)


def _has_ended(seq):
    return seq.failure or seq.record.finish_reason()


class RouterFaults:
    """Every router that dies is replaced."""

    def __init__(self, world, clients, start_router):
        self._world, self._random, self._clients = world, world.random, clients
        self._start_router = start_router

    def plan(self, span_s):
        world, choose = self._world, self._random
        kinds = [self.kill_router] * 2 + [self.lose_host, self.break_connection]
        for _ in range(choose.randint(1, 4)):
            world.after(choose.uniform(0, span_s), choose.choice(kinds))
        if choose.random() < 0.5:
            kind = choose.choice([m.Lease, m.Receive, m.Cut, m.Commit, m.Resume, m.Recall])
            fault = choose.choice([self.kill_router, self.lose_host])
            world.ambush(lambda message: isinstance(message, kind), fault, span_s)

    def break_connection(self):
        if self._clients:
            self._random.choice(self._clients).break_connection()

    def kill_router(self, _worker=None, *, silently=None):
        """If it goes silently, the workers run its sequences on until they give it up."""
        routers = [router for router in self._world.routers if router.alive]
        if not routers:
            return
        router = self._random.choice(routers)
        if self._random.random() < 0.3 if silently is None else silently:
            for link in router.links.values():
                link.partition()
        router.kill()
        placement = self._random.choice(list(Placement))
        self._world.after(self._random.uniform(0, 0.5), self._start_router, placement)

    def lose_host(self, worker=None):
        """A router and a worker go together, and the others may not hear of it."""
        worker = worker or self._random.choice(self._world.workers)
        is_silent = self._random.random() < 0.5
        self.kill_router(silently=is_silent)
        if is_silent:
            for link in worker.links.values():
                link.partition()
        worker.kill()
