"""The messages by which one worker copies a prefix from another's cache. The router relays them.

    fetcher                    router                     holder
      PrefixWanted -->           |  LeasePrefix -->
      <-- ReadPrefix             |  <-- PrefixLease
      PrefixRead -->             |  CheckLease -->        after the fetcher has read by NIXL
      <-- FetchEnded(commit)     |  <-- LeaseChecked

The router can end a fetch at any point, with a FetchEnded that has no commit. On the fetcher's link
a `fetch_id` is the fetcher's, and on the holder's link it is the router's. None is used twice.

They go only to peers with the feature PREFIX_FETCH.
"""

from kvbaton.protocol.message_parts import Endpoint, Message
from kvbaton.protocol.prefix_query import PrefixQuery
from kvbaton.protocol.record import Count


class AboutFetch(Message):
    fetch_id: int


class PrefixWanted(AboutFetch):
    """The worker has set blocks aside for more of a prefix, and asks for a holder."""

    query: PrefixQuery
    donor: str = ""  # the draining worker that has offered it, if no sequence waits for it


class LeasePrefix(AboutFetch):
    """Answer with a PrefixLease on the longest hit that the cache has."""

    query: PrefixQuery


class PrefixLease(AboutFetch):
    """Names cached blocks, which the holder may still evict. The default says that it has none."""

    end: Count = 0  # the length of the hit in blocks
    blocks: list[Count] = []  # of the entries in `PrefixQuery.places(end)`
    serial: int = 0  # the cache's, when the lease was made
    origins: tuple[str, ...] = ()  # as `origins.stated_by` lists them


class ReadPrefix(AboutFetch):
    """Read a holder's lease, and answer with PrefixRead."""

    source: Endpoint
    lease: PrefixLease


class PrefixRead(AboutFetch):
    """The read has ended. If it is not `ok`, the fetcher has given the fetch up."""

    ok: bool


class CheckLease(AboutFetch):
    """Answer with LeaseChecked. It repeats the lease, so that the holder need remember nothing."""

    blocks: list[Count]
    serial: int


class LeaseChecked(AboutFetch):
    has_held: bool  # no block was evicted since the lease, so what was read is valid


class FetchEnded(AboutFetch):
    commit: bool = False  # the lease has held, so the blocks may enter the prefix cache


class PrefixOffer(Message):
    """A draining worker's most used prefixes. The router passes it to the one that takes them."""

    donor: str
    prefixes: list[list[bytes]]  # the hashes of each one's blocks


class OfferPassedOn(Message):
    """The router has found a worker to take the offer, so the donor should stay."""


class OfferEnded(Message):
    """The offered prefixes have been fetched, or will not be. The donor may exit."""

    donor: str


class MarkCopy(Message):
    """Two workers have the prefix that ends with this block. One keeps it, and one's is spare."""

    block_hash: bytes
    is_spare: bool


FetchToWorker = (
    LeasePrefix
    | ReadPrefix
    | CheckLease
    | FetchEnded
    | PrefixOffer
    | OfferPassedOn
    | OfferEnded
    | MarkCopy
)
FetchToRouter = PrefixWanted | PrefixLease | PrefixRead | LeaseChecked | PrefixOffer | OfferEnded
