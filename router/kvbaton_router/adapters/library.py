"""Which name stands for which adapter, by --lora-modules and by the file of --adapters."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from kvbaton.checkpoint.files import stamp_of
from kvbaton.errors import SetupError
from kvbaton.models.adapters.peft_files import PeftAdapter
from kvbaton_router.adapters.copies import AdapterCopies, AdapterCopy
from kvbaton_router.followed_file import POLL_PERIOD_S, FollowedFile, read_yaml
from kvbaton_router.served import ServedModel
from kvbaton_router.settings import AdapterSettings

log = logging.getLogger(__name__)

_MAX_ADAPTERS = 1024  # in the file; each takes up to two file descriptors
_MAX_DOWNLOADS = 4
_START_WAIT_S = 60.0  # then the router serves, and the rest come when they are loaded
_CHECK_PERIOD_S = 4 * POLL_PERIOD_S
_RETRY_PERIOD_S = 60.0  # for an adapter that was refused, and whose files are as they were


class _File(Struct, forbid_unknown_fields=True):
    adapters: Annotated[list[AdapterSettings], Meta(max_length=_MAX_ADAPTERS)] | None


def _read_file(path: Path) -> dict[str, AdapterSettings]:
    by_name: dict[str, AdapterSettings] = {}
    fields = ("adapters", *AdapterSettings.__struct_fields__)
    for entry in read_yaml(path, _File, fields).adapters or []:
        if by_name.setdefault(entry.name, entry) is not entry:
            raise SetupError(f"{path} has two adapters named {entry.name!r}")
    return by_name


class _Version(NamedTuple):
    """An entry of the file. One on the hub is loaded again only when the entry itself changes."""

    entry: AdapterSettings
    is_folder: bool
    stamp: str  # of its files


@dataclass
class _Attempt:
    """The latest try to load one entry of the file."""

    version: _Version
    task: asyncio.Task[None] = field(init=False)
    ended_at: float = math.inf
    fault: str | None = None  # until it ends, that of the attempt before


class AdapterLibrary:
    """Keeps `by_name` up to date. That is replaced and never changed, so any thread may read it.

    An adapter of --lora-modules is loaded once, and a fault in it raises a SetupError. An entry of
    the file is loaded again when it changes, or the files in its folder do. A fault there is only
    logged, and the name keeps what it had: one team's adapter must not stop the others' router.
    Each name also keeps the version before its current one, for the streams that began with that
    and are resumed or taken over here.
    """

    def __init__(
        self,
        models: Sequence[ServedModel],
        lora_modules: Sequence[AdapterSettings],
        path: Path | None,
    ) -> None:
        self.by_name: Mapping[str, AdapterCopy] = {}
        self.copies = {model.name: AdapterCopies() for model in models}
        self._models = models
        self._taken_names = {name for model in models for name in model.names}
        self._attempts: dict[str, _Attempt] = {}  # by name
        self._previous: dict[str, AdapterCopy] = {}  # by name; this keeps them in `copies`
        # These are apart, so that a silent hub holds up no folder. An exit waits for neither.
        self._folder_thread = ThreadPoolExecutor(1, "adapters")
        self._hub_threads = ThreadPoolExecutor(_MAX_DOWNLOADS, "downloads")
        for entry in lora_modules:
            try:
                self._publish(entry.name, self._load(entry))
            except SetupError as error:
                raise SetupError(_refusal(entry, error)) from error
            self._taken_names.add(entry.name)
        self._file = FollowedFile(path, _read_file) if path else None

    def num_faults(self) -> int:
        """Counts the entries that were refused, and the file itself if that is broken."""
        is_broken = self._file is not None and self._file.is_broken
        return sum(1 for attempt in self._attempts.values() if attempt.fault) + int(is_broken)

    async def follow(self) -> None:
        if self._file:
            await asyncio.gather(self._file.follow(lambda: None), self._keep_updating())

    async def _keep_updating(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_PERIOD_S)
            await self.update(wait_s=0)

    async def update(self, wait_s: float = _START_WAIT_S) -> None:
        """Brings `by_name` in line with the file's last good version. Slow loads go on after it."""
        entries = self._file.value if self._file else {}
        for name in self._attempts.keys() - entries.keys():
            self._attempts.pop(name).task.cancel()
            if name not in self._taken_names and name in self.by_name:
                self.by_name = {each: copy for each, copy in self.by_name.items() if each != name}
                self._previous.pop(name, None)
                log.info("removed the adapter %r", name)
        versions = await asyncio.to_thread(list, map(_version_of, entries.values()))
        if tasks := [self._begin(version) for version in versions if self._is_due(version)]:
            await asyncio.wait(tasks, timeout=wait_s)

    def _is_due(self, version: _Version) -> bool:
        last = self._attempts.get(version.entry.name)
        if last is None or last.version != version:
            return True
        return last.fault is not None and time.monotonic() - last.ended_at >= _RETRY_PERIOD_S

    def _begin(self, version: _Version) -> asyncio.Task[None]:
        attempt = _Attempt(version)
        if last := self._attempts.get(version.entry.name):
            last.task.cancel()
            attempt.fault = last.fault
        attempt.task = asyncio.create_task(self._run(attempt))
        self._attempts[version.entry.name] = attempt
        return attempt.task

    async def _run(self, attempt: _Attempt) -> None:
        entry = attempt.version.entry
        threads = self._folder_thread if attempt.version.is_folder else self._hub_threads
        fault = None
        try:
            copy = await asyncio.get_running_loop().run_in_executor(threads, self._load, entry)
            self._publish(entry.name, copy)
        except Exception as error:  # whatever its files provoke, the other adapters are served
            fault = _refusal(entry, error)
            if fault != attempt.fault:
                log.error("%s", fault)
        attempt.fault = fault
        attempt.ended_at = time.monotonic()

    def _load(self, entry: AdapterSettings) -> AdapterCopy:
        if entry.name in self._taken_names:
            raise SetupError("a model or another adapter has that name")
        files = PeftAdapter.find(entry.path, entry.revision)
        return AdapterCopy(files, self._base_of(entry, files))

    def _publish(self, name: str, copy: AdapterCopy) -> None:
        copy = self.copies[copy.model.name].add(copy)
        current = self.by_name.get(name)
        if current is not None and current is not copy:
            self._previous[name] = current
        self.by_name = {**self.by_name, name: copy}
        log.info("serving the adapter %r of %s: %s", name, copy.model.name, copy.adapter.digest)

    def _base_of(self, entry: AdapterSettings, files: PeftAdapter) -> ServedModel:
        if not entry.base_model_name and len(self._models) == 1:
            return self._models[0]
        wanted = entry.base_model_name or files.config().base_model_name_or_path
        by_name = [model for model in self._models if wanted in model.names]
        found = by_name or [model for model in self._models if wanted in model.identity.names]
        if len(found) != 1:
            names = ", ".join(repr(model.name) for model in self._models)
            raise SetupError(
                f"it is for {wanted!r:.200}; set its base_model_name to one of {names}"
            )
        return found[0]


def _version_of(entry: AdapterSettings) -> _Version:
    folder = os.path.expanduser(entry.path)  # noqa: PTH111
    stamp = stamp_of(PeftAdapter(Path(folder)).files())
    return _Version(entry, os.path.isdir(folder), stamp)  # noqa: PTH112


def _refusal(entry: AdapterSettings, error: Exception) -> str:
    return f"the adapter {entry.name!r} is refused: {error}"
