"""Repeats the recorded conversations while a fault is injected, and compares the replies."""

import contextlib
import itertools
import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from kvbaton_cli.completions import Completion
from kvbaton_cli.tools.drill.conversations import Conversation, fresh_salt

_PRIORITIES = (-1, 0, 1)
_SHARE_WITH_OLD_SALT = 1 / 3


@dataclass
class Tally:
    """How the streams fared. Each choice of a request counts as one stream."""

    streams: int = 0
    lost: list[str] = field(default_factory=list)  # the reason for each
    changed: int = 0
    resumed: int = 0  # with Last-Event-ID, after their router was killed
    refused: int = 0  # before streaming, while no worker was up
    pauses_s: list[float] = field(default_factory=list)  # each stream's longest gap

    def add(self, result: Completion, expected: Completion) -> None:
        if result.status in (429, 503) and not result.was_accepted:
            self.refused += 1
            return
        self.streams += len(expected.choices)
        for index, wanted in expected.choices.items():
            choice = result.choices[index]
            if result.error or not choice.finish_reason:
                self.lost.append(result.error or "no finish reason")
                continue
            if result.num_resumes:
                self.resumed += 1
            if choice != wanted:
                self.changed += 1
            self.pauses_s.append(max(choice.gaps_s(), default=0))


class Load:
    """Keeps `num_clients` requests open, which go through the conversations in turn.

    Each repetition has a random priority. Most have a fresh `cache_salt`, so that a handoff has
    all of the prompt's KV to move. The others share one salt for the whole drill, so that their KV
    comes from a cache, a peer or a tier, also after the worker that computed it was killed.
    """

    def __init__(self, conversations: list[Conversation], num_clients: int, seed: int) -> None:
        self.tally = Tally()  # read it only while the load is not running
        self._conversations = itertools.cycle(conversations)
        self._num_clients = num_clients
        self._rng = random.Random(seed)
        self._old_salt = fresh_salt()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def running(self, *, resume_within_s: float) -> Iterator[None]:
        """Sends requests during the block, and then waits for the last replies."""
        done = threading.Event()
        aborted = threading.Event()  # the router may be gone for good, so no stream waits for it

        def converse() -> None:
            conversation, fields = self._next_repetition()
            client = replace(conversation.client, resume_within_s=resume_within_s)
            for body, expected in conversation.turns:
                result = client.complete(body | fields, give_up=aborted)
                with self._lock:
                    self.tally.add(result, expected)
                if result.error:
                    done.wait(1)
                if done.is_set():
                    return

        def keep_conversing() -> None:
            while not done.is_set():
                converse()

        with ThreadPoolExecutor(self._num_clients) as threads:
            clients = [threads.submit(keep_conversing) for _ in range(self._num_clients)]
            try:
                yield
            except BaseException:
                aborted.set()
                raise
            finally:
                done.set()
        for each in clients:
            each.result()

    def _next_repetition(self) -> tuple[Conversation, dict[str, object]]:
        """Also returns the fields to add to its requests, none of which may change a reply."""
        with self._lock:
            has_old_salt = self._rng.random() < _SHARE_WITH_OLD_SALT
            return next(self._conversations), {
                "cache_salt": self._old_salt if has_old_salt else fresh_salt(),
                "priority": self._rng.choice(_PRIORITIES),
            }
