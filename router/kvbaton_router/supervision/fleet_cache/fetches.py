"""Finds a holder for each prefix that a worker wants, and carries the messages between the two.

`kvbaton/protocol/fetch_messages.py` shows their order.
"""

import itertools
from dataclasses import dataclass

from kvbaton.protocol import fetch_messages as f
from kvbaton.protocol.prefix_query import PrefixQuery
from kvbaton.protocol.prefixes import PREFIX_KEY_BLOCKS, prefix_keys
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.fleet_cache.fetch_rule import FetchRule
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.state import Worker

_HOLDERS_TRIED = 8  # for each length of a prefix


@dataclass(eq=False, slots=True)
class _Fetch:
    id: int  # on the holder's link
    fetcher: Worker
    fetcher_id: int  # on the fetcher's link
    holder: Worker
    lease: f.PrefixLease | None = None


class Fetches:
    """Ends each fetch with one FetchEnded, unless its fetcher has given it up or is lost.

    It has no deadline of its own, since the fetcher has one. A message about a fetch that has ended
    is dropped.
    """

    def __init__(self, fleet: Fleet, rule: FetchRule, outbox: Outbox) -> None:
        self.open: dict[int, _Fetch] = {}  # by id
        self._by_fetcher: dict[tuple[Worker, int], _Fetch] = {}
        self._ids = itertools.count()
        self._fleet = fleet
        self._rule = rule
        self._outbox = outbox

    def on_message(self, worker: Worker, message: f.AboutFetch) -> None:
        if isinstance(message, f.PrefixWanted):
            self._on_wanted(worker, message)
        elif isinstance(message, f.PrefixRead):
            if fetch := self._by_fetcher.get((worker, message.fetch_id)):
                self._on_read(fetch, ok=message.ok)
        elif (fetch := self.open.get(message.fetch_id)) and fetch.holder is worker:
            if isinstance(message, f.PrefixLease):
                self._on_lease(fetch, message)
            elif isinstance(message, f.LeaseChecked):
                self._end(fetch, commit=message.has_held)

    def on_worker_lost(self, worker: Worker) -> None:
        for fetch in list(self.open.values()):
            if worker in (fetch.fetcher, fetch.holder):
                self._end(fetch, commit=False)

    def _on_wanted(self, fetcher: Worker, wanted: f.PrefixWanted) -> None:
        if wanted.donor:
            holder = self._donor_if_needed(fetcher, wanted)
        else:
            holder = self._choose_holder(fetcher, wanted.query)
        if holder is None:
            self._outbox.send(fetcher, f.FetchEnded(wanted.fetch_id))
            return
        if self._fleet.breakers.is_open(holder, fetcher):
            self._fleet.breakers.on_probe(holder, fetcher, self._fleet.now)
        fetch = _Fetch(next(self._ids), fetcher, wanted.fetch_id, holder)
        self.open[fetch.id] = self._by_fetcher[fetcher, fetch.fetcher_id] = fetch
        self._outbox.send(holder, f.LeasePrefix(fetch.id, wanted.query))

    def _choose_holder(self, fetcher: Worker, query: PrefixQuery) -> Worker | None:
        """Returns one that has the most beyond the fetcher's hit, from that hit's end on."""
        keys = _keys_beyond_hit(query)
        for key in reversed(keys):
            holders = self._fleet.prefixes.workers_by_key.get(key, ())
            for holder in itertools.islice(holders, _HOLDERS_TRIED):
                joins_on = holder.has_prefix_gaps or keys[0] in holder.prefix_keys
                if joins_on and self._rule.allows(fetcher, holder):
                    return holder
        return None

    def _donor_if_needed(self, fetcher: Worker, wanted: f.PrefixWanted) -> Worker | None:
        """A prefix that a staying worker keeps too is not worth a copy."""
        donor = self._fleet.workers.get(wanted.donor)
        if donor is None or not self._rule.allows(fetcher, donor):
            return None
        keys = _keys_beyond_hit(wanted.query)
        holders = self._fleet.prefixes.workers_by_key.get(keys[-1], ()) if keys else ()
        for holder in holders:
            stays = holder.ready and not holder.status.leaving
            has_all = holder.has_prefix_gaps or holder.prefix_keys.issuperset(keys)
            if stays and has_all and self._rule.allows(fetcher, holder):
                return None
        return donor

    def _on_lease(self, fetch: _Fetch, lease: f.PrefixLease) -> None:
        if not lease.end:
            self._end(fetch, commit=False)
            return
        fetch.lease = lease
        read = f.ReadPrefix(fetch.fetcher_id, fetch.holder.hello.endpoint, lease)
        self._outbox.send(fetch.fetcher, read)

    def _on_read(self, fetch: _Fetch, *, ok: bool) -> None:
        breakers = self._fleet.breakers
        if ok and fetch.lease:
            breakers.on_success(fetch.holder, fetch.fetcher)
            check = f.CheckLease(fetch.id, fetch.lease.blocks, fetch.lease.serial)
            self._outbox.send(fetch.holder, check)
        else:
            if fetch.lease:  # a holder that was slow to answer says nothing about reads
                breakers.on_failure(fetch.holder, fetch.fetcher, self._fleet.now)
            self._forget(fetch)

    def _end(self, fetch: _Fetch, *, commit: bool) -> None:
        self._forget(fetch)
        self._outbox.send(fetch.fetcher, f.FetchEnded(fetch.fetcher_id, commit))

    def _forget(self, fetch: _Fetch) -> None:
        del self.open[fetch.id]
        del self._by_fetcher[fetch.fetcher, fetch.fetcher_id]


def _keys_beyond_hit(query: PrefixQuery) -> list[int]:
    return prefix_keys(query.hashes)[query.num_hits // PREFIX_KEY_BLOCKS :]
