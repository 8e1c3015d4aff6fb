"""Markers on the disk, each of which says that an origin's KV until some time must not be used."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from kvbaton.offload.folder import Folder, names_in
from kvbaton.protocol.fingerprint import digest

CLOCK_SKEW_S = 5
MAX_MARKERS = 256
_EVERYONE = "all"
# A marker is an empty file, so one listing reads them all, and a full disk can usually take one.
_NAME = re.compile(rf"([0-9a-f]{{32}}|{_EVERYONE})-([0-9]{{1,12}})")

# Until which Unix time entries are distrusted, by the digest of an origin or by _EVERYONE.
Distrust = Mapping[str, int]


class Markers:
    """Joins what this rank has been told to distrust with what other workers have left on the disk.

    Only the event loop may call `add`, which takes effect at once and does not touch the disk. The
    other methods are for the disk's threads, and may raise OSError.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._path = f"{folder.root}/distrusted"
        self._own: Distrust = {}  # it is replaced and never changed, since other threads read it

    def add(self, origin: str) -> None:
        until = int(time.time()) + 1 + CLOCK_SKEW_S
        self._own = _bounded(_joined(self._own, {digest(origin.encode()): until}))

    def read(self) -> Distrust:
        return _joined(_parse(names_in(self._path)), self._own)

    def publish(self) -> None:
        """Writes those of this rank's markers that the disk lacks, and drops needless ones."""
        if not self._own:
            return
        names = set(filter(_NAME.fullmatch, names_in(self._path)))
        distrust = _bounded(_joined(_parse(list(names)), self._own))
        wanted = {f"{who}-{until}" for who, until in distrust.items()}
        for name in wanted - names:
            os.close(self._folder.create(f"{self._path}/{name}", os.O_WRONLY))
        for name in names - wanted:
            Path(self._path, name).unlink(missing_ok=True)


def covers(distrust: Distrust, origins: frozenset[str], written_at: float) -> bool:
    if not distrust:
        return False
    suspects = [_EVERYONE, *(digest(origin.encode()) for origin in origins)]
    return any(written_at <= distrust[who] for who in suspects if who in distrust)


def _parse(names: list[str]) -> Distrust:
    distrust: dict[str, int] = {}
    for match in filter(None, map(_NAME.fullmatch, names)):
        who, until = match.groups()
        distrust[who] = max(int(until), distrust.get(who, 0))
    return distrust


def _joined(first: Distrust, second: Distrust) -> Distrust:
    return {who: max(first.get(who, 0), second.get(who, 0)) for who in {*first, *second}}


def _bounded(distrust: Distrust) -> Distrust:
    """Replaces the oldest markers by one for every origin, so that nothing is trusted again."""
    until_all = distrust.get(_EVERYONE, 0)
    if len(distrust) > MAX_MARKERS:
        until_all = max(until_all, sorted(distrust.values())[-MAX_MARKERS])
    kept = {who: until for who, until in distrust.items() if until > until_all}
    return kept | {_EVERYONE: until_all} if until_all else kept
