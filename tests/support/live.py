"""Helpers for tests against real processes."""

import contextlib
import json
import random
import socket
import threading
from concurrent.futures import Future

from benchmarks.server import wait_for
from kvbaton_cli.tools.admin_client import scrape

SILENCE_S = 120
HELD = (
    "kv_blocks_used",
    "kv_blocks_quarantined",
    "runner_sequences",
    "grammars",
    "kv_leases",
    "kv_reads",
    "sequences_waiting",
)


def request(length, max_tokens, seed=0, **fields):
    """Seeded sampling with penalties: any slip in the record or the KV shows."""
    return {
        "prompt": random.Random(f"{length}-{seed}").choices(range(2, 258), k=length),
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "seed": seed,
        "temperature": 0.9,
        "top_p": 0.95,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.2,
        "logprobs": 2,
        **fields,
    }


def post(front, body):
    """Returns the open socket; closing it is the client leaving."""
    connection = socket.create_connection((front.client.host, front.client.port))
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n"
    connection.sendall(f"{head}Authorization: Bearer key\r\n\r\n".encode() + data)
    return connection


class Stream:
    """A request that runs in the background."""

    def __init__(self, front, body):
        self.body = body
        self.tokens = 0
        self._done = Future()
        threading.Thread(target=self._run, args=(front,), daemon=True).start()

    def _run(self, front):
        self._done.set_result(front.client.complete(self.body, self._on_chunk))

    def _on_chunk(self, _):
        self.tokens += 1

    @property
    def done(self):
        return self._done.done()

    def reach(self, tokens):
        wait_for(lambda: self.tokens >= tokens or self._done.done())
        assert not self._done.done(), f"it ended too soon: {self._done.result()}"
        return self

    def result(self):
        """Only silence is a hang. How long a whole stream takes depends on the host."""
        seen = None
        while seen != self.tokens:
            seen = self.tokens
            with contextlib.suppress(TimeoutError):
                return self._done.result(timeout=SILENCE_S)
        raise TimeoutError(f"after {seen} tokens, none came for {SILENCE_S} s")


def assert_same(result, expected):
    assert result.error is None
    assert expected.error is None
    assert result.choices == expected.choices
    for count in ("prompt_tokens", "completion_tokens"):
        assert result.usage[count] == expected.usage[count]


def held(front):
    router = front.admin.metrics()
    found = {name: router[name] for name in ("router_sequences", "router_requests")}
    for worker in front.workers():
        metrics = scrape(worker["metrics_url"])
        found |= {f"{worker['id']} {name}": metrics[name] for name in HELD}
        found[worker["id"]] = worker["running"] + worker["waiting"] + worker["kv_blocks_used"]
    return {name: count for name, count in found.items() if count}


def assert_clean(front, within_s=5):
    """With no further traffic, and sooner than any default deadline."""
    try:
        wait_for(lambda: not held(front), within_s)
    except TimeoutError:
        raise AssertionError(f"still held: {held(front)}") from None


class Growth:
    """How much counters have grown since this was made."""

    def __init__(self, front):
        self._front = front
        self._before = front.scrapes()

    def __getitem__(self, counter):
        name = f"{counter}_total"
        now = {who: each[name] for who, each in self._front.scrapes().items() if name in each}
        assert now, f"there is no metric {name}"
        return sum(value - self._before.get(who, {}).get(name, 0) for who, value in now.items())

    def assert_moved(self, transfers):
        """Recompute would give the right tokens too, and hide a dead transfer."""
        assert self["kv_transfers"] == transfers
        assert self["kv_transfer_bytes"] > 0
        assert self["recomputed_tokens"] == 0
