"""Stories in which prompts return, so that peers, tiers and audits meet every fault."""

from kvbaton.protocol import fetch_messages as f
from kvbaton.protocol.prefix_query import Tier
from kvbaton.protocol.record import BLOCK_TOKENS
from kvbaton_router.supervision.audits.investigation import Result
from tests.sim.chaos import Story
from tests.sim.devices import FATAL
from tests.sim.tiers import SimTier

MESSAGES = {
    "a lease on a prefix did not hold": (f.LeaseChecked, {"has_held": False}),
    "a fetcher gave up": (f.PrefixRead, {"ok": False}),
    "a draining worker offered its prefixes": (f.PrefixOffer, {}),
    "a copy became spare": (f.MarkCopy, {"is_spare": True}),
}
RARE_EVENTS = {
    *MESSAGES,
    *(f"tokens came from {tier}" for tier in Tier),
    "a window or a state was fetched",
    "an abandoned fetch landed",
    "a block was evicted during its save",
    "a load ended early",
    "an audit matched",
}
_MAX_LEN = 200


def run_cache_seed(seed):
    try:
        return CacheStory(seed).run()
    except Exception as error:
        raise AssertionError(f"replay with: python -m tests.sim --cache --seed {seed}") from error


class CacheStory(Story):
    """No KV is ever corrupted here, so an audit that finds a mismatch has raised a false alarm."""

    max_len = _MAX_LEN

    def __init__(self, seed, traits=None):
        self.disk = SimTier(capacity=[6, 30, 300][seed % 11 % 3], entry_s=[0.002, 0.03][seed % 2])
        super().__init__(seed, traits)
        self.stems = [self.random.choices(range(FATAL), k=_MAX_LEN) for _ in range(3)]

    def choose_smallest_pool(self):
        return self.random.choice([7, 10, 13, 30])

    def worker_options(self):
        tier = self.random.choice([None, None, self.disk, self.disk, SimTier(20, Tier.HOST)])
        return {"tier": tier, "context": self.smallest_pool * BLOCK_TOKENS}

    def router_options(self):
        return {"audit_rate": self.random.choice([0, 0.5, 1])}

    def choose_prompt(self, limit):
        choose = self.random
        earlier = [seq.record.tokens for each in self.world.routers for seq in each.submitted]
        turns = [tokens for tokens in earlier if 64 < len(tokens) < limit - 2]
        if turns and choose.random() < 0.4:
            return [*choose.choice(turns), 0]
        return choose.choice(self.stems)[: choose.randrange(65, limit - 1)]

    def plan_faults(self, span_s):
        world, choose = self.world, self.random
        for _ in range(choose.randint(3, 8)):
            world.after(choose.uniform(0, span_s), self.submit)
        super().plan_faults(span_s)
        faults = self.faults
        for _ in range(choose.choice([0, 1, 2])):
            kind = choose.choice([f.PrefixWanted, f.PrefixLease, f.ReadPrefix, f.CheckLease])
            fault = choose.choice([faults.kill, faults.drain, faults.freeze, faults.squeeze])
            world.ambush(lambda each, kind=kind: isinstance(each, kind), fault, span_s)
        if choose.random() < 0.3:
            world.ambush(lambda each: isinstance(each, f.PrefixLease), self.flush_holder, span_s)
        if choose.random() < 0.2:
            world.after(choose.uniform(0, span_s), setattr, self.disk, "is_down", True)
            world.after(span_s, setattr, self.disk, "is_down", False)
        if choose.random() < 0.2:
            world.after(choose.uniform(0, span_s), self.disk.entries.clear)

    def flush_holder(self, holder):
        """The leased blocks are reused before they are read."""
        self.world.hold_reads = True
        self.world.after(0.1, self.world.release_reads)
        pool = holder.engine.pool
        holder.act(lambda: [pool.discard(block) for block in list(pool.evictable)])

    def check_audit(self, seq, finding):
        assert finding.result is not Result.MISMATCH, f"an audit raised a false alarm: {finding}"

    def rare_events(self):
        world, counts = self.world, super().rare_events()
        audits = [audit for router in world.routers for audit in router.audits]
        for seq, finding in audits:
            self.check_audit(seq, finding)
        findings = [audit.finding for audit in audits]
        counts["an audit matched"] = len([each for each in findings if each.result is Result.MATCH])
        for tier in Tier:
            counts[f"tokens came from {tier}"] = world.fetched(tier)
        if self.has_state or any(self.windows):
            counts["a window or a state was fetched"] = world.fetched(Tier.PEER)
        for name, (kind, fields) in MESSAGES.items():
            counts[name] = len(world.seen(kind, **fields))
        return +counts
