"""The `kvbaton` command with a router that observes nothing: telemetry is compared with it."""

from unittest import mock

from kvbaton_cli.main import main
from kvbaton_router.telemetry.observer import Observer

if __name__ == "__main__":
    nothing = dict.fromkeys(("follow", "on_actions", "end"), lambda *_: None)
    with mock.patch.multiple(Observer, **nothing):  # type: ignore[call-overload]
        main()
