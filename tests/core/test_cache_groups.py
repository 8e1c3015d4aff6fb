"""Window groups through the real scheduler and router: what is held, moved and found again."""

import pytest
from msgspec.structs import replace

from kvbaton.core import kv_manager
from kvbaton.core.kv_manager import KvCacheManager
from kvbaton.kv_layout import KvLayout
from kvbaton.protocol import messages as m
from kvbaton.protocol.cache_groups import (
    blocks_to_finish,
    longest_sequence,
    peak_blocks,
    with_lookahead,
)
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton_router.supervision.prefixes import PrefixIndex
from tests.sim.catching import catches
from tests.sim.devices import ChecksumDevice
from tests.sim.scenes import assert_exact, assert_moved, prompt, scene

WINDOW = 2 * B
HYBRID = (None, WINDOW, WINDOW)
ONLY_WINDOW = (WINDOW,)
RELEASED = {"features": ()}
every_model = pytest.mark.parametrize("windows", [HYBRID, ONLY_WINDOW], ids=["hybrid", "window"])


def layout_of(windows):
    return KvLayout(num_layers=len(windows), num_kv_heads=2, head_dim=8, windows=tuple(windows))


def every_sixth_full(num_layers, window):
    return [window if (layer + 1) % 6 else None for layer in range(num_layers)]


def blocks_moved(world):
    return world.total("kv_transfer_bytes") // ChecksumDevice.block_bytes


def finish_and_find_peaks(world, router):
    """Returns the most blocks that each worker has had in use, after any event."""
    peaks = [0] * len(world.workers)

    def has_ended():
        peaks[:] = map(max, peaks, (worker.engine.pool.num_used for worker in world.workers))
        return not router.supervisor.sequences

    world.run_until(has_ended)
    world.assert_clean()
    return peaks


def complete(world, router, tokens, windows, max_tokens=2):
    seq = router.submit(tokens, max_tokens=max_tokens)
    world.finish()
    assert_exact(seq, windows=windows)
    return seq


# The layout


@pytest.mark.parametrize(
    ("windows", "layers_per_group", "group_windows"),
    [
        (every_sixth_full(62, 1024), 10, (None, *[1024] * 6)),
        (every_sixth_full(26, 512), 4, (None, *[512] * 6)),
        ([128, None] * 18, 18, (None, 128)),
        ([None, 128] * 12 + [None], 13, (None, 128)),
        ([None] * 5 + [64], 1, (*[None] * 5, 64)),
        ([64, 32, 64, 32], 2, (32, 64)),
        ([64] * 7, 7, (64,)),
        ([None] * 7, 7, (None,)),
    ],
)
def test_each_layer_has_a_place_of_its_own_in_a_group_with_its_window(
    windows, layers_per_group, group_windows
):
    layout = layout_of(windows)
    assert (layout.layers_per_group, layout.group_windows) == (layers_per_group, group_windows)
    places = [layout.place_of(layer) for layer in range(len(windows))]
    assert len(set(places)) == len(windows)
    assert [group_windows[place.cache_group] for place in places] == windows
    assert max(place.slot for place in places) < layout.block_shape(2)[1]


# What a sequence holds


@pytest.mark.parametrize(
    ("max_batch_tokens", "prefill_peak"), [(512, 2774), (4096, 2906)], ids=["cpu", "gpu"]
)
def test_gemma_3_27b_holds_and_moves_under_a_quarter_of_its_kv_at_32000_tokens(
    max_batch_tokens, prefill_peak
):
    layout = layout_of(every_sixth_full(62, 1024))
    windows = layout.group_windows
    options = {"blocks": 4000, "budget": max_batch_tokens, "context": 32768}
    world, router = scene("prefill", "decode", windows=windows, step_s=lambda _: 0.002, **options)
    seq = router.submit(prompt(31_996), max_tokens=4)
    peaks = finish_and_find_peaks(world, router)
    assert_exact(seq, windows=windows)
    assert_moved(world, 1)

    without_groups = 62 * 32_000 // B  # in blocks of one layer
    assert max(peaks) * layout.layers_per_group <= without_groups / 4
    assert peaks == [prefill_peak, 2396]  # as in docs/scheduling.md
    assert peaks[0] == peak_blocks(world.workers[0].hello.cache_groups, 32_000)
    assert blocks_moved(world) == 2000 + 6 * (1024 // B + 1)
    assert world.total("steps") < 5 + 1.1 * 32_000 / min(max_batch_tokens, 1024)


@pytest.mark.parametrize("budget", [1, 7, 40, 500])
@pytest.mark.parametrize("speculative_tokens", [0, 5])
def test_sequences_of_max_len_finish_in_the_smallest_pool_that_allows_it(
    budget, speculative_tokens
):
    groups = with_lookahead(HYBRID, budget)
    blocks = blocks_to_finish(groups, 12 * B)
    assert longest_sequence(groups, blocks, 10_000) == 12 * B
    options = {"blocks": blocks, "budget": budget, "speculative_tokens": speculative_tokens}
    world, router = scene("prefill", "decode", windows=HYBRID, **options)
    lengths = (1, 5 * B, 12 * B - 2, 3)
    sequences = [router.submit(prompt(n), max_tokens=12 * B - n, temperature=0.5) for n in lengths]
    world.finish()
    assert_exact(*sequences, windows=HYBRID)


@every_model
def test_a_preempted_sequence_gives_the_same_tokens(windows):
    blocks = 20 if windows == HYBRID else 12
    world, router = scene("mixed", windows=windows, blocks=blocks, budget=B)
    sequences = [router.submit(prompt(5, i), max_tokens=9 * B) for i in range(5)]
    world.finish()
    assert world.total("preemptions") > 0
    assert_exact(*sequences, windows=windows)


def test_routers_count_the_blocks_that_a_sequence_needs_in_all_groups():
    world, router = scene("mixed", windows=HYBRID, blocks=40, budget=B)
    worker = router.supervisor.fleet.workers["mixed-0"]
    first = router.submit(prompt(10 * B), max_tokens=10 * B)
    world.run_until(lambda: first.output)
    assert worker.status.kv_blocks_used == 11 + 2 * 3
    assert worker.blocks_needed(first, 11 * B) == 11 + 2 * 4  # a handoff looks ahead by one block
    for length in (10 * B, 13 * B, 14 * B, 20 * B):
        seq = router.submit(prompt(length, 1), max_tokens=2)
        assert worker.is_full_for(seq) == (length > 12 * B)


# Handoffs


@every_model
@pytest.mark.parametrize("length", [1, WINDOW, 6 * B - 1, 6 * B, 6 * B + 1])
def test_a_handoff_moves_the_full_groups_and_only_the_live_blocks_of_windows(windows, length):
    world, router = scene("prefill", "decode", windows=windows)
    complete(world, router, prompt(length), windows, max_tokens=3 * B)
    assert_moved(world, 1)
    num_blocks = -(-length // B)
    num_live = min(num_blocks, 2 + bool(length % B))
    assert blocks_moved(world) == sum(num_live if each else num_blocks for each in windows)


@every_model
def test_a_destination_reads_only_what_its_cache_lacks_of_each_group(windows):
    world, router = scene("prefill", "decode", windows=windows)
    system = prompt(4 * B)
    complete(world, router, system + prompt(4 * B + 1, 1), windows, max_tokens=3)
    before = blocks_moved(world)
    complete(world, router, system + prompt(4 * B + 1, 1), windows, max_tokens=3)
    assert blocks_moved(world) - before == len(windows)
    # It never had the system prompt's window, and does not need it.
    before = blocks_moved(world)
    complete(world, router, system + prompt(4 * B + 1, 2), windows, max_tokens=3)
    assert blocks_moved(world) - before == sum(3 if each else 5 for each in windows)
    assert_moved(world, 3)


@every_model
@pytest.mark.parametrize("fault", ["drain", "kill"])
@pytest.mark.parametrize("num_steps", [3, 20], ids=["prefilling", "decoding"])
def test_a_sequence_leaves_its_worker_with_the_same_tokens(windows, fault, num_steps):
    world, router = scene("mixed", windows=windows, budget=B)
    seq = router.submit(prompt(12 * B + 3), max_tokens=4 * B)
    world.add_worker("mixed", windows=windows, budget=B)
    world.run_until(lambda: world.total("steps") == num_steps)
    getattr(world.workers[0], fault)()
    world.finish()
    assert_exact(seq, windows=windows)
    if fault == "drain":
        assert_moved(world, 1)
    else:
        assert world.total("failovers") == 1


@catches(KvCacheManager.place_at_cut, "seq.num_computed_tokens // BLOCK_TOKENS", "cut")
def test_a_destination_with_more_of_the_prompt_than_its_source_overwrites_no_cached_block():
    world, router = scene("mixed", windows=HYBRID, budget=B, step_s=lambda _: 0.1)
    complete(world, router, prompt(20 * B), HYBRID)
    world.add_worker("mixed", windows=HYBRID, budget=B, step_s=lambda _: 0.1)
    world.connect()
    fleet = router.supervisor.fleet
    cached = fleet.workers["mixed-0"]
    fleet.prefixes.update(cached, added=[], removed=list(cached.prefix_keys))
    router.submit(prompt(5), max_tokens=3)  # keeps the next from the worker that has its prompt
    seq = router.submit(prompt(20 * B), max_tokens=3)
    source, destination = (worker.engine for worker in reversed(world.workers))
    world.run_until(lambda: source.counters.steps == 4)
    world.workers[1].drain()
    world.run_until(lambda: destination.counters.kv_transfers)
    (moved,) = destination.sequences.values()
    unwritten = moved.block_table.full_tables[0].blocks[moved.num_computed_tokens // B :]
    assert len(unwritten) > 5
    assert not destination.prefix_cache.entries.keys() & unwritten
    world.finish()
    assert_exact(seq, windows=HYBRID)


def test_a_lease_that_does_not_fit_the_groups_is_not_read():
    world, router = scene(("prefill", {"windows": (None, 3 * B, 3 * B)}), "decode", windows=HYBRID)
    router.submit(prompt(8 * B), max_tokens=3)
    world.finish()
    assert world.seen(m.FetchFailed)
    assert (world.total("kv_transfers"), world.total("recomputed_tokens")) == (0, 8 * B)


# Workers of the first release, which know no windows


@pytest.mark.parametrize("old_role", ["prefill", "decode"])
def test_beside_a_released_worker_every_block_is_kept_and_moved(old_role):
    roles = [(role, RELEASED if role == old_role else {}) for role in ("prefill", "decode")]
    world, router = scene(*roles, windows=ONLY_WINDOW)
    complete(world, router, prompt(8 * B), ONLY_WINDOW, max_tokens=3)
    assert_moved(world, 1)
    assert blocks_moved(world) == 8

    world.workers[old_role == "decode"].kill()
    world.add_worker(old_role, windows=ONLY_WINDOW)
    world.run_for(1)
    complete(world, router, prompt(8 * B, 1), ONLY_WINDOW, max_tokens=3)
    assert blocks_moved(world) == 8 + 2


def test_a_sequence_that_has_freed_blocks_drains_to_a_released_worker_by_recompute():
    world, router = scene("mixed", windows=ONLY_WINDOW)
    seq = router.submit(prompt(8 * B), max_tokens=4 * B)
    world.run_until(lambda: seq.output)
    old = world.add_worker("mixed", windows=ONLY_WINDOW, **RELEASED)
    world.connect()
    world.workers[0].drain()
    world.finish()
    assert_exact(seq, windows=ONLY_WINDOW)
    assert old.engine.counters.recomputed_tokens > 8 * B
    assert not [each for worker, each in world.trace if worker is old and isinstance(each, m.Lease)]


def test_a_drain_prefers_a_worker_that_can_take_the_kv_even_if_that_one_is_leaving():
    world, router = scene("mixed", windows=ONLY_WINDOW)
    seq = router.submit(prompt(8 * B), max_tokens=4 * B)
    world.run_until(lambda: seq.output)
    world.add_worker("mixed", windows=ONLY_WINDOW, **RELEASED)
    world.add_worker("mixed", windows=ONLY_WINDOW)
    world.connect()
    newer = router.supervisor.fleet.workers["mixed-2"]
    newer.status = replace(newer.status, leaving=True, running=3)
    world.workers[0].drain()
    world.finish()
    assert_moved(world, 1)


# The prefix cache


@every_model
@pytest.mark.parametrize("roles", [("mixed",), ("prefill", "decode")], ids="+".join)
def test_a_next_turn_is_a_hit_after_the_prompt_and_after_the_reply(windows, roles):
    world, router = scene(*roles, windows=windows, blocks=200)
    first = complete(world, router, prompt(9 * B + 5), windows, max_tokens=5 * B)
    without_reply = first.record.tokens[: 9 * B - 3] + prompt(B, 1)
    assert complete(world, router, without_reply, windows).cached_tokens == 8 * B
    if len(roles) == 2:
        world.workers[0].kill()  # only the decode worker has the reply
    with_reply = first.record.tokens + prompt(B, 2)
    assert complete(world, router, with_reply, windows).cached_tokens == 14 * B


def hits_of_a_system_prompt():
    """The pool is too small for all that the windows leave behind."""
    world, router = scene("mixed", windows=HYBRID, blocks=90, budget=B)
    for seed in range(20):
        complete(world, router, prompt(2 * B, seed), HYBRID)
    system = prompt(10 * B)
    turns = [complete(world, router, system + prompt(12 * B, seed), HYBRID) for seed in range(6)]
    return [seq.cached_tokens for seq in turns]


@catches(KvCacheManager.allocate, "(num_hits, num_shared)", "(num_hits,)")
def test_a_system_prompt_whose_window_was_evicted_is_computed_once_more_and_then_kept():
    assert hits_of_a_system_prompt() == [0, 0, *[10 * B] * 4]


@catches(KvCacheManager.cache_blocks, " or seq.record.unscored", "")
def test_prompt_logprobs_leave_a_system_prompts_window_in_the_cache():
    world, router = scene("mixed", windows=HYBRID, blocks=90, budget=B)
    for seed in range(20):
        complete(world, router, prompt(2 * B, seed), HYBRID)
    system = prompt(10 * B)
    for seed in range(3):
        complete(world, router, system + prompt(12 * B, seed), HYBRID)
    router.submit(system + prompt(12 * B, 9), max_tokens=1, prompt_logprobs=True)
    world.finish()
    assert complete(world, router, system + prompt(B, 8), HYBRID).cached_tokens == 10 * B


@pytest.mark.parametrize("is_faulty", [False, True], ids=["sound", "faulty"])
def test_the_blocks_that_a_long_prompt_leaves_behind_do_not_flush_the_cache(monkeypatch, is_faulty):
    if is_faulty:
        monkeypatch.setattr(kv_manager, "_may_be_hit", lambda *_: True)
    world, router = scene("mixed", windows=HYBRID, blocks=100, budget=B)
    complete(world, router, prompt(8 * B + 1), HYBRID)
    complete(world, router, prompt(40 * B), HYBRID)
    again = complete(world, router, prompt(8 * B + 1), HYBRID)
    assert again.cached_tokens == (0 if is_faulty else 8 * B)


def test_choices_compute_their_prompt_once():
    world, router = scene("mixed", windows=HYBRID, blocks=60)
    siblings = router.submit_choices(prompt(12 * B + 1), 4, max_tokens=1)
    world.finish()
    assert_exact(*siblings, windows=HYBRID)
    assert world.total("computed_tokens") == 12 * B + 4


@catches(PrefixIndex._cached_keys, " and not self.has_gaps", "")
def test_routers_know_at_which_prefixes_a_worker_has_a_window():
    world, router = scene("prefill", "decode", windows=HYBRID, blocks=100)
    first = complete(world, router, prompt(14 * B), HYBRID, max_tokens=3 * B)
    world.workers[0].kill()
    world.run_for(1)
    fleet = router.supervisor.fleet
    for num_shared, expected in ((9 * B, 0), (16 * B, 16 * B)):
        seq = router.submit([*first.record.tokens[:num_shared], 1], max_tokens=1)
        num_uncached = fleet.prefixes.match(seq).num_uncached_tokens(fleet.workers["decode-1"])
        world.finish()
        assert num_shared + 1 - num_uncached == seq.cached_tokens == expected
