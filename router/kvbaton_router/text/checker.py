"""Tries a grammar in another process before any worker sees it."""

import asyncio
import contextlib
import hashlib
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from pathlib import Path

import msgspec

from kvbaton_router.text import grammars, trial
from kvbaton_router.text.trial import Job, Verdict

_PROCESSES = 2
_REMEMBERED_VERDICTS = 4096
_REMEMBERED_BYTES = 32 << 20  # of rewritten grammars
_WAIT_S = 60
_TRIES = 3  # of one job, when its processes are ended from outside
_MAX_LINE_BYTES = 8 * grammars.MAX_BYTES  # escapes make a grammar longer
# How a process ends when it is out of memory or stack.
_CRASHES = (-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS)


class CheckerFailed(Exception):
    """Its processes keep ending, for reasons that say nothing about the grammar."""


class GrammarChecker:
    """Compiles and rewrites grammars within limits of time and memory, and remembers the verdicts.

    Only what follows from the grammar is remembered. When a process is killed, its job is tried
    again. The methods raise TimeoutError behind too many other grammars, and CheckerFailed.
    Only the event loop may use it, and its owner must call `aclose`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._verdicts: dict[bytes, Verdict] = {}  # by the job's digest, the latest used last
        self._remembered_bytes = 0
        self._idle: list[Process] = []
        self._turns = asyncio.Semaphore(_PROCESSES)

    async def fault_in(self, grammar: str) -> str:
        """Returns why workers could not use the grammar as it is, or "" if they can."""
        return (await self._verdict(Job(grammar, "none"))).fault

    async def rewrite(self, grammar: str, *, has_loose_schema: bool) -> Verdict:
        """Tries to mend a grammar that has a fault by rewriting its JSON schemas."""
        verdict = await self._verdict(Job(grammar, "rewrite"))
        if verdict.fault and verdict.culprit is None and has_loose_schema:
            return await self._verdict(Job(grammar, "outline"))
        return verdict

    async def aclose(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _verdict(self, job: Job) -> Verdict:
        line = msgspec.json.encode(job) + b"\n"
        key = hashlib.sha256(line).digest()
        verdict = self._verdicts.get(key)
        if verdict is None:
            async with asyncio.timeout(_WAIT_S), self._turns:
                verdict = self._verdicts.get(key) or await self._run(line)
        self._remember(key, verdict)
        return verdict

    def _remember(self, key: bytes, verdict: Verdict) -> None:
        self._forget(key)
        self._verdicts[key] = verdict
        self._remembered_bytes += len(verdict.rewritten)
        while (
            len(self._verdicts) > _REMEMBERED_VERDICTS or self._remembered_bytes > _REMEMBERED_BYTES
        ):
            self._forget(next(iter(self._verdicts)))

    def _forget(self, key: bytes) -> None:
        if verdict := self._verdicts.pop(key, None):
            self._remembered_bytes -= len(verdict.rewritten)

    async def _run(self, job: bytes) -> Verdict:
        self._idle = [each for each in self._idle if each.returncode is None]
        statuses: list[int | None] = []
        while len(statuses) < _TRIES:
            # A second try gets a new process, whose memory no earlier job has used up.
            is_first_try = not statuses
            process = self._idle.pop() if self._idle and is_first_try else await self._start()
            if verdict := await _ask(process, job):
                self._idle.append(process)
                if len(self._idle) > _PROCESSES:
                    await _end(self._idle.pop(0))
                return verdict
            crashed_again = process.returncode in _CRASHES and process.returncode in statuses
            if process.returncode == -signal.SIGPROF or crashed_again:
                return Verdict(trial.TOO_COMPLEX)
            statuses.append(process.returncode)
        raise CheckerFailed(f"its processes ended with the statuses {statuses}")

    async def _start(self) -> Process:
        command = (sys.executable, "-P", "-m", trial.__name__, self._folder)
        try:
            return await asyncio.create_subprocess_exec(
                *command,
                stdin=PIPE,
                stdout=PIPE,
                stderr=DEVNULL,  # its errors could quote the request
                start_new_session=True,  # Ctrl-C is for the router, which must drain first
                limit=_MAX_LINE_BYTES,
            )
        except OSError as error:
            raise CheckerFailed(f"its process cannot start: {error.strerror}") from None


async def _ask(process: Process, job: bytes) -> Verdict | None:
    """Returns None if the process ends instead of answering."""
    assert process.stdin
    assert process.stdout
    try:
        if not process.stdin.is_closing():  # uvloop raises on a pipe that it has closed
            process.stdin.write(job)
        answer = await process.stdout.readline()
        if answer.endswith(b"\n"):
            return msgspec.json.decode(answer, type=Verdict)
        await process.wait()
    except BaseException:
        await _end(process)
        raise
    return None


async def _end(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()
