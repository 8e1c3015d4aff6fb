"""The secret that routers, workers and the operator's tools share."""

import contextlib
import logging
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from kvbaton.errors import SetupError
from kvbaton.net.auth import MAX_TOKENS, Tokens
from kvbaton.text_files import read_text

log = logging.getLogger(__name__)

VARIABLE = "KVBATON_CLUSTER_TOKEN"
FILE_VARIABLE = "KVBATON_CLUSTER_TOKEN_FILE"
_MAX_FILE_BYTES = 4096


def _configured_tokens() -> list[str]:
    """The variable holds one token, and comes before the file, which holds one on each line."""
    if token := os.environ.get(VARIABLE, "").strip():  # a secret made from a file ends in a newline
        return [token]
    if not (name := os.environ.get(FILE_VARIABLE)):
        return []
    path = Path(name)
    if not path.is_file():
        raise SetupError(
            f"the cluster token is missing: there is no file {path} ({FILE_VARIABLE}). In "
            "Kubernetes, check that the Secret exists and has the key named in the chart's values"
        )
    text = read_text(path) if path.stat().st_size <= _MAX_FILE_BYTES else ""
    tokens = [line.strip() for line in text.splitlines() if line.strip()]
    if not (0 < len(tokens) <= MAX_TOKENS and all(map(str.isprintable, tokens))):
        raise SetupError(f"{path} must hold 1 to {MAX_TOKENS} cluster tokens, one on each line")
    return tokens


def _published_path(admin_port: int) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(state).expanduser() / "kvbaton" / f"token-{admin_port}"


def required() -> Tokens:
    """A service's tokens. Raises SetupError if none is configured.

    A file is read again at each use, so tokens can be rotated without a restart.
    """
    last = _configured_tokens()
    if not last:
        raise SetupError(f"set {VARIABLE} to one secret for the routers and all workers")

    def current() -> list[str]:
        nonlocal last
        with contextlib.suppress(SetupError, OSError):  # an uninstall deletes it during the drain
            last = _configured_tokens()
        return last

    return current


def find(admin_port: int) -> str:
    """A tool's token: the configured one, or else that of this user's `serve` on that port."""
    with contextlib.suppress(OSError):
        tokens = _configured_tokens()
        return tokens[0] if tokens else _published_path(admin_port).read_text()
    raise SetupError(f"set {VARIABLE}: no `kvbaton serve` of yours has admin port {admin_port}")


@contextlib.contextmanager
def published(admin_port: int) -> Iterator[str]:
    """The token of `serve`: the configured one, or a new one. Meanwhile `find` can read it."""
    tokens = _configured_tokens()
    token = tokens[0] if tokens else secrets.token_urlsafe(32)
    path = _published_path(admin_port)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.touch(mode=0o600)
        path.write_text(token)
    except OSError as error:
        log.warning("cannot write %s (%s); set %s to use /admin", path, error.strerror, VARIABLE)
    try:
        yield token
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
