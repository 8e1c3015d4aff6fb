"""What must happen before Ray is imported."""

import importlib.util
import os

from kvbaton.errors import SetupError


def require_ray(purpose: str) -> None:
    """Raises SetupError if Ray is not installed. Also turns off its usage reports by default."""
    if not importlib.util.find_spec("ray"):
        raise SetupError(f"{purpose} needs kvbaton[ray]; in a clone: pip install '.[ray]'")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
