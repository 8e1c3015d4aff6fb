"""The places between which a rank copies entries."""

from dataclasses import dataclass

from kvbaton.offload.disk_tier import DiskTier
from kvbaton.offload.entries import Parts, Pool
from kvbaton.offload.host_tier import HostTier
from kvbaton.offload.stats import Stats


@dataclass(frozen=True)
class Storage:
    """What a rank's loader and saver share. Each field's class says which threads may use it."""

    pool: Pool
    parts: Parts
    host: HostTier  # it has no room if there is no such tier
    disk: DiskTier | None
    stats: Stats
