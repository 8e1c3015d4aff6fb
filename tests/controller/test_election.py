import random

from kvbaton_controller.cluster import ClusterError
from kvbaton_controller.election import LEASE_S, Election


class Lease:
    holder, version = "", 0

    def lease(self, _):
        return self.holder, str(self.version)

    def set_lease(self, _, version, holder, __):
        if version != str(self.version):
            raise ClusterError("conflict", 409)
        self.holder, self.version = holder, self.version + 1


def test_there_are_never_two_leaders_however_their_clocks_and_pauses_fall():
    choose, lease = random.Random(0), Lease()
    skews = {Election(lease, "", name): choose.uniform(0, 1e6) for name in "abc"}
    paused_until, leaders = dict.fromkeys(skews, 0), set()
    for now in range(5000):
        for each, skew in skews.items():
            if now >= paused_until[each]:
                each.campaign(now + skew)
                paused_until[each] = now + choose.choice([0] * 20 + [9, 14, 16, 60])
            leading = {one for one, skew in skews.items() if one.is_leader(now + skew)}
            assert len(leading) <= 1
            leaders |= leading
    assert len(leaders) == 3


def test_a_standby_takes_over_at_once_from_a_leader_that_resigns_and_later_from_a_dead_one():
    lease = Lease()
    first, second = Election(lease, "", "a"), Election(lease, "", "b")
    first.campaign(0)
    second.campaign(0)
    first.resign()
    second.campaign(1)
    assert (first.is_leader(1), second.is_leader(1)) == (False, True)
    for now, leads in ((2, False), (1 + LEASE_S, False), (2 + LEASE_S, True)):
        first.campaign(now)
        assert first.is_leader(now) == leads
