"""Finds a worker to take the prefixes that a draining one offers."""

from typing import NamedTuple

from kvbaton.protocol.fetch_messages import OfferEnded, OfferPassedOn, PrefixOffer
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.fleet_cache.fetch_rule import FetchRule
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.state import Worker


class _Offer(NamedTuple):
    message: PrefixOffer
    taker: Worker


class Offers:
    """Passes each offer to one ready worker, and to another if that one leaves before it is done.

    The donor is told when its offer has been taken, or at once if no worker can take it.
    """

    def __init__(self, fleet: Fleet, rule: FetchRule, outbox: Outbox) -> None:
        self.open: dict[Worker, _Offer] = {}  # by donor
        self._fleet = fleet
        self._rule = rule
        self._outbox = outbox

    def on_offer(self, donor: Worker, offer: PrefixOffer) -> None:
        workers = self._fleet.workers.values()
        takers = [each for each in workers if each.ready and self._rule.allows(each, donor)]
        if not takers:
            self._end(donor)
            return
        taker = min(takers, key=_taker_rank)
        self.open[donor] = _Offer(offer, taker)
        self._outbox.send(taker, offer)
        self._outbox.send(donor, OfferPassedOn())

    def on_taken(self, taker: Worker, ended: OfferEnded) -> None:
        donor = self._fleet.workers.get(ended.donor)
        if donor in self.open and self.open[donor].taker is taker:
            self._end(donor)

    def advance(self) -> None:
        for donor, (message, taker) in list(self.open.items()):
            if not self._fleet.is_connected(donor):
                del self.open[donor]
            elif not (taker.ready and self._fleet.is_connected(taker)):
                self.on_offer(donor, message)

    def _end(self, donor: Worker) -> None:
        self.open.pop(donor, None)
        self._outbox.send(donor, OfferEnded(donor.hello.id))


def _taker_rank(worker: Worker) -> tuple[bool, float]:
    """The lowest is the best: one that stays, and then the one with the emptiest cache."""
    return worker.status.leaving, len(worker.prefix_keys) / worker.hello.endpoint.blocks
