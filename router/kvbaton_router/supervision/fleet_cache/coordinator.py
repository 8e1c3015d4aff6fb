"""The one object through which a supervisor runs the fleet's cache."""

from kvbaton.protocol import fetch_messages as f
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.fleet_cache.fetch_rule import FetchRule
from kvbaton_router.supervision.fleet_cache.fetches import Fetches
from kvbaton_router.supervision.fleet_cache.offers import Offers
from kvbaton_router.supervision.fleet_cache.spare_copies import SpareCopies
from kvbaton_router.supervision.outbox import Outbox
from kvbaton_router.supervision.state import Worker


class CacheCoordinator:
    """Nothing here touches a sequence, so a fault in it costs at most a recompute."""

    def __init__(self, fleet: Fleet, outbox: Outbox, *, prefix_fetch: bool) -> None:
        self.rule = FetchRule(fleet, is_enabled=prefix_fetch)
        self.fetches = Fetches(fleet, self.rule, outbox)
        self.offers = Offers(fleet, self.rule, outbox)
        self.spare_copies = SpareCopies(fleet, self.rule, outbox)

    def on_message(self, worker: Worker, message: f.FetchToRouter) -> None:
        if isinstance(message, f.PrefixOffer):
            self.offers.on_offer(worker, message)
        elif isinstance(message, f.OfferEnded):
            self.offers.on_taken(worker, message)
        else:
            self.fetches.on_message(worker, message)

    def on_worker_lost(self, worker: Worker) -> None:
        self.fetches.on_worker_lost(worker)
        self.spare_copies.on_worker_lost(worker)
