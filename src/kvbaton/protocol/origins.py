"""Names for where KV came from, so that all that an audit puts in doubt can be found and dropped.

An *origin* is one generation of one worker's cache. A worker that loses its cache to an audit
begins a new generation. So an origin that is distrusted stays so for ever, and KV that names it is
refused whenever it turns up.
"""

from collections.abc import Iterable

Origins = frozenset[str]
NO_ORIGINS: Origins = frozenset()
_MAX_PASSED_ON = 128


def origin_of(worker_id: str, generation: int) -> str:
    return f"{worker_id}/{generation}" if generation else worker_id


def worker_id_of(origin: str) -> str:
    worker_id, _, _ = origin.partition("/")
    return worker_id


def generation_of(origin: str) -> int:
    _, _, generation = origin.partition("/")
    return int(generation) if generation.isdecimal() else 0


def passed_on(origins: Origins) -> tuple[str, ...]:
    """Lists them for a message or a tier. A prefix that outlives many workers loses some."""
    return tuple(sorted(origins)[:_MAX_PASSED_ON])


def stated_by(own_origin: str, origins: Origins) -> tuple[str, ...]:
    """Lists the origins of KV that a worker gives to a peer. `with_source` reads them."""
    goes_without_saying = own_origin == worker_id_of(own_origin)
    return passed_on(origins) if goes_without_saying else (own_origin, *passed_on(origins))


def with_source(stated: Iterable[str], source_id: str) -> Origins:
    """A source that states no generation of its own is in its first."""
    origins = frozenset(stated)
    return origins if source_id in map(worker_id_of, origins) else origins | {source_id}
