"""One seed, one random story: a fleet, requests and faults. `python -m tests.sim` runs many."""

from collections import Counter
from typing import NamedTuple

from kvbaton.protocol import messages as m
from kvbaton.protocol.cache_groups import blocks_to_finish
from kvbaton.protocol.features import FEATURES
from kvbaton.protocol.frames import Unreadable
from kvbaton.protocol.record import BLOCK_TOKENS
from kvbaton_router.supervision.placement import Placement
from tests.sim import invariants, resuming
from tests.sim.devices import (
    FATAL,
    REPETITIVE,
    adapter,
    cache_groups,
    plain_device,
    plain_prompt_logprobs,
    plain_run,
    plain_slot,
)
from tests.sim.faults import Faults
from tests.sim.links import GARBLED, Network
from tests.sim.liveness import Liveness
from tests.sim.world import World

FLEETS = [
    ["prefill", "decode"],
    ["prefill", "decode", "decode"],
    ["prefill", "prefill", "decode"],
    ["prefill", "decode", "mixed"],
    ["mixed", "mixed"],
    ["mixed"],
]
# Each cache group's window, for the models of every fourth story. The others have one full group.
WINDOWS = [(None, 17), (None, 5, 5), (None, None, 16, 33), (5, 20), (17,), (17,)]
COUNTERS = (
    "preemptions",
    "handoffs",
    "migrations",
    "failovers",
    "prefix_cache_hit_tokens",
    "accepted_draft_tokens",
    "adapter_loads",
)
MESSAGES = {
    "a lease ended with the KV kept": (m.Revoked, {"kv_kept": True}),
    "a lease was revoked by preemption": (m.Revoked, {"kv_kept": False}),
    "a sequence stayed for lack of a destination": (m.Keep, {}),
    "a read failed or timed out": (m.FetchFailed, {}),
    "a destination recomputed": (m.Resume, {"commit": False}),
    "a full worker refused a sequence": (m.Refused, {}),
    "a suspect ran isolated": (m.Run, {"alone": True}),
    "a message could not be read": (Unreadable, {}),
}
MOVED_BEFORE_LOGPROBS = "a prompt moved before it had all its logprobs"
DECODED_ON_PREFILL = "a prefill worker kept a sequence to decode it"
RARE_EVENTS = {
    invariants.WINDOW_MOVED,
    invariants.WINDOW_RECEIVED,
    *invariants.STATE_EVENTS,
    DECODED_ON_PREFILL,
    MOVED_BEFORE_LOGPROBS,
    *resuming.RARE_EVENTS,
    *COUNTERS,
    *MESSAGES,
    "a request crashed a worker",
    "a crashing request was failed",
    "a complete read was not committed",
    "an abandoned read landed",
    "a worker drained and stopped",
    "a record waited for its link",
    "a worker held back for a slow router",
    "a running sequence was suspended",
    "a breaker opened",
    "an adapter's router was lost during its load",
    "a request passed a pair whose reads hang",
}
_SHORTEST_READ_DEADLINE_S, _LONGEST_READ_DEADLINE_S = 0.3, 3


def has_windows(seed):
    return seed % 4 == 3


def has_state(seed):
    """Its model has recurrent layers, and in some stories windows too."""
    return seed % 7 == 5


def has_tenants(seed):
    """Such a story has priorities and adapters too."""
    return seed % 5 >= 3


def has_resumption(seed):
    """Its routers die too, and its clients resume their streams."""
    return seed % 3 == 0


def run_seed(seed):
    """Returns how often each of the RARE_EVENTS happened, leaving out those that did not."""
    try:
        return Story(seed).run()
    except Exception as error:
        raise AssertionError(f"replay with: python -m tests.sim --seed {seed}") from error


class Traits(NamedTuple):
    """The features that a story has from its start. The functions above say what each means."""

    has_windows: bool
    has_state: bool
    has_tenants: bool
    has_resumption: bool

    @classmethod
    def of(cls, seed):
        return cls(has_windows(seed), has_state(seed), has_tenants(seed), has_resumption(seed))


class Story:
    max_len = 100
    fleets = FLEETS
    all_windows = WINDOWS
    spans_s = (0.05, 0.05, 0.5, 2)  # within which the requests arrive
    two_models_chance = 0.1

    def __init__(self, seed, traits=None):
        traits = traits or Traits.of(seed)
        self.world = world = World(seed)
        self.random = choose = world.random
        world.jitter = choose.choice([0, 0.01, 0.05])
        if choose.random() < 0.1:
            world.network = Network(bytes_per_s=choose.choice([30_000, 300_000]))
        self.smallest_pool = choose.choice([3, 4, 6, 8, 16])
        self.stems = [[choose.randrange(FATAL) for _ in range(100)] for _ in range(2)]
        self.two_models = choose.random() < self.two_models_chance
        self.has_released_workers = choose.random() < 0.1
        self.windows = (None,)
        if traits.has_windows:
            self.windows = choose.choice(self.all_windows)
            self.smallest_pool = choose.choice([4, 7, 7])
            self.has_released_workers = len(self.windows) == 1 and choose.random() < 0.5
        self.has_state = traits.has_state
        if self.has_state:
            self.windows = self.windows if None in self.windows else (None,)
            self.smallest_pool = choose.choice([5, 7, 7])
            self.has_released_workers = False
        self.smallest_pool = self.choose_smallest_pool()
        self.has_tenants = traits.has_tenants
        self.clients = [] if traits.has_resumption else None
        self.faults = Faults(world, self.smallest_pool)
        self.router_faults = resuming.RouterFaults(world, self.clients, self.start_router)
        for role in choose.choice(self.fleets):
            self.start_worker(role, choose.randrange(2) if self.two_models else 0)
        for _ in range(choose.choice([1, 1, 2])):
            self.start_router(choose.choice([Placement.SPLIT] * 2 + [Placement.ADAPTIVE]))
        Liveness(world, lambda seq: expected_failure(seq) is None)

    def choose_smallest_pool(self):
        return self.smallest_pool

    def worker_options(self):
        return {}

    def router_options(self):
        return {}

    def run(self):
        world, choose = self.world, self.random
        span_s = choose.choice(self.spans_s)
        for _ in range(choose.randint(2, 7)):
            world.after(choose.uniform(0, span_s), self.submit)
        if world.network:
            world.after(choose.uniform(0, span_s), self.submit_bulky)
        self.plan_faults(span_s + 0.5)
        # With these, a probe of a breaker has to cut its source, and so stalls a request.
        probes_stall = self.has_released_workers or None not in self.windows
        world.hang_reads = choose.random() < 0.06 and not probes_stall and self.clients is None
        world.run_for(span_s + 0.5)
        world.run_until(lambda: all(client.is_done for client in self.clients or ()))
        if world.hang_reads:
            self.outlive_hanging_reads()
        world.finish(clean_within_s=30)
        for router in world.routers:
            for seq in router.submitted:
                was_left = seq in self.faults.cancelled or seq in router.left
                self.check(seq, complete=router.alive and not was_left)
        for client in self.clients or ():
            self.check_client(client)
        return self.rare_events()

    def plan_faults(self, span_s):
        world, choose, faults = self.world, self.random, self.faults
        kinds = [faults.cancel, faults.slow_client, faults.kill_router, faults.freeze]
        kinds += [faults.kill] * 2 + [faults.drain] * 3 + [faults.wave, faults.worst_wave]
        kinds += [faults.reset_link, faults.flaky_relay, faults.partition]
        kinds += [faults.unknown_message, faults.hold_reads]
        if self.clients is not None:
            kinds = [kind for kind in kinds if kind not in (faults.cancel, faults.kill_router)]
            self.router_faults.plan(span_s)
        for _ in range(choose.choice([0, 1, 2, 3, 5])):
            world.after(choose.uniform(0, span_s), choose.choice(kinds))
        if choose.random() < 0.3:  # chance alone seldom lands between two steps of a handoff
            kind = choose.choice([m.Lease, m.Receive, m.Fetched, m.Cut, m.Commit, m.Resume])
            fault = choose.choice([faults.kill, faults.drain, faults.freeze])
            world.ambush(lambda message: isinstance(message, kind), fault, span_s)
        if choose.random() < 0.15:
            world.ambush(
                lambda each: isinstance(each, m.Lease) and each.final, faults.squeeze, span_s
            )

    def outlive_hanging_reads(self):
        """Once all else has settled, a pair of workers may hold up one request, and no second."""
        world, router = self.world, self.world.routers[-1]
        world.run_until(lambda: not any(r.alive and r.supervisor.sequences for r in world.routers))
        world.jitter = 0
        world.run_for(20)
        failed_pairs = set()
        for number in range(4):
            seq = router.submit([number] * 5, max_tokens=6)
            world.run_until(lambda seq=seq: seq.output)
            first_at = world.now
            pair = seq.assignment and (seq.assignment.worker, _destination_of(seq))
            world.run_until(lambda seq=seq: not seq.num_tokens_left)
            if world.now - first_at >= _SHORTEST_READ_DEADLINE_S:
                assert pair not in failed_pairs, "hanging reads stall one request after another"
                failed_pairs.add(pair)
                world.run_for(_LONGEST_READ_DEADLINE_S)
            elif failed_pairs:
                world.note("a request passed a pair whose reads hang")
        world.hang_reads = False
        world.release_reads()

    def check(self, seq, complete):
        record, got = seq.record, invariants.output(seq)
        prompt = record.tokens[: record.prompt_len]
        if code := expected_failure(seq):
            assert not got
            assert not complete or seq.failure.code == code, seq.failure
            if complete and FATAL in prompt:
                self.world.note("a crashing request was failed")
            return
        device, expected = self.undisturbed(seq)
        expected[: seq.num_restored] = [(t, None, None) for t, *_ in expected[: seq.num_restored]]
        assert got == expected[: len(got)], "a stream changed"
        if any(seq in router.with_prompt_logprobs for router in self.world.routers):
            logprobs = invariants.prompt_logprobs(seq)
            wanted = plain_prompt_logprobs(device, prompt, record.sampling, plain_slot(record))
            if not got:  # it may have ended in the middle of its prefill
                wanted = wanted[: len(logprobs)]
            assert logprobs == wanted, "a prompt's logprobs changed"
        assert not seq.failure, f"a sound request failed: {seq.failure}"
        assert not complete or got == expected, "a stream was cut short"

    def check_client(self, client):
        for seq, received in zip(client.sequences, client.received, strict=True):
            if not expected_failure(seq):
                _, expected = self.undisturbed(seq)
                if not client.wants_logprobs:
                    received, expected = ([t for t, *_ in each] for each in (received, expected))
                assert received == expected, "a resumed stream changed"

    def undisturbed(self, seq):
        """Returns a device of its own, and the output that the sequence gives there."""
        record = seq.record
        weights = int(seq.fingerprint.weights) if seq.fingerprint else 0
        device = plain_device(record, weights, self.windows, state_blocks=int(self.has_state))
        prompt = record.tokens[: record.prompt_len]
        return device, plain_run(device, prompt, record.sampling, plain_slot(record))

    def rare_events(self):
        world = self.world
        counts = Counter(world.rare_events)
        submitted = [seq for router in world.routers for seq in router.submitted]
        counts[DECODED_ON_PREFILL] = len([seq for seq in submitted if seq.decodes_on_prefill])
        counts[MOVED_BEFORE_LOGPROBS] = len([r for r in world.seen(m.Resume) if r.unscored])
        counts["a breaker opened"] = world.total("transfer_breaker_trips")
        for name in COUNTERS:
            counts[name] = world.total(name)
        for name, (kind, fields) in MESSAGES.items():
            counts[name] = len(world.seen(kind, **fields))
        return Counter({name: count for name, count in counts.items() if count})

    # The fleet. Every worker that ends is replaced, so the promise always applies.

    def start_router(self, placement):
        self.world.add_router(placement, **self.router_options())

    def start_worker(self, role, weights):
        choose = self.random
        num_spare_blocks = choose.choice([0, 0, 3, 20])
        budget = choose.choice([3, 16, 17, 40, 200])
        # A state has another number of pages on a worker with other ranks.
        state_blocks = choose.choice([1, 2, 5]) if self.has_state else 0
        groups = cache_groups(self.windows, budget, state_blocks)
        self.world.add_worker(
            role,
            blocks=blocks_to_finish(groups, self.smallest_pool * BLOCK_TOKENS) + num_spare_blocks,
            budget=budget,
            windows=self.windows,
            state_blocks=state_blocks,
            weights=weights,
            fatal_token=FATAL,
            overlap=choose.random() < 0.8,
            speculative_tokens=choose.choice([0, 0, 5]),
            gap_s=choose.choice([0.02, 0.25]),
            max_sequences=choose.choice([2, 100, 100, 100]),
            max_running=choose.choice([1, 3, 100, 100]),
            features=choose.choice([FEATURES, ()]) if self.has_released_workers else FEATURES,
            lease_timeout_s=choose.choice([0.5, 5]),
            transfer_timeout_s=choose.choice([_SHORTEST_READ_DEADLINE_S, _LONGEST_READ_DEADLINE_S]),
            quarantine_timeout_s=choose.choice([1, 10]),
            on_exit=self.replace,
            max_adapters=choose.choice([1, 2, 3]) if self.has_tenants else 0,
            adapter_values=64 if self.has_tenants else 0,
            **self.worker_options(),
        )

    def replace(self, worker):
        if worker.engine.state == "stopped":
            self.world.note("a worker drained and stopped")
        weights = int(worker.hello.fingerprint.weights)
        self.world.after(self.random.uniform(0, 1), self.start_worker, worker.hello.role, weights)

    # Requests

    def choose_prompt(self, limit):
        choose = self.random
        length = choose.choice([1, 15, 16, 17, 32, 33, choose.randrange(1, limit - 1)])
        if any(self.windows) or self.has_state:  # most must pass a window or a checkpoint
            length = choose.choice([length, choose.randrange(33, limit - 1)])
        prompt = choose.choice(self.stems)[:length]
        if choose.random() < 0.5:
            prompt[choose.randrange(length)] = FATAL if choose.random() < 0.03 else 0
        return prompt

    def submit(self):
        choose, limit = self.random, min(self.smallest_pool * BLOCK_TOKENS, self.max_len)
        prompt = self.choose_prompt(limit)
        length = len(prompt)
        sampling = {
            "max_tokens": choose.randint(1, min(limit - length, choose.choice([2, 20, 50, 70]))),
            "stop_token_ids": frozenset([choose.randrange(FATAL)]),
            "min_tokens": choose.choice([0, 2]),
            "seed": choose.getrandbits(64),
            "temperature": choose.choice([0.0, 1.0, REPETITIVE]),
            "repetition_penalty": choose.choice([1.0, 1.2]),
            "grammar": choose.choice(["", "", "", "any"]),
            "prompt_logprobs": choose.random() < 0.2,
            "cache_salt": GARBLED if choose.random() < 0.02 else "",
        }
        if self.has_tenants:
            sampling |= self.flow_and_adapter(prompt)
        router, n = self.faults.some(self.world.routers), choose.choice([1, 1, 1, 3])
        if self.clients is None:
            router.submit_choices(prompt, n, **sampling)
        else:
            stream_id = str(len(self.clients))
            self.clients.append(resuming.Client(self.world, stream_id, prompt, n, sampling))

    def flow_and_adapter(self, prompt):
        choose = self.random
        tenant, weight = choose.choice([("a", 1), ("a", 1), ("b", 3), ("c", 0.5)])
        adapters = [None, adapter(1), adapter(2, 32), adapter(3, 48), adapter(4)]
        return {
            "tenant": tenant,
            "weight": weight,
            "priority": choose.choice([0, 0, 0, -1, 7]),
            "adapter": None if self.has_released_workers else choose.choice(adapters),
        }

    def submit_bulky(self):
        """Its records together are more than a link's buffer holds."""
        router, grammar = self.faults.some(self.world.routers), "x" * 4000
        router.submit_choices(self.stems[0][:9], 8, max_tokens=4, grammar=grammar)


def expected_failure(seq):
    """The code that a request which is not sound must end with."""
    if seq.record.cache_salt == GARBLED:
        return "worker_error"
    return "worker_crash" if FATAL in seq.record.tokens[: seq.record.prompt_len] else None


def _destination_of(seq):
    return seq.handoff and seq.handoff.destination and seq.handoff.destination.worker
