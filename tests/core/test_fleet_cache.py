"""Fetches from peers and tiers through the real engines and router, on virtual time."""

import pytest

from kvbaton.core.engine import Engine
from kvbaton.core.fleet_cache.donor import MAX_STAY_S, Donor
from kvbaton.core.fleet_cache.holder import Holder
from kvbaton.core.fleet_cache.prefetcher import Prefetcher
from kvbaton.core.fleet_cache.save_scheduler import SaveScheduler
from kvbaton.protocol import fetch_messages as f
from kvbaton.protocol import messages as m
from kvbaton.protocol.features import FEATURES, Feature
from kvbaton.protocol.prefix_query import Tier
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton_router.supervision.fleet_cache.fetch_rule import FetchRule, PrefillWork
from kvbaton_router.supervision.fleet_cache.offers import Offers
from kvbaton_router.supervision.placement import Placement
from tests.sim.catching import catches
from tests.sim.devices import adapter
from tests.sim.scenes import assert_exact, prompt, run, run_on, scene
from tests.sim.tiers import SimTier
from tests.sim.world import World

LONG = prompt(20 * B + 5)
MODELS = {
    "full": {},
    "windows": {"windows": (None, 33)},
    "only a window": {"windows": (33, 17)},
    "state": {"state_blocks": 3},
}


def fleet(*roles, **options):
    return scene(*roles, **{"blocks": 200, "budget": 128, "checkpoint_interval": 4 * B} | options)


def held_by_first(**options):
    world, router = fleet("mixed", "mixed", **options)
    holder, fetcher = world.workers
    run_on(world, router, holder, LONG)
    world.finish()
    return world, router, holder, fetcher


def computed(worker):
    return worker.engine.counters.computed_tokens


# Peers


@pytest.mark.parametrize("model", MODELS)
def test_a_peers_prefix_is_fetched_and_not_computed(model):
    world, router, holder, fetcher = held_by_first(**MODELS[model])
    computed_by_holder = computed(holder)
    seq = run_on(world, router, fetcher, LONG)
    world.finish()
    assert_exact(seq, **MODELS[model])
    num_hit = 16 * B if model == "state" else 20 * B
    assert world.fetched(Tier.PEER) == seq.cached_tokens == num_hit
    assert computed(fetcher) == len(LONG) - num_hit + 1
    assert computed(holder) == computed_by_holder


def test_prefill_reuses_the_reply_that_decode_generated():
    world, router = fleet("prefill", "decode")
    first = run(world, router, prompt(5 * B), max_tokens=10 * B)
    second = run(world, router, first.record.tokens + prompt(3 * B))
    assert_exact(second)
    assert second.cached_tokens == 14 * B
    assert world.workers[0].engine.fetched_tokens[Tier.PEER] == 9 * B


def test_the_parts_of_a_prefix_come_from_several_peers():
    world, router = fleet("mixed", "mixed", "mixed")
    head, tail, fetcher = world.workers
    run_on(world, router, head, LONG[: 8 * B + 1])
    world.finish()
    run_on(world, router, tail, LONG)
    world.finish()
    for block, entry in list(tail.engine.prefix_cache.entries.items()):
        if entry.origins and entry.num_hits:
            tail.act(tail.engine.pool.discard, block)
    world.run_for(0.1)
    seq = run_on(world, router, fetcher, LONG)
    world.finish()
    assert_exact(seq)
    assert seq.cached_tokens == 20 * B
    assert set(world.seen(m.Started)[-1].origins) == {head.name, tail.name}


@catches(Prefetcher._fetch_to_wait_for, "self._fetching_start_of(query)", "None")
def test_the_choices_of_a_prompt_share_one_fetch():
    world, router, _, fetcher = held_by_first()
    sequences = [run_on(world, router, fetcher, LONG, seed=seed) for seed in range(4)]
    world.finish()
    assert [seq.cached_tokens for seq in sequences] == [20 * B] * 4
    assert len(world.seen(f.ReadPrefix)) == 1


@catches(PrefillWork.on, " - int(saved)", "")
def test_placement_follows_load_once_a_prefix_can_be_fetched():
    world, router, holder, _ = held_by_first()
    assert run(world, router, LONG).last_worker_id == holder.name
    for seed in range(3):
        run_on(world, router, holder, prompt(3, seed), max_tokens=50)
    assert run(world, router, LONG).last_worker_id != holder.name


@pytest.mark.parametrize(
    "difference", [{"cache_salt": "other"}, {"adapter": adapter(1)}], ids=["salt", "adapter"]
)
def test_another_salt_or_adapter_gets_nothing_from_a_peer_or_a_tier(difference):
    options = {"tier": SimTier(1000), "max_adapters": 1, "adapter_values": 16}
    world, router, _, fetcher = held_by_first(**options)
    seq = run_on(world, router, fetcher, LONG, **difference)
    world.finish()
    assert_exact(seq)
    assert seq.cached_tokens == 0


@pytest.mark.parametrize("other", ["fingerprint", "release"])
def test_nothing_is_fetched_from_another_fingerprint_or_the_first_release(other):
    released = tuple(each for each in FEATURES if each != Feature.PREFIX_FETCH)
    options = {"weights": 1} if other == "fingerprint" else {"features": released}
    world, router = fleet(("mixed", options), "mixed")
    for worker in world.workers:
        seq = run_on(world, router, worker, LONG)
        world.finish()
        assert_exact(seq)
    assert not world.seen(f.LeasePrefix)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("moment", [f.PrefixWanted, f.PrefixLease, f.ReadPrefix, f.PrefixRead])
def test_a_holder_that_fails_in_mid_fetch_costs_a_recompute_and_delays_no_other(fault, moment):
    world, router, holder, fetcher = held_by_first()
    world.ambush(lambda each: isinstance(each, moment), lambda _: getattr(holder, fault)(), 1)
    seq = run_on(world, router, fetcher, LONG)
    neighbour, began_at = run_on(world, router, fetcher, prompt(9)), world.now
    world.run_until(lambda: neighbour.output)
    assert world.now - began_at < 0.3
    world.run_until(lambda: seq.output, within_s=4)
    holder.kill()
    world.finish(clean_within_s=1)
    assert_exact(seq, neighbour)
    assert seq.cached_tokens == world.fetched(Tier.PEER) == 0


@catches(Holder.on_message, "LeaseChecked(fetch_id, has_held)", "LeaseChecked(fetch_id, True)")
def test_blocks_that_the_holder_reused_during_the_read_are_not_used():
    world, router, holder, fetcher = held_by_first(blocks=44)
    world.hold_reads = True
    seq = run_on(world, router, fetcher, LONG)
    world.run_until(lambda: world.held_reads)
    flood = run_on(world, router, holder, prompt(42 * B))
    world.run_until(lambda: not flood.num_tokens_left)
    world.release_reads()
    world.finish()
    assert_exact(seq)


@catches(FetchRule.fetches_at_all, " and _fetch_cost(worker) < 1", "")
def test_a_worker_computes_while_it_has_measured_fetches_as_slower():
    world, router = fleet("mixed", "mixed", blocks=400)
    holder, fetcher = world.workers
    world.read_s = lambda read: (0.002, 1.0)
    prompts = [prompt(20 * B + 1, seed) for seed in range(6)]
    for tokens in [*prompts, prompt(5 * B)]:
        run_on(world, router, holder if tokens in prompts else fetcher, tokens)
    world.finish()

    def is_fetched(tokens):
        seq = run_on(world, router, fetcher, tokens)
        world.finish()
        return seq.cached_tokens > 0

    assert [is_fetched(tokens) for tokens in prompts[:5]] == [True] * 4 + [False]
    world.run_for(61)
    assert is_fetched(prompts[5])


def test_a_late_read_now_and_then_stops_no_fetches():
    world, router = fleet("mixed", "mixed", blocks=400)
    holder, fetcher = world.workers
    for seed in range(12):
        world.read_s = lambda read, seed=seed: (0.002, 1.0 if seed % 3 == 1 else 0.002)
        for worker in (holder, fetcher):
            seq = run_on(world, router, worker, prompt(10 * B + 1, seed))
            world.finish()
        assert seq.cached_tokens == 10 * B


@catches(Holder._mark, "is_spare and entry.num_hits < _POPULAR_HITS", "False")
def test_a_prefill_and_a_decode_worker_together_keep_what_neither_has_room_for():
    world, router = fleet("prefill", "decode", blocks=100)
    prompts = [prompt(8 * B + 1, seed) for seed in range(18)]
    for tokens in prompts:
        run(world, router, tokens)
    assert [run(world, router, tokens).cached_tokens for tokens in prompts] == [8 * B] * 18


def test_without_fetching_no_worker_asks_offers_or_spares_anything():
    world = World()
    workers = [world.add_worker(role, blocks=200) for role in ("prefill", "decode", "decode")]
    router = world.add_router(Placement.SPLIT, prefix_fetch=False)
    world.connect()
    first = run(world, router, LONG, max_tokens=5 * B)
    run(world, router, [*first.record.tokens, 0])
    workers[0].drain()
    world.run_for(0.1)
    assert not workers[0].alive
    assert not world.seen((f.PrefixWanted, f.MarkCopy))


# Tiers


@pytest.mark.parametrize("model", MODELS)
def test_a_new_worker_loads_what_an_old_one_saved(model):
    disk = SimTier(1000)
    world, router = fleet("mixed", tier=disk, **MODELS[model])
    run(world, router, LONG)
    world.run_for(1)
    world.workers[0].kill()
    new = world.add_worker(blocks=200, checkpoint_interval=4 * B, tier=disk, **MODELS[model])
    seq = run(world, router, LONG)
    assert_exact(seq, **MODELS[model])
    assert world.fetched(Tier.DISK) == seq.cached_tokens >= 16 * B
    assert computed(new) == len(LONG) - seq.cached_tokens + 1


@pytest.mark.parametrize("model", MODELS)
def test_a_failover_computes_only_what_the_disk_lacks(model):
    world, router = fleet("mixed", "mixed", tier=SimTier(1000), **MODELS[model])
    seq = run_on(world, router, world.workers[0], LONG, max_tokens=20 * B)
    world.run_until(lambda: seq.num_generated > 10 * B)
    world.workers[0].kill()
    world.finish()
    assert_exact(seq, **MODELS[model])
    assert world.total("recomputed_tokens") <= 8 * B  # a second's output, and to a checkpoint


@catches(Engine._on_resume, "if lacks_kv and", "if False and")
def test_a_destination_whose_source_is_lost_uses_the_disk():
    world, router = fleet("prefill", "decode", tier=SimTier(1000, entry_s=0.0001))
    world.hold_reads = True
    seq = router.submit(LONG, max_tokens=5)
    world.run_until(lambda: seq.output)
    world.run_for(0.1)
    world.workers[0].kill()
    world.run_for(0.1)
    world.release_reads()
    world.finish()
    assert_exact(seq)
    assert world.total("recomputed_tokens") < B


def test_a_preempted_sequence_comes_back_from_host_memory():
    world, router = fleet("mixed", blocks=24, tier=SimTier(1000, Tier.HOST, entry_s=0.0001))
    sequences = [router.submit(prompt(9 * B, seed), max_tokens=12 * B) for seed in range(2)]
    world.finish()
    assert_exact(*sequences)
    assert world.total("preemptions") > 0
    assert world.fetched(Tier.HOST) > 0
    assert world.total("recomputed_tokens") <= B * world.total("preemptions")


def test_a_slow_tier_holds_no_block_and_delays_no_step():
    def time_for_load(**options):
        world, router = fleet("mixed", blocks=30, **options)
        sequences = [router.submit(prompt(9, seed), max_tokens=25 * B) for seed in range(3)]
        world.run_until(lambda: not router.supervisor.sequences)
        assert world.workers[0].engine.pool.num_used == 0
        assert_exact(*sequences)
        return router.update_times[sequences[0]][-1]

    assert time_for_load(tier=SimTier(1000, entry_s=2)) == pytest.approx(time_for_load(), rel=0.1)


@catches(SaveScheduler.refresh, "cache.unsaved[entry] = None", "pass")
def test_a_prefix_that_stays_in_use_stays_on_the_disk():
    disk = SimTier(60)
    world, router = fleet("mixed", blocks=400, tier=disk)
    for seed in range(5):
        run(world, router, LONG)
        world.run_for(61)
        run(world, router, prompt(20 * B + 1, seed))
        world.run_for(1)
    world.workers[0].kill()
    world.add_worker(blocks=200, tier=disk)
    assert run(world, router, LONG).cached_tokens == 20 * B


@catches(PrefillWork.on, " + num_loaded * (1 - _TIER_COST)", "")
def test_a_prompt_returns_to_the_worker_whose_own_tier_has_it():
    tiers = [("mixed", {"tier": SimTier(1000, Tier.HOST)}) for _ in range(2)]
    world, router = fleet(*tiers, blocks=30)
    for tokens in (LONG, prompt(29 * B)):
        run_on(world, router, world.workers[1], tokens)
        world.finish()
        world.run_for(1)
    run_on(world, router, world.workers[1], prompt(3), max_tokens=50)
    assert run(world, router, LONG).cached_tokens == 20 * B


# Drains


@pytest.mark.parametrize("model", ["full", "windows", "state"])
def test_a_draining_worker_leaves_a_prefix_to_its_peer(model):
    world, router, donor, _ = held_by_first(**MODELS[model])
    donor.drain()
    world.run_until(lambda: not donor.alive, within_s=1)
    seq = run(world, router, LONG)
    assert_exact(seq, **MODELS[model])
    assert seq.cached_tokens >= 16 * B


@catches(Donor._most_used, "(entry.num_hits, entry.used_serial)", "entry.used_serial")
def test_it_leaves_the_most_used_and_then_the_latest():
    world, router = fleet("mixed", blocks=100)
    prompts = [prompt(16 * B + 1, seed) for seed in range(6)]
    for tokens in [prompts[0], *prompts]:
        run(world, router, tokens)
    world.add_worker(blocks=200)
    world.connect()
    world.workers[0].drain()
    world.run_until(lambda: not world.workers[0].alive)
    is_warm = [run(world, router, tokens).cached_tokens > 0 for tokens in prompts]
    assert is_warm == [True, False, False, True, True, True]


@catches(Offers.advance, "self.on_offer(donor, message)", "pass")
def test_an_offer_goes_to_another_peer_if_its_taker_leaves():
    world, router = fleet("mixed", "mixed", "mixed")
    donor = world.workers[0]
    run_on(world, router, donor, LONG)
    world.finish()
    world.ambush(lambda each: isinstance(each, f.PrefixWanted), lambda taker: taker.kill(), 1)
    donor.drain()
    world.run_until(lambda: not donor.alive, within_s=1)
    assert run(world, router, LONG).cached_tokens == 20 * B


def test_a_draining_worker_waits_for_a_slow_fetch_but_not_for_a_frozen_router():
    world, router, donor, _ = held_by_first()
    world.read_s = lambda read: (1.5, 0.01)
    world.spread = 0
    donor.drain()
    world.run_until(lambda: not donor.alive)
    assert run(world, router, LONG).cached_tokens == 20 * B

    world, router, donor, _ = held_by_first()
    router.frozen = True
    donor.drain()
    world.run_until(lambda: not donor.alive, within_s=1.5)


def test_a_draining_worker_finishes_its_saves_but_does_not_wait_for_ever():
    for entry_s, num_saved in ((0.01, 20), (None, 0)):
        disk = SimTier(1000, entry_s=entry_s or 0.01)
        world, router = fleet("mixed", tier=disk)
        worker = world.workers[0]
        if entry_s is None:
            worker.tiers._copy = lambda _: None
        seq = router.submit(LONG, max_tokens=1)
        world.run_until(lambda seq=seq: seq.output)
        worker.drain()
        world.run_until(lambda worker=worker: not worker.alive, within_s=MAX_STAY_S + 0.5)
        assert len(disk.entries) == num_saved


# Bounds


@catches(Prefetcher._fetch_to_wait_for, "if num_blocks > self._max_peer_blocks():", "if False:")
def test_fetches_that_hang_leave_room_for_the_requests():
    world, router = fleet(("mixed", {"blocks": 1000}), ("mixed", {"blocks": 100}))
    holder, fetcher = world.workers
    prompts = [prompt(24 * B + 1, seed) for seed in range(4)]
    for tokens in prompts:
        run_on(world, router, holder, tokens)
        world.finish()
    world.hang_reads = True
    sequences = [run_on(world, router, fetcher, tokens) for tokens in prompts]
    world.run_for(8)
    assert 0 < len(fetcher.engine.pool.quarantined) <= 50
    assert_exact(*sequences)


def test_a_burst_of_fetches_that_exceeds_half_of_the_pool_loses_no_hit():
    world, router = fleet(("mixed", {"blocks": 1000}), ("mixed", {"blocks": 100}))
    holder, fetcher = world.workers
    prompts = [prompt(24 * B + 1, seed) for seed in range(8)] + [prompt(90 * B + 1)]
    for tokens in prompts:
        run_on(world, router, holder, tokens)
        world.finish()
    sequences = [run_on(world, router, fetcher, tokens) for tokens in prompts]
    world.finish()
    assert_exact(*sequences)
    assert [seq.cached_tokens for seq in sequences] == [len(tokens) - 1 for tokens in prompts]
