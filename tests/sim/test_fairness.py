"""Short chats beside three long prompts, on workers as slow as a small model's on a CPU."""

from unittest import mock

import pytest

from kvbaton.core.budget import TokenBudget
from kvbaton_router.supervision.deadlines import Deadlines
from kvbaton_router.supervision.placement import Placement
from tests.sim import load, nodes
from tests.sim.scenes import prompt
from tests.sim.world import World
from tests.support.planting import plant

FLEETS = {
    "adaptive": (("prefill", "decode"), Placement.ADAPTIVE),
    "split": (("prefill", "decode"), Placement.SPLIT),
    "mixed": (("mixed",), Placement.ADAPTIVE),
}


def fleet(name):
    """Its workers have timed nothing, and a step may take twice as long as the one before it."""
    roles, placement = FLEETS[name]
    world = World(spread=1 / 3)
    for role in roles:
        load.add_worker(world, role)
    router = world.add_router(placement)
    world.connect()
    return world, router


def send_chats_until_done(world, router, long_ones, period_s, chat_tokens, max_tokens, within_s):
    chats, deadline = [], world.now + within_s
    with mock.patch.object(nodes, "CHECKED", False):
        while any(seq.num_tokens_left for seq in long_ones):
            assert world.now < deadline, "a long prompt starves"
            world.run_for(period_s)
            chats.append(router.submit(prompt(chat_tokens, len(chats)), max_tokens=max_tokens))
        world.run_until(lambda: not router.supervisor.sequences)
    return chats


@pytest.mark.parametrize("name", FLEETS)
def test_behind_three_long_prompts_every_chat_begins_within_a_second(name):
    world, router = fleet(name)
    long_ones = [router.submit(prompt(8000, i), max_tokens=4) for i in range(3)]
    chats = send_chats_until_done(world, router, long_ones, 2.9, 40, 4, within_s=200)
    waits_s = [router.update_times[seq][0] - seq.record.arrived_at for seq in chats]
    assert max(waits_s) < 1, "a chat waits"
    assert world.total("recomputed_tokens") == 0


@pytest.mark.parametrize("name", FLEETS)
def test_chats_that_saturate_the_fleet_delay_a_long_prompt_only_until_its_deadline(name):
    world, router = fleet(name)
    long = router.submit(prompt(600), max_tokens=1)
    # They bring about 1.4 times the work that the workers can do.
    period_s = 0.1 if name == "adaptive" else 0.2
    chats = send_chats_until_done(world, router, [long], period_s, 125, 1, within_s=30)
    waits_s = [router.update_times[seq][0] - seq.record.arrived_at for seq in chats]
    assert waits_s[0] < 1
    assert waits_s[-1] > 2, "the fleet was not saturated"


CHAT_WAITS = {
    "first come, first served": (Deadlines._delay_s, "DELAY_PER_COST * cost_s", "0"),
    "a deadline that a few long prompts outlast": (Deadlines._delay_s, "DELAY_PER_COST * ", ""),
    "no time limit": (TokenBudget._prefill_work, "self._prefill_only_work()", "1e9"),
}


@pytest.mark.parametrize("fault", CHAT_WAITS)
def test_the_chat_test_catches(monkeypatch, fault):
    plant(monkeypatch, *CHAT_WAITS[fault])
    with pytest.raises(AssertionError, match="a chat waits"):
        test_behind_three_long_prompts_every_chat_begins_within_a_second("mixed")


def test_the_saturation_test_catches_shortest_first_with_no_bound(monkeypatch):
    plant(monkeypatch, Deadlines._delay_s, "DELAY_PER_COST * cost_s", "1e6 * cost_s")
    with pytest.raises(AssertionError, match="a long prompt starves"):
        test_chats_that_saturate_the_fleet_delay_a_long_prompt_only_until_its_deadline("mixed")
