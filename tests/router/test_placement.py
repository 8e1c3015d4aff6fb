"""Where requests go, with real engines on virtual time."""

import msgspec
import pytest

from kvbaton.protocol import messages as m
from kvbaton.protocol.lifecycle import State
from kvbaton_router.supervision.placement import Placement
from kvbaton_router.supervision.state import Worker
from tests.sim import goodput, load
from tests.sim.catching import catches
from tests.sim.devices import adapter
from tests.sim.scenes import assert_exact, assert_moved, prompt, scene


def adaptive(*roles, prefix_fetch=True, **options):
    world, _ = scene(*roles, **{"blocks": 256} | options)
    router = world.add_router(Placement.ADAPTIVE, prefix_fetch=prefix_fetch)
    world.connect()
    return world, router


def computed(world):
    return [worker.engine.counters.computed_tokens for worker in world.workers]


def test_a_short_prompt_goes_straight_to_decode_and_a_long_one_is_split():
    world, router = adaptive("prefill", "decode")
    for length, expected in ((64, [0, 73]), (200, [200, 82])):
        seq = router.submit(prompt(length), max_tokens=10)
        world.finish()
        assert_exact(seq)
        assert computed(world) == expected
    assert_moved(world, 1)


def test_a_later_turn_reuses_the_kv_that_decode_made():
    world, router = adaptive("prefill", "decode", "decode")
    first = router.submit(prompt(200), max_tokens=150)
    world.finish()
    second = router.submit(first.record.tokens + prompt(30), max_tokens=5)
    world.finish()
    assert_exact(first, second)
    assert second.cached_tokens == 336
    assert_moved(world, 1)


def test_a_later_turn_stays_on_a_decode_worker_that_has_timed_only_short_prompts():
    """As on a GPU, a step's time hardly grows with its tokens, so that worker looks slow."""
    world, router = adaptive("prefill", "decode", step_s=lambda _: 0.005, budget=512)
    for length in (16, 400):
        first = router.submit(prompt(length), max_tokens=100)
        world.finish()
    second = router.submit(first.record.tokens + prompt(2), max_tokens=5)
    world.finish()
    assert second.cached_tokens == 496
    assert_moved(world, 1)


def test_an_idle_decode_worker_takes_a_prompt_that_would_have_to_queue():
    world, router = adaptive("prefill", "decode")
    sequences = [router.submit(prompt(300, i), max_tokens=2) for i in range(2)]
    world.finish()
    assert_exact(*sequences)
    assert computed(world) == [300, 302]


def test_an_idle_prefill_worker_keeps_a_stream_that_decode_has_no_room_for():
    world, router = adaptive("prefill", ("decode", {"blocks": 12}))
    hog = router.submit(prompt(100), max_tokens=90)
    world.run_until(lambda: len(hog.output) > 5)
    seq = router.submit(prompt(100, 1), max_tokens=20)
    world.run_until(lambda: not seq.num_tokens_left)
    assert hog.num_tokens_left
    world.finish()
    assert_exact(hog, seq)
    assert_moved(world, 1)
    assert world.total("preemptions") == 0


def beside_a_slow_stream(prefill_blocks=256, **options):
    """Steps so long that one stream makes decode busy."""
    slow = {"step_s": lambda chunks: 0.05 + 0.0005 * sum(c.length for c in chunks), "budget": 512}
    world, router = adaptive(
        ("prefill", slow | {"blocks": prefill_blocks}), ("decode", slow), **options
    )
    first = router.submit(prompt(200), max_tokens=150)
    world.finish()
    stream = router.submit(prompt(10, 9), max_tokens=900)
    world.run_until(lambda: len(stream.output) > 5)
    return world, router, first


def test_a_busy_decode_worker_is_spared_a_turn_that_can_be_fetched_from_it():
    world, router, first = beside_a_slow_stream()
    second = router.submit(first.record.tokens + prompt(30), max_tokens=5)
    world.finish()
    assert (second.cached_tokens, second.decodes_on_prefill) == (336, True)
    assert world.fetched("peer") == 336 - 192


def test_without_fetching_a_busy_decode_worker_still_gets_the_turn_that_it_has_cached():
    world, router, first = beside_a_slow_stream(prefix_fetch=False)
    second = router.submit(first.record.tokens + prompt(30), max_tokens=5)
    other = router.submit(prompt(30, 1), max_tokens=5)
    world.finish()
    assert (second.cached_tokens, second.decodes_on_prefill, other.decodes_on_prefill) == (
        336,
        False,
        True,
    )


def test_a_busy_decode_worker_gets_every_stream_if_it_wants_the_whole_batch():
    world, router, _ = beside_a_slow_stream()
    decode = router.supervisor.fleet.workers["decode-1"]
    decode.hello = msgspec.structs.replace(decode.hello, wants_whole_batch=True)
    seq = router.submit(prompt(100, 1), max_tokens=5)
    world.finish()
    assert not seq.decodes_on_prefill
    assert_moved(world, 2)


def test_prefill_keeps_no_stream_that_would_leave_prompts_no_room():
    world, router, _ = beside_a_slow_stream(prefill_blocks=32)
    long = router.submit(prompt(300, 1), max_tokens=200)
    world.run_until(lambda: len(long.output) > 5)
    seq, sent_at = router.submit(prompt(300, 2), max_tokens=2), world.now
    world.run_until(lambda: seq.output)
    assert world.now - sent_at < 2


def test_the_choices_of_a_prompt_decode_on_prefill_together():
    world, router = adaptive("prefill", ("decode", {"blocks": 12}))
    hog = router.submit(prompt(100), max_tokens=90)
    world.run_until(lambda: len(hog.output) > 5)
    choices = router.submit_choices(prompt(100, 1), 3, max_tokens=20)
    world.finish()
    assert [seq.decodes_on_prefill for seq in choices] == [True] * 3
    assert_moved(world, 1)


@pytest.mark.parametrize(("lengths", "rate"), [("long", 0.9), ("short", 6.4)])
def test_adaptive_meets_the_targets_at_a_rate_that_split_does_not(lengths, rate):
    arrivals = load.poisson(rate, goodput.LENGTHS[lengths], 120)
    shares = [goodput.share_within_targets(layout, arrivals) for layout in ("adaptive", "split")]
    assert shares[0] >= 0.9 > shares[1]


def test_every_router_learns_the_caches_and_forgets_what_has_left_them():
    world, first = scene("mixed", "mixed", "mixed", blocks=20)
    stems = [prompt(130, i) for i in range(3)]
    for stem in stems:
        first.submit(stem, max_tokens=2)
    world.finish()
    late = world.add_router()
    world.connect()
    for router, stem in zip((late, late, first), reversed(stems), strict=True):
        seq = router.submit([*stem, 1], max_tokens=2)
        world.finish()
        assert seq.cached_tokens == 128
    for i in range(9):
        first.submit(prompt(200, i), max_tokens=2)
    world.workers[0].kill()
    world.finish()
    world.run_for(0.1)
    assert any(each.removed for each in world.seen(m.Cached))
    keys = {key for worker in world.workers[1:] for key in worker.engine.prefix_cache.prefix_keys}
    assert [set(router.supervisor.fleet.prefixes.workers_by_key) for router in world.routers] == [
        keys
    ] * 2


def test_a_large_fleet_shares_the_load_and_still_finds_a_prefix():
    world, router = scene(*["mixed"] * 40, blocks=32)
    stems = [prompt(100, i) for i in range(80)]
    for stem in stems:
        router.submit(stem, max_tokens=2)
    world.finish()
    assert max(computed(world)) <= 3 * 101
    again = [router.submit(stem, max_tokens=2) for stem in reversed(stems)]
    world.finish()
    assert {seq.cached_tokens for seq in again} == {96}


def test_a_popular_prefix_does_not_pile_every_stream_onto_one_worker():
    world, router = scene(*["mixed"] * 3, blocks=400, budget=512)
    router.submit(prompt(600), max_tokens=1)
    world.finish()
    for number in range(30):
        router.submit([*prompt(600), number], max_tokens=50)
    world.run_for(0.1)
    assert max(len(worker.engine.sequences) for worker in world.workers) < 20


def test_every_worker_of_a_large_fleet_gets_work_and_draining_ones_do_not_break_the_split():
    world, router = scene(*["prefill"] * 24, *["decode"] * 14)
    for worker in world.workers[:16]:
        known = router.supervisor.fleet.workers[worker.name]
        router.supervisor.fleet.set_status(known, m.Status(State.DRAINING, 0, 0, 0))
    for number in range(56):
        seq = router.submit(prompt(20, number), max_tokens=150)
        world.run_until(lambda seq=seq: seq.output)
    world.finish()
    assert_moved(world, 56)
    assert all(worker.engine.counters.kv_transfers for worker in world.workers[24:])


@catches(Worker.lacks_adapter_of, "adapter is not None and", "False and")
def test_a_worker_that_holds_the_adapter_is_preferred_until_it_is_much_busier():
    world, router = scene("mixed", "mixed", blocks=512, max_adapters=2, adapter_values=64)

    def submit(number):
        seq = router.submit(
            prompt(5, len(router.submitted)), max_tokens=500, adapter=adapter(number)
        )
        world.run_until(lambda: seq.output)
        return seq.assignment.worker

    holder = submit(1)
    assert [submit(1) for _ in range(6)] == [holder] * 6
    assert any(submit(1) is not holder for _ in range(6))
