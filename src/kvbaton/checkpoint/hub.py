"""Gets a model's files from the Hugging Face hub, or from its cache if the hub does not answer."""

import logging
import threading
from concurrent.futures import Future
from pathlib import Path

from kvbaton.errors import SetupError

log = logging.getLogger(__name__)

_UNCACHED_TIMEOUT_S = 300.0


class _NotDelivered(SetupError):
    """The hub or the cache failed, as against a refusal of the model's name or revision."""

    def __init__(self, repository: str, cause: str) -> None:
        super().__init__(
            f"cannot get the model {repository}: it is not a folder, not in the local cache, "
            f"and the hub did not deliver it ({cause})"
        )
        self.cause = cause


def fetch_small_files(
    repository: str, revision: str | None, names: list[str], optional: list[str]
) -> Path:
    """Resolves `revision` and returns its commit's folder, within a bounded time.

    With a copy in the cache it waits only for the hub client's HF_HUB_ETAG_TIMEOUT, by default
    10 s. The client's own look-ups of a revision and of its files have no timeout.
    A copy that lacks only files of `optional` still counts.
    """
    from huggingface_hub import constants

    cached = _find_cached(repository, revision, names)
    timeout_s = constants.HF_HUB_ETAG_TIMEOUT if cached else _UNCACHED_TIMEOUT_S
    fetched: Future[Path] = Future()

    def fetch() -> None:
        try:
            fetched.set_result(download(repository, revision, names + optional))
        except Exception as error:
            fetched.set_exception(error)

    threading.Thread(target=fetch, name="hub", daemon=True).start()
    try:
        return fetched.result(timeout_s)
    except TimeoutError:
        cause = f"no answer within {timeout_s:g} s"
    except _NotDelivered as error:
        cause = error.cause
    if cached is None:
        raise _NotDelivered(repository, cause)
    log.warning("using the cached commit %s of %s (%s)", cached.name, repository, cause)
    return cached


def download(
    repository: str, revision: str | None, names: list[str], *, show_progress: bool = False
) -> Path:
    """Returns the commit's folder. A name that the repository lacks is left out."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if show_progress:
        enable_progress_bars()
    else:
        disable_progress_bars()
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=names))
    except errors.GatedRepoError as error:
        cause = "it is gated; accept its terms on the hub and set HF_TOKEN"
        raise SetupError(f"cannot get the model {repository}: {cause}") from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"the model {repository} has no revision {revision}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise SetupError(
            f"unknown model {repository}: it is neither a folder nor a repository on the hub "
            "(a private one needs HF_TOKEN)"
        ) from error
    except Exception as error:  # the hub client's network errors share no base class
        raise _NotDelivered(repository, " ".join(str(error).split())) from error


def _find_cached(repository: str, revision: str | None, names: list[str]) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        found = snapshot_download(
            repository, revision=revision, allow_patterns=names, local_files_only=True
        )
    except (OSError, ValueError):  # absent or incomplete, or a bad name that the download reports
        return None
    return Path(found)
