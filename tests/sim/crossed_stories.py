"""Stories with all features at once, in which audits also find faults and workers lose their KV."""

import random
from collections import defaultdict
from typing import NamedTuple

from kvbaton.protocol import fetch_messages as f
from kvbaton.protocol import messages as m
from kvbaton.protocol.prefix_query import Tier
from kvbaton_router.supervision.audits.investigation import Result
from kvbaton_router.supervision.audits.trail import Scores
from kvbaton_router.supervision.state import Sequence
from tests.sim import invariants
from tests.sim.cache_stories import CacheStory
from tests.sim.chaos import Traits
from tests.sim.devices import FATAL, adapter

# Each of these counts what a feature did in a story, and not that it was switched on.
FEATURES = {
    "windows": lambda world: world.rare_events[invariants.WINDOW_MOVED],
    "recurrent state": lambda world: world.rare_events[invariants.CHECKPOINT_HIT],
    "adapters": lambda world: world.total("adapter_loads"),
    "priorities": lambda world: _served_several(world, lambda seq: seq.record.priority),
    "tenants": lambda world: _served_several(world, lambda seq: seq.record.tenant),
    "two models": lambda world: _served_several(world, lambda seq: seq.fingerprint),
    "handoffs": lambda world: world.total("kv_transfers"),
    "peer fetches": lambda world: world.fetched(Tier.PEER),
    "tiers": lambda world: world.fetched(Tier.DISK) + world.fetched(Tier.HOST),
    "audits": lambda world: len(_audited(world, Result.MATCH)),
    "distrust": lambda world: sum(each.engine.status().cache_generation for each in world.workers),
    "resumed streams": lambda world: world.total("restored_tokens"),
}
ALL_FEATURES = "all features in one story"
RESUMED_AND_AUDITED = "a resumed sequence with an adapter passed its audit"
RESUMED_FROM_AFAR = "a resumed sequence with an adapter began from a peer's or a tier's state"
EXAMINED = "an audit examined a worker's own cache"
LEFT_FOR_FAULTS = "a worker left for its faults"
RARE_EVENTS = {
    *FEATURES,
    ALL_FEATURES,
    RESUMED_AND_AUDITED,
    RESUMED_FROM_AFAR,
    EXAMINED,
    LEFT_FOR_FAULTS,
}


def run_crossed_seed(seed):
    try:
        return CrossedStory(seed).run()
    except Exception as error:
        raise AssertionError(f"replay with: python -m tests.sim --crossed --seed {seed}") from error


class CrossedStory(CacheStory):
    """Now and then an audit is given one wrong logprob, of the request or of a later computation.

    The KV stays right, so every stream must still be exact while workers drop their caches or
    leave. An audit may find a mismatch only there, and may prove only that worker to be at fault.
    """

    fleets = (
        ["prefill", "decode", "decode"],
        ["prefill", "prefill", "decode", "decode"],
        ["prefill", "prefill", "decode", "mixed", "mixed"],
        ["mixed", "mixed", "mixed"],
    )
    spans_s = (0.5, 2, 4)  # so that later prompts find the KV of earlier ones
    two_models_chance = 0.5

    def __init__(self, seed):
        choose = random.Random(f"traits {seed}")
        has_windows, has_state = choose.random() < 0.8, choose.random() < 0.7
        self.is_crowded = seed % 4 == 0  # it leaves out no feature, and has time for each to act
        if self.is_crowded:
            has_windows = has_state = True
            self.two_models_chance = 1
            self.all_windows = [(None, 17), (None, 5, 5)]
            self.fleets = [["prefill", "prefill", "decode", "decode", "mixed", "mixed"]]
            self.spans_s = [4]
        traits = Traits(has_windows, has_state, has_tenants=True, has_resumption=True)
        super().__init__(seed, traits)
        self.stems = self.stems[: choose.choice([1, 1, 2])]
        self.disk.capacity = choose.choice([30, 300, 300])
        self.culprits = defaultdict(set)  # the ids of the workers that erred, by audited sequence

    def choose_smallest_pool(self):
        return self.random.choice([10, 13, 30, 30])

    def worker_options(self):
        options = super().worker_options()
        return options | {"tier": options["tier"] or self.random.choice([None, self.disk])}

    def router_options(self):
        return {"audit_rate": self.random.choice([0.5, 1, 1])}

    def choose_prompt(self, limit):
        prompt = super().choose_prompt(limit)
        if self.random.random() < 0.003:
            prompt[self.random.randrange(len(prompt))] = FATAL
        return prompt

    def flow_and_adapter(self, prompt):
        """Most prompts with one start have one adapter, or they would seldom be hits."""
        chosen = super().flow_and_adapter(prompt)
        if chosen["adapter"] and self.random.random() < 0.8:
            chosen["adapter"] = adapter(1) if prompt[0] % 2 else adapter(2, 32)
        return chosen

    def plan_faults(self, span_s):
        world, choose = self.world, self.random
        super().plan_faults(span_s)
        if self.is_crowded:
            for _ in range(8):
                world.after(choose.uniform(0, span_s), self.submit)
            world.after(span_s / 2, self.falsify_a_logprob, world.now + span_s + 5)
        for _ in range(choose.choice([0, 1, 1, 2, 4])):
            world.after(choose.uniform(0, span_s), self.falsify_a_logprob, world.now + span_s + 5)
        if choose.random() < 0.7:
            world.ambush(lambda each: isinstance(each, m.Distrust), self.err_again, span_s + 5)
        for _ in range(choose.choice([1, 2])):
            world.after(choose.uniform(0, span_s), self.kill_router_in_mid_stream, span_s + 5)
        if choose.random() < 0.3:
            fault = choose.choice([self.faults.kill, self.faults.drain, self.faults.reset_link])
            world.ambush(lambda each: isinstance(each, m.Distrust), lambda _: fault(), span_s + 5)
        if choose.random() < 0.3:
            kind = choose.choice([f.PrefixWanted, f.ReadPrefix, f.CheckLease, f.PrefixOffer])
            fault = choose.choice([self.router_faults.kill_router, self.router_faults.lose_host])
            world.ambush(lambda each: isinstance(each, kind), fault, span_s)

    def kill_router_in_mid_stream(self, deadline):
        reading = (client for client in self.clients if not client.is_done)
        if any(len(received) > 2 for client in reading for received in client.received):
            self.router_faults.kill_router()
        elif self.world.now < deadline:
            self.world.after(0.02, self.kill_router_in_mid_stream, deadline)

    def err_again(self, _worker):
        """A worker that is at fault a second time must leave."""
        if not all(client.is_done for client in self.clients):
            self.submit()
            self.submit()
        self.falsify_a_logprob(self.world.now + 3, among=set().union(*self.culprits.values()))

    def falsify_a_logprob(self, deadline, among=()):
        """Waits until a router has one to compare, and longer for one whose KV has travelled."""
        choose = self.random
        logprobs = list(_logprobs_to_compare(self.faults.some(self.world.routers).supervisor))
        if among:
            logprobs = [each for each in logprobs if each.worker_id in among]
        elif choose.random() < 0.95:
            logprobs = [each for each in logprobs if each.sequence.trail.legs[-1].origins]
        if logprobs:
            logprob = choose.choice(logprobs)
            logprob.scores[logprob.position] -= choose.uniform(1, 2)
            self.culprits[logprob.sequence].add(logprob.worker_id)
        elif self.world.now < deadline:
            self.world.after(0.02, self.falsify_a_logprob, deadline, among)

    def check_audit(self, seq, finding):
        if seq not in self.culprits:
            super().check_audit(seq, finding)
        elif finding.is_proven:
            named = {suspect.id for suspect in finding.suspects}
            assert named <= self.culprits[seq], f"an audit blamed a sound worker: {finding}"

    def rare_events(self):
        world, counts = self.world, super().rare_events()
        features = {name: count(world) for name, count in FEATURES.items()}
        counts.update(features)
        counts[ALL_FEATURES] = int(all(features.values()))
        resumed = [seq for seq in _served(world) if seq.num_restored and seq.record.adapter]
        counts[RESUMED_AND_AUDITED] = len(_audited(world, Result.MATCH).intersection(resumed))
        if self.has_state:
            counts[RESUMED_FROM_AFAR] = len(list(filter(_has_fetched, resumed)))
        records = [run.record for run in world.seen(m.Run)]
        counts[EXAMINED] = len(list(filter(_is_examination, records)))
        counts[LEFT_FOR_FAULTS] = len([w for w in world.workers if w.engine.num_audit_faults > 1])
        return +counts


class _Logprob(NamedTuple):
    sequence: Sequence
    scores: Scores  # that hold it
    position: int
    worker_id: str  # of the one that computed it


def _logprobs_to_compare(supervisor):
    """Yields the latest of each audited sequence, and of each computation that uses no cache."""
    for seq in supervisor.sequences:
        if seq.trail and seq.trail.scores:
            position = max(seq.trail.scores)
            sampler = seq.trail.legs_up_to(position)[-1].worker
            yield _Logprob(seq, seq.trail.scores, position, sampler.id)
    for audit in supervisor.auditor.open:
        for computation in audit.awaited:
            scores, may_choose_worker = computation.scores, computation.rank is not None
            if may_choose_worker and scores and not computation.has_ended:
                yield _Logprob(audit.sequence, scores, max(scores), computation.worker.hello.id)


def _served(world):
    return [seq for router in world.routers for seq in router.submitted if seq.num_generated_here]


def _served_several(world, key):
    return int(len(set(map(key, _served(world)))) > 1)


def _audited(world, result):
    audits = (audit for router in world.routers for audit in router.audits)
    return {seq for seq, finding in audits if finding.result is result}


def _has_fetched(seq):
    legs = seq.trail.legs if seq.trail else ()
    return any(count for leg in legs if leg.started for _, count in leg.started.fetched)


def _is_examination(record):
    _, tie_breaker = record.age
    return tie_breaker.endswith("-audit") and not record.is_audit
