"""One rank's tiers, put together."""

import logging
import math
from concurrent.futures import Future, wait

import msgspec

from kvbaton.errors import SetupError
from kvbaton.offload.disk_tier import DiskTier
from kvbaton.offload.entries import Parts, Pool
from kvbaton.offload.entry_file import HEADER_BYTES
from kvbaton.offload.folder import FULL_DISK, Folder, space_for
from kvbaton.offload.host_tier import ENTRY_OVERHEAD_BYTES, HostTier
from kvbaton.offload.loader import Loader
from kvbaton.offload.saver import Saver
from kvbaton.offload.settings import TierSettings
from kvbaton.offload.stats import Stats
from kvbaton.offload.storage import Storage
from kvbaton.offload.threads import Threads
from kvbaton.protocol.fingerprint import Fingerprint, digest

log = logging.getLogger(__name__)

CHECK_TIMEOUT_S = 10.0


class RankTiers:
    """Keeps one rank's heads of entries in host memory, on a disk, or in both.

    Any thread may make it, which starts its threads and does not touch the disk. After that only
    the event loop may call it and its parts. No trouble with a tier raises: it makes a miss.
    """

    def __init__(
        self,
        settings: TierSettings,
        pool: Pool,
        parts: Parts,
        fingerprint: Fingerprint,
        *,
        num_ranks: int = 1,
        writes_kv: bool = True,
    ) -> None:
        self.stats = Stats()
        self.host = HostTier(settings.host_bytes // num_ranks)
        self.disk: DiskTier | None = None
        if settings.folder:
            folder = Folder(settings.folder)
            name = digest(msgspec.json.encode(fingerprint, order="sorted"))
            self.disk = DiskTier(folder, settings.disk_bytes, name, parts, self.stats)
        storage = Storage(pool, parts, self.host, self.disk, self.stats)
        self.loader = Loader(storage)
        self.saver = Saver(storage, writes_kv=writes_kv)
        self.num_blocks = _num_blocks(settings, parts, num_ranks)  # that the larger tier holds
        self._marker = Threads("disk-mark", 1 if self.disk else 0)
        self._marking: Future[None] | None = None

    def distrust(self, origins: list[str]) -> None:
        """From now on, no load of this rank uses KV with one of those origins.

        Other workers learn of it once the markers are on the disk, which nobody waits for.
        """
        for origin in origins:
            self.host.distrust(origin)
            if self.disk:
                self.disk.markers.add(origin)
        if self.disk:
            if self._marking:
                self._marker.cancel(self._marking)
            self._marking = self._marker.submit(self.disk.publish_markers)


def check_folder(given: str, *, is_restart: bool) -> None:
    """Raises SetupError if the folder cannot be written, unless that is likely to pass.

    A worker that replaces another only warns, since streams may be waiting for it.
    """
    trial = Threads("disk-check", 1).submit(Folder(given).try_writing)
    wait([trial], CHECK_TIMEOUT_S)
    if not trial.done():
        log.warning("--kv-offload-dir %s has not answered in %g s", given, CHECK_TIMEOUT_S)
        return
    try:
        trial.result()
    except OSError as error:
        problem = f"--kv-offload-dir {given} cannot be written: {error}"
        if not (is_restart or error.errno in FULL_DISK):
            raise SetupError(problem) from error
        log.warning("%s; no prefix is saved there until it can", problem)


def check_sizes(settings: TierSettings, parts: Parts, num_ranks: int) -> None:
    """Raises SetupError for a tier that could never give a hit, since no entry fits into it."""
    entries = {
        "one block of this model's KV": parts.kv,
        "this model's recurrent state": parts.state,
    }
    for entry, part in entries.items():
        if part is None:
            continue
        host_bytes = num_ranks * (part.num_bytes + ENTRY_OVERHEAD_BYTES)
        if 0 < settings.host_bytes < host_bytes:
            raise SetupError(f"--kv-host-gib is too small for {entry}, of {host_bytes:,} bytes")
        disk_bytes = space_for(HEADER_BYTES + part.num_heads * part.head_bytes)
        if settings.folder and settings.disk_bytes < disk_bytes:
            raise SetupError(f"--kv-offload-gib is too small for {entry}, of {disk_bytes:,} bytes")


def _num_blocks(settings: TierSettings, parts: Parts, num_ranks: int) -> int:
    kv = parts.kv
    largest_part_bytes = math.ceil(kv.num_heads / num_ranks) * kv.head_bytes
    in_host = settings.host_bytes // num_ranks // (largest_part_bytes + ENTRY_OVERHEAD_BYTES)
    if not settings.folder:
        return in_host
    header_bytes = min(num_ranks, kv.num_heads) * HEADER_BYTES
    on_disk = settings.disk_bytes // space_for(kv.num_heads * kv.head_bytes + header_bytes)
    return max(in_host, on_disk)
