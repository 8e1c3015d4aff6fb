"""A fixed share of the stories with all features, and faults that take several of them to show."""

import re
from collections import Counter

import pytest

from kvbaton.core.distrust import DistrustedKv
from kvbaton_router.supervision.audits.investigation import Investigation
from kvbaton_router.supervision.fleet_cache.fetch_rule import FetchRule
from tests.sim.crossed_stories import LEFT_FOR_FAULTS, RARE_EVENTS, run_crossed_seed
from tests.support.planting import plant

SEEDS = range(24)
FAULTS = {
    "a distrusted checkpoint of several pages that stays cached": (
        (
            DistrustedKv.drop,
            "self._is_in_doubt(entry",
            "len(entry.blocks) == 1 and self._is_in_doubt(entry",
        ),
        "distrusted KV is still cached",
    ),
    "a cache examined without the request's adapter": (
        (Investigation._compute_from_cache, "=True)", "=True); computation.record.adapter = None"),
        "an audit blamed a sound worker",
    ),
    "a fetch from another fingerprint": (
        (FetchRule.allows, "holder.hello.fingerprint == fetcher.hello.fingerprint", "True"),
        "stream changed|logprobs changed",
    ),
}


def test_every_seed_passes_and_in_one_story_every_feature_has_acted():
    reached = sum(map(run_crossed_seed, SEEDS), Counter())
    assert set(reached) >= RARE_EVENTS - {LEFT_FOR_FAULTS}  # that takes one story in about forty


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_for_its_own_reason(monkeypatch, fault):
    change, reason = FAULTS[fault]
    plant(monkeypatch, *change)
    with pytest.raises(AssertionError, match="--crossed --seed") as failure:
        list(map(run_crossed_seed, range(500)))
    assert re.search(reason, str(failure.value.__cause__))
