"""Which tiers a worker has."""

from msgspec import Struct


class TierSettings(Struct, frozen=True, kw_only=True):
    host_bytes: int = 0  # for all of the worker's ranks together
    folder: str | None = None  # as the user gave it, so that each rank's host resolves a `~`
    disk_bytes: int = 0  # for all writers to the folder together

    @property
    def has_tiers(self) -> bool:
        return bool(self.host_bytes or self.folder)


NO_TIERS = TierSettings()
