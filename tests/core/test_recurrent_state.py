"""Recurrent state through the real scheduler and router: what is held, moved and found again."""

import pytest

from kvbaton.core.quarantine import QuarantineWatchdog
from kvbaton.core.queues import Queues
from kvbaton.core.scheduler import Scheduler
from kvbaton.core.sequence import Sequence
from kvbaton.core.state_checkpoints import StateCheckpoints
from kvbaton.protocol.cache_groups import CHECKPOINT_INTERVAL, blocks_to_finish, longest_sequence
from kvbaton.protocol.lifecycle import State
from kvbaton.protocol.record import BLOCK_TOKENS as B
from kvbaton.protocol.record import blocks_for
from tests.sim.catching import catches
from tests.sim.devices import REPETITIVE, ChecksumDevice, cache_groups
from tests.sim.scenes import assert_exact, assert_moved, prompt, scene

STATE_BLOCKS = 20


def hybrid(*roles, **options):
    defaults = {
        "blocks": 2000,
        "budget": 512,
        "state_blocks": STATE_BLOCKS,
        "checkpoint_interval": CHECKPOINT_INTERVAL,
        "step_s": lambda _: 0.002,
    }
    return scene(*roles, **defaults | options)


def num_computed(world, router, prompts, max_tokens=2):
    """Runs the prompts together. Returns the tokens that were computed, and the first sequence."""
    before = world.total("computed_tokens")
    sequences = [router.submit(tokens, max_tokens=max_tokens) for tokens in prompts]
    world.finish()
    assert_exact(*sequences, state_blocks=1)
    return world.total("computed_tokens") - before - len(prompts) * (max_tokens - 1), sequences[0]


# The prefix cache


@pytest.mark.parametrize(
    ("roles", "budget"), [(("mixed",), 512), (("prefill", "decode"), 4096)], ids=["cpu", "gpu"]
)
@pytest.mark.parametrize("first_len", [3840 + 3, 3840 + 15, 4000, 4095])
def test_a_later_turn_computes_at_most_512_of_the_earlier_tokens(roles, budget, first_len):
    world, router = hybrid(*roles, budget=budget)
    first = prompt(first_len)
    _, seq = num_computed(world, router, [first], max_tokens=100)
    # The template drops the <think> that ended the prompt, so the two part before its end.
    earlier = first[:-4] + seq.record.tokens[first_len:]
    computed, _ = num_computed(world, router, [earlier + prompt(50)])
    assert computed - 50 == len(earlier) - (first_len - 16) // 256 * 256 <= 512


def test_a_turn_that_repeats_a_long_reply_begins_from_the_replys_last_checkpoint():
    world, router = hybrid("mixed")
    _, seq = num_computed(world, router, [prompt(300)], max_tokens=1000)
    computed, _ = num_computed(world, router, [seq.record.tokens + prompt(50)])
    assert computed == 1350 - 1280


@catches(StateCheckpoints.end_chunk, "evict_first=True", "evict_first=False")
def test_a_long_reply_does_not_flush_the_cache_with_its_checkpoints():
    world, router = hybrid("mixed", blocks=blocks_for(300 + 2000) + 5 * STATE_BLOCKS)
    num_computed(world, router, [prompt(300)])
    num_computed(world, router, [prompt(10)], max_tokens=1990)
    assert num_computed(world, router, [prompt(300)])[0] == 300 - 256


@catches(StateCheckpoints.on_freeing, "if position:", "if False:")
def test_a_checkpoint_ages_from_its_sequences_end():
    world, router = hybrid("mixed", blocks=200)
    slow = router.submit(prompt(300), max_tokens=200)
    world.run_until(lambda: slow.output)
    router.submit(prompt(600), max_tokens=1)  # it ends sooner, and so is the one to be evicted
    world.finish()
    num_computed(world, router, [prompt(900)])
    assert num_computed(world, router, [prompt(300)])[0] == 300 - 256


@catches(Sequence.max_chunk_len.fget, "len(positions) > 1", "False")
def test_the_second_request_with_a_system_prompt_saves_it_and_its_own_end_for_later_ones():
    world, router = hybrid("mixed", budget=4096)
    num_computed(world, router, [prompt(2000, 9)])  # the steps' time is known from here on
    first, second, third = (prompt(1100) + prompt(300, user) for user in range(3))
    counts = [num_computed(world, router, [each])[0] for each in (first, second, third, second)]
    assert counts == [1400, 1400, 1400 - 1024, 1400 - 1280]


@catches(Queues._awaits_shared_state, "return True", "pass")
def test_a_burst_computes_a_shared_prefix_twice_and_equal_prompts_once():
    world, router = hybrid("mixed")
    burst = [prompt(1100) + prompt(300, user) for user in range(5)]
    assert num_computed(world, router, burst)[0] == 2 * 1400 + 3 * (1400 - 1024)
    assert num_computed(world, router, [prompt(1400)] * 4)[0] == 1400 + 3 * (1400 - 1280)


def test_a_long_prompt_has_checkpoints_along_its_way():
    world, router = hybrid("mixed")
    document = prompt(5000)
    num_computed(world, router, [document + prompt(400, 1)], max_tokens=1)
    assert num_computed(world, router, [document + prompt(400, 2)], 1)[0] == 5400 - 4096


def test_the_router_finds_the_worker_that_has_the_checkpoint():
    world, router = hybrid("mixed", "mixed", "mixed")
    conversations = [prompt(600, number) for number in range(6)]
    num_computed(world, router, conversations)
    for tokens in conversations:
        assert num_computed(world, router, [tokens + prompt(30)])[0] == 630 - 512


# What a sequence holds


@pytest.mark.parametrize("speculative_tokens", [0, 5])
def test_sequences_of_max_len_finish_in_the_smallest_pool_that_allows_it(speculative_tokens):
    groups = cache_groups((None,), 40, STATE_BLOCKS)
    blocks = blocks_to_finish(groups, 12 * B)
    assert (blocks, longest_sequence(groups, blocks, 10_000)) == (12 + 2 * STATE_BLOCKS, 12 * B)
    options = {"blocks": blocks, "budget": 40, "speculative_tokens": speculative_tokens}
    world, router = hybrid("prefill", "decode", checkpoint_interval=2 * B, **options)
    sequences = [
        router.submit(prompt(12 * B)[:n], max_tokens=12 * B - n, temperature=REPETITIVE)
        for n in (1, 5 * B, 12 * B - 2, 12 * B - 2, 3)
    ]
    world.finish()
    assert_exact(*sequences, state_blocks=1)
    assert bool(world.total("accepted_draft_tokens")) == bool(speculative_tokens)


@catches(Scheduler._preempt_for, "other.steps_hold_checkpoints", "False")
def test_a_checkpoint_costs_no_sequence_its_blocks():
    # The checkpoint at 256 tokens takes the last blocks, just as the next step needs one more.
    world, router = hybrid("mixed", blocks=3 * STATE_BLOCKS + blocks_for(256) + 1)
    paused = router.submit(prompt(5, 1), max_tokens=3, arrived_at=world.now + 1)
    world.run_until(lambda: world.workers[0].engine.sequences)
    (held,) = world.workers[0].engine.sequences.values()
    world.workers[0].engine.scheduler.pause(held)
    first = router.submit(prompt(200), max_tokens=100)
    world.run_until(lambda: not first.num_tokens_left)
    assert world.total("preemptions") == 0
    router.cancel(paused)
    world.finish()


# Moves


def test_a_handoff_and_a_drain_move_the_state_once_each_between_any_numbers_of_pages():
    world, router = hybrid("prefill", ("decode", {"state_blocks": 7}))
    seq = router.submit(prompt(40 * B), max_tokens=200)
    world.run_until(lambda: len(seq.output) > 5)
    assert_moved(world, 1)
    assert world.total("kv_transfer_bytes") == (40 + 7) * ChecksumDevice.block_bytes

    world.add_worker("decode", blocks=200, state_blocks=50)
    world.connect()
    world.workers[1].drain()
    world.finish()
    assert_moved(world, 2)
    assert_exact(seq, state_blocks=1)


def test_a_failover_begins_from_the_prompts_checkpoint():
    world, router = hybrid("prefill", "decode")
    seq = router.submit(prompt(1100), max_tokens=100)
    world.run_until(lambda: len(seq.output) > 50)
    world.workers[1].kill()
    world.finish()
    assert_exact(seq, state_blocks=1)
    assert 1150 - 1024 <= world.total("recomputed_tokens") < 1200 - 1024


@pytest.mark.parametrize("num_tokens", [50, 250], ids=["before a checkpoint", "after one"])
def test_a_resumed_stream_goes_to_the_worker_with_its_latest_checkpoint(num_tokens):
    world, first = hybrid("prefill", "decode")
    second = world.add_router()
    world.connect()
    request = {"prompt": prompt(1100), "max_tokens": 300, "stream": ("a", 0)}
    seq = first.submit(**request)
    world.run_until(lambda: len(seq.output) > num_tokens)
    first.kill()
    recall = second.supervisor.recalls.open("a", second.clock)
    world.run_until(lambda: recall in second.answered)
    earlier = recall.earlier_output(0, seq.fingerprint, 0, prompt_len=1100, limit=999)
    resumed = second.submit(**request)
    second.supervisor.restore(resumed, earlier)
    world.run_until(resumed.record.finish_reason)
    assert world.total("recomputed_tokens") < CHECKPOINT_INTERVAL


@catches(QuarantineWatchdog._is_starved, " - self._state_blocks", "")
def test_a_worker_leaves_when_hanging_reads_have_left_no_room_for_a_state():
    timeouts = {"lease_timeout_s": 0.5, "transfer_timeout_s": 3, "quarantine_timeout_s": 5}
    world, router = hybrid("prefill", "decode", blocks=2 * STATE_BLOCKS + 8, **timeouts)
    world.hang_reads = True
    seq = router.submit(prompt(5), max_tokens=6)
    world.run_until(lambda: not seq.num_tokens_left)
    engine = world.workers[1].engine
    assert 0.25 * engine.pool.size < engine.pool.num_available < STATE_BLOCKS
    world.run_for(6)
    assert engine.state is State.STOPPED


# Accepted draft tokens, which the next step computes again


def drafting_stream(num_accepted=50, **options):
    world, router = hybrid("mixed", speculative_tokens=5, **options)
    stream = router.submit(prompt(20), max_tokens=400, temperature=REPETITIVE)
    world.run_until(lambda: world.total("accepted_draft_tokens") > num_accepted)
    return world, router, stream


def test_a_stream_with_accepted_draft_tokens_advances_beside_an_older_prompt():
    for num_accepted in range(0, 40, 4):  # so that some prompt comes just after an acceptance
        world, router, stream = drafting_stream(num_accepted, budget=64)
        older = router.submit(prompt(1000), max_tokens=1, arrived_at=world.now - 1000)
        num_before = len(stream.output)
        world.run_until(lambda older=older: older.output)
        assert len(stream.output) - num_before >= 1000 // 64
    world.finish()
    assert_exact(stream, older, state_blocks=1)


def test_accepted_draft_tokens_are_no_demand_for_prefill():
    world, _, _ = drafting_stream()
    usage = world.workers[0].engine.usage()
    assert (usage.prompts, usage.streams, usage.queued_work) == (1, 1, 0)


# What waiting sequences cost


def test_a_shared_prefix_counts_as_queued_work_beyond_its_last_checkpoint():
    world, router = hybrid("mixed", max_running=1, step_s=lambda _: 1)
    for user in range(3):
        router.submit(prompt(500) + prompt(100, user), max_tokens=1)
    engine = world.workers[0].engine
    world.run_until(lambda: len(engine.sequences) == 3)
    assert engine.usage().queued_work == 600 + 2 * (600 - 256)


def test_a_waiting_prompt_asks_only_sequences_with_its_prefix_for_their_checkpoints(monkeypatch):
    world, router = hybrid("mixed", max_running=4)
    for user in range(5):
        router.submit(prompt(300, user), max_tokens=100)
    world.run_until(lambda: world.total("steps") > 30)
    queues = world.workers[0].engine.scheduler.queues
    monkeypatch.setattr(Sequence, "checkpoint_positions", None)
    assert queues.next_in_line()
