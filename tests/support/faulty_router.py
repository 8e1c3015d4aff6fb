"""The `kvbaton` command for a router with a fault of its own.

Its wall clock is CLOCK_AHEAD_S ahead. With BROKEN_TELEMETRY, its observer raises at every event.
"""

import os
import time

if __name__ == "__main__":
    from kvbaton_cli.main import main
    from kvbaton_router.telemetry.observer import Observer

    true_time, ahead_s = time.time, float(os.environ.get("CLOCK_AHEAD_S", 0))
    time.time = lambda: true_time() + ahead_s
    if os.environ.get("BROKEN_TELEMETRY"):
        Observer._on_tokens = lambda *_: 1 / 0
    main()
