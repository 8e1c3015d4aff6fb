"""What one rank's tiers count and log."""

import logging
import math
import threading
import time
from enum import StrEnum

from msgspec import Struct

log = logging.getLogger(__name__)

_LOG_PERIOD_S = 60.0


class Cause(StrEnum):
    """Why a tier failed. The values are labels of a metric."""

    CORRUPT = "corrupt"
    IO = "io"
    SLOW = "slow"


class Counts(Struct, frozen=True):
    saved_bytes: int = 0  # an entry counts once for each tier that took it
    errors: dict[Cause, int] = {}


class Stats:
    """Counts every error, and logs at most one a minute for each cause. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._saved_bytes = 0
        self._errors = dict.fromkeys(Cause, 0)
        self._logged_at = dict.fromkeys(Cause, -math.inf)

    def count_saved(self, num_bytes: int) -> None:
        with self._lock:
            self._saved_bytes += num_bytes

    def report(self, cause: Cause, what: str) -> None:
        now = time.monotonic()
        with self._lock:
            self._errors[cause] += 1
            count = self._errors[cause]
            if now - self._logged_at[cause] < _LOG_PERIOD_S:
                return
            self._logged_at[cause] = now
        log.warning("KV offload: %s (%s error %d; it costs only a recompute)", what, cause, count)

    def counts(self) -> Counts:
        with self._lock:
            return Counts(self._saved_bytes, dict(self._errors))
