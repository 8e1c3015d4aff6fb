"""The signals that stop `serve`, and what they do until it has children to drain."""

import os
import signal
import sys


def stop_signals() -> list[signal.Signals]:
    """SIGHUP is among them unless it is ignored, as it is under nohup."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGTERM, signal.SIGINT]
    return [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]


def exit_at_once_on_stop() -> None:
    """Makes a stop exit 0 without cleaning up, and so without waiting for a download's threads."""
    for signum in stop_signals():
        signal.signal(signum, lambda *_: os._exit(0))


def unwind_on_stop() -> None:
    """Makes a stop exit 0 by raising SystemExit, so that context managers clean up."""
    for signum in stop_signals():
        signal.signal(signum, lambda *_: sys.exit(0))
