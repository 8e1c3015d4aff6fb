"""Tenants and priorities under overload, on workers as slow as a small model's on a CPU."""

import itertools
import random
from itertools import pairwise

import pytest

from kvbaton.core.budget import TokenBudget
from kvbaton.core.flows import Flows
from kvbaton.core.queues import Queues
from kvbaton.protocol.record import Record, Sampling
from kvbaton.targets import Targets
from kvbaton_router.supervision.accounts import Accounts
from kvbaton_router.supervision.placement import Placement
from kvbaton_router.supervision.start_queue import StartQueues
from tests.sim import load, nodes
from tests.sim.catching import catches
from tests.sim.devices import VOCAB
from tests.sim.scenes import scene
from tests.sim.world import World

MAX_WAIT_S = 20


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(nodes, "CHECKED", False)


class Fleet:
    def __init__(self, roles=("prefill", "decode"), num_routers=1, **options):
        self.world = World(spread=0.1)
        for role in roles:
            load.add_worker(self.world, role, **options)
        self.routers = [self.world.add_router(Placement.ADAPTIVE) for _ in range(num_routers)]
        self.world.connect()
        self._random = random.Random(0)

    def offer(self, rate, seconds, lengths=(64, 64), routers=None, **flow):
        """Poisson arrivals, which are refused as Admission does. The list gets None for those."""
        sent, routers = [], itertools.cycle(routers or self.routers)

        def send(prompt_tokens, output_tokens):
            router = next(routers)
            tokens = self._random.choices(range(VOCAB), k=prompt_tokens)
            record = Record((self.world.now, ""), tokens, len(tokens), Sampling(9), **flow)
            wait_s = router.supervisor.expected_wait_s(record, router.clock)
            is_refused = wait_s is None or wait_s > MAX_WAIT_S
            sent.append(
                None if is_refused else router.submit(tokens, max_tokens=output_tokens, **flow)
            )

        for at, *each in load.poisson(rate, [lengths], seconds, self._random.random()):
            self.world.after(at, send, *each)
        return sent

    def meets_targets(self, seq):
        times = [at for router in self.routers for at in router.update_times.get(seq, ())]
        return (
            not seq.num_tokens_left
            and times[0] - seq.record.arrived_at <= Targets.first_token_s
            and all(b - a <= Targets.token_gap_s for a, b in pairwise(times))
        )

    def tokens_during(self, seconds, *all_sent):
        def counts():
            served = ([seq for seq in sent if seq and seq.num_generated] for sent in all_sent)
            return [sum(len(seq.record.tokens) for seq in each) for each in served]

        before = counts()
        self.world.run_for(seconds)
        return [now - then for now, then in zip(counts(), before, strict=True)]


def check_a_light_flow_beside_a_flood(flood_flow, light_flow, **options):
    """The fleet can serve about 6 requests a second."""
    alone = Fleet(**options)
    flood = alone.offer(40, 80, **flood_flow)
    alone.world.run_for(30)
    (usual,) = alone.tokens_during(50, flood)

    fleet = Fleet(**options)
    flood, light = fleet.offer(40, 100, **flood_flow), fleet.offer(0.5, 80, **light_flow)
    fleet.world.run_for(30)
    total = sum(fleet.tokens_during(50, flood, light))
    fleet.world.run_for(20)
    assert None in flood
    assert None not in light, "a light request was refused"
    assert sum(map(fleet.meets_targets, light)) >= 0.95 * len(light), "light requests are late"
    assert total >= 0.9 * usual


@catches(Flows.find_heavy, "fraction < 1 and", "False and")
def test_a_light_tenant_meets_its_targets_beside_a_flood():
    check_a_light_flow_beside_a_flood({"tenant": "flood"}, {"tenant": "light"})


@catches(TokenBudget.protect_best_standing, "if work_left <= 0:", "if False:")
def test_a_chat_meets_its_targets_beside_a_batch_of_a_lower_priority():
    """Short prompts with long outputs make the largest steps."""
    check_a_light_flow_beside_a_flood({"priority": 1, "lengths": (16, 112)}, {})


def shares_of(fleet, lengths=((64, 64), (64, 64)), routers=(None, None)):
    first = fleet.offer(12, 100, lengths[0], routers[0], tenant="a", weight=1)
    second = fleet.offer(12, 100, lengths[1], routers[1], tenant="b", weight=3)
    fleet.world.run_for(30)
    of_first, of_second = fleet.tokens_during(70, first, second)
    return of_second / of_first


@catches(Flows.charge, "num_tokens / share.weight", "num_tokens")
def test_saturating_tenants_get_tokens_by_their_weights():
    assert shares_of(Fleet(max_running=32)) == pytest.approx(3, rel=0.1)


def test_they_do_so_through_two_routers_even_if_each_tenant_uses_only_one():
    fleet = Fleet(num_routers=2, max_running=8)
    routers = [[router] for router in fleet.routers]
    assert shares_of(fleet, routers=routers) == pytest.approx(3, rel=0.1)


@catches(Accounts.open, "if record.tenant:", "if False:")
def test_output_counts_as_well_as_prompts():
    fleet = Fleet(["mixed"], max_running=8)
    assert shares_of(fleet, [(100, 10), (10, 100)]) == pytest.approx(3, rel=0.1)


@catches(Accounts.close, "seq.num_generated_here - seq.expected_output", "0")
def test_a_wrong_guess_of_the_output_is_settled_by_later_requests():
    world, router = scene("mixed", blocks=64)
    router.supervisor.suspend(router.submit([1], max_tokens=1, tenant="a"))  # keeps the account
    sent = []
    for max_tokens in [1, 1, 300] * 30 + [1]:
        sent.append(router.submit([1], max_tokens=max_tokens, tenant="a"))
        world.run_until(lambda: not sent[-1].num_tokens_left)
    assert sum(seq.record.output_charge for seq in sent) == sum(seq.num_generated for seq in sent)


@catches(StartQueues.expected_wait_s, "flow.priority < record.priority", "False")
def test_under_overload_the_lowest_priority_is_refused_first():
    fleet = Fleet(["mixed"], max_running=8)
    urgent = fleet.offer(4, 40)
    fleet.world.run_for(25)
    batch = fleet.offer(1, 10, priority=1)
    fleet.world.run_for(10)
    assert batch
    assert not any(batch)
    assert all(urgent[-10:])


@catches(Queues.preemptible_for, "reversed(self.running)", "[]")
def test_an_urgent_request_does_not_wait_for_a_slot():
    fleet = Fleet(["mixed"], max_running=4)
    fleet.offer(10, 1, (16, 2000), priority=1)
    fleet.world.run_for(2)
    urgent = fleet.offer(2, 2, (16, 8))
    fleet.world.run_for(4)
    assert urgent
    assert all(map(fleet.meets_targets, urgent))


@catches(Flows.find_heavy, "0 if share.is_ahead else 1", "1")
def test_tenants_that_send_one_request_at_a_time_get_no_more_than_their_weights():
    world, router = scene("mixed", blocks=256, max_running=4)
    large = [router.submit([1], max_tokens=20, tenant="large", weight=15) for _ in range(200)]
    small = {f"small {number}": [] for number in range(5)}
    while large[-20].num_tokens_left:
        for tenant, sent in small.items():
            if not sent or not sent[-1].num_tokens_left:
                sent.append(router.submit([1], max_tokens=20, tenant=tenant))
        world.run_for(0.01)
        assert world.now < 100
    of_small = sum(seq.num_generated for sent in small.values() for seq in sent)
    assert sum(seq.num_generated for seq in large) / of_small == pytest.approx(3, rel=0.1)
