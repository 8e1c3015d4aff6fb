"""A fixed share of the stories of peers, tiers and audits, and proof that they notice faults."""

import re
from collections import Counter

import pytest

from kvbaton.core.fleet_cache.peer_fetches import PeerFetches
from kvbaton.core.fleet_cache.prefetcher import Prefetcher
from kvbaton.core.fleet_cache.save_scheduler import SaveScheduler
from kvbaton_router.supervision.audits.computation import Computation
from kvbaton_router.supervision.fleet_cache.fetches import Fetches
from tests.sim.cache_stories import RARE_EVENTS, run_cache_seed
from tests.support.planting import plant

SEEDS = range(300)
WRONG_KV = "a stream changed|logprobs changed"
FAULTS = {
    "a fetch used although its lease did not hold": (
        (Fetches.on_message, "commit=message.has_held", "commit=True"),
        WRONG_KV,
    ),
    "no quarantine for an abandoned fetch": (
        (PeerFetches._end, "self._pool.quarantine(read.written_blocks)", "pass"),
        "a read can write to a block that is up for reuse",
    ),
    "a block saved although it was reused during the copy": (
        (SaveScheduler.on_copied, "cache.is_unchanged(entry.blocks, entry.serial)", "True"),
        WRONG_KV,
    ),
    "all of a load cached although it ended early": (
        (Prefetcher._cache, "[: len(loaded.tiers)]", ""),
        WRONG_KV,
    ),
    "an audit on another fingerprint": (
        (Computation.fits, "worker.hello.fingerprint == self.fingerprint", "True"),
        "an audit raised a false alarm",
    ),
}


def test_every_seed_passes_and_together_they_reach_every_rare_branch():
    reached = sum(map(run_cache_seed, SEEDS), Counter())
    assert set(reached) >= RARE_EVENTS


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_for_its_own_reason(monkeypatch, fault):
    change, reason = FAULTS[fault]
    plant(monkeypatch, *change)
    with pytest.raises(AssertionError, match="--cache --seed") as failure:
        list(map(run_cache_seed, range(2000)))
    assert re.search(reason, str(failure.value.__cause__))
