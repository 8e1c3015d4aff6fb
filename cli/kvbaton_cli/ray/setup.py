"""What comes before any use of Ray."""

import importlib.util
import os

from kvbaton.errors import SetupError


def require_ray(purpose: str) -> None:
    if not importlib.util.find_spec("ray"):
        raise SetupError(f"{purpose} needs Ray: pip install 'kvbaton[ray]'")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
