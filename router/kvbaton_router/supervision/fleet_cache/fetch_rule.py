"""Says when a worker should fetch a prefix, and so how much work a start there would be."""

from kvbaton.core.step_time import PRIOR_TOKEN_S
from kvbaton.protocol.features import Feature
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.prefixes import PrefixMatch
from kvbaton_router.supervision.state import Worker

# Of computing a token. It is not 0, so that a worker's own hit wins where the load is equal.
_LEAST_FETCH_COST = 1 / 64
_TIER_COST = 1 / 16


class FetchRule:
    """A worker fetches from any peer with its fingerprint, unless it has measured that as slow."""

    def __init__(self, fleet: Fleet, *, is_enabled: bool) -> None:
        self._fleet = fleet
        self._is_enabled = is_enabled

    def fetches_at_all(self, worker: Worker) -> bool:
        has_feature = Feature.PREFIX_FETCH in worker.hello.features
        return self._is_enabled and has_feature and _fetch_cost(worker) < 1

    def allows(self, fetcher: Worker, holder: Worker) -> bool:
        return (
            holder is not fetcher
            and self.fetches_at_all(fetcher)
            and Feature.PREFIX_FETCH in holder.hello.features
            and holder.hello.fingerprint == fetcher.hello.fingerprint
            and self._fleet.breakers.allows_probe(holder, fetcher, self._fleet.now)
        )


class PrefillWork:
    """Estimates the work of one sequence's start on each worker, in computed tokens."""

    def __init__(self, match: PrefixMatch, rule: FetchRule) -> None:
        self._match = match
        self._rule = rule

    def num_fetchable_tokens(self, worker: Worker) -> int:
        """Counts the tokens that peers could add to the worker's own hit."""
        match = self._match
        if not any(self._rule.allows(worker, holder) for holder in match.longest_holders):
            return 0
        return match.num_cached_tokens - match.num_hit_tokens(worker)

    def on(self, worker: Worker) -> int:
        match = self._match
        num_fetched = self.num_fetchable_tokens(worker)
        num_in_pools = match.num_hit_tokens(worker) + num_fetched
        num_loaded = max(0, match.num_offloaded_tokens(worker) - num_in_pools)
        saved = num_fetched * (1 - _fetch_cost(worker)) + num_loaded * (1 - _TIER_COST)
        return match.num_uncached_tokens(worker) - int(saved)


def _fetch_cost(worker: Worker) -> float:
    """Returns the time to fetch a token's KV, over the time to compute it."""
    status = worker.status
    return max(_LEAST_FETCH_COST, status.fetch_token_s / (status.prompt_token_s or PRIOR_TOKEN_S))
