"""The log's format, and a handler that never makes a service wait for the log's reader."""

import atexit
import logging
import os
import sys
from typing import NamedTuple, NoReturn

from pythonjsonlogger.msgspec import MsgspecFormatter

from kvbaton.net.request_id import REQUEST_ID
from kvbaton_cli.runtime.outlet import Outlet

_STDERR = 2
_FLUSH_S = 2.0


class Settings(NamedTuple):
    level: str
    format: str = "text"


def configure(settings: Settings, service: str) -> None:
    """Sends this process's log to standard error. `service` names the process in each line."""
    level = settings.level
    handler = _Handler()
    handler.addFilter(_add_request_id)
    handler.setFormatter(_json(service) if settings.format == "json" else _Text(service))
    libraries_level = logging.WARNING if level in ("debug", "info") else level.upper()
    logging.basicConfig(level=libraries_level, handlers=[handler])
    logging.captureWarnings(True)
    for package in ("kvbaton", "kvbaton_router", "kvbaton_controller", "kvbaton_cli"):
        logging.getLogger(package).setLevel(level.upper())


def say(line: str) -> None:
    """Writes a plain line to standard error, in order with the log and whatever its level."""
    if handler := _own_handler():
        handler.outlet.put(line)
    else:
        print(line, file=sys.stderr)


def exit_now(status: int) -> NoReturn:
    """Ends the process with no teardown, once the log is written or two seconds have passed."""
    _flush()
    os._exit(status)


@atexit.register
def _flush() -> None:
    """`logging.shutdown` would not do: it forgets our handler once a library calls dictConfig."""
    if handler := _own_handler():
        handler.outlet.flush(_FLUSH_S)


def _own_handler() -> "_Handler | None":
    return next((each for each in logging.root.handlers if isinstance(each, _Handler)), None)


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.outlet = Outlet(_STDERR, self._describe_gap)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.outlet.put(self.format(record))
        except Exception:
            self.outlet.put(f"cannot format a log line of {record.pathname}:{record.lineno}")

    def _describe_gap(self, count: int) -> str:
        message = f"{count} log lines were dropped, because the log was not read fast enough"
        record = logging.LogRecord(__name__, logging.WARNING, __file__, 0, message, None, None)
        return self.format(record)


def _add_request_id(record: logging.LogRecord) -> bool:
    if request_id := REQUEST_ID.get():
        vars(record).setdefault("request_id", request_id)
    return True


def _json(service: str) -> logging.Formatter:
    return MsgspecFormatter(
        ["levelname", "name", "message"],
        rename_fields={"levelname": "level", "name": "logger"},
        static_fields={"service": service},
        timestamp="time",
    )


class _Text(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__(f"%(asctime)s %(levelname)s {service}: %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        request_id = vars(record).get("request_id")
        return f"{line} ({request_id})" if request_id else line
