"""Worker processes, and the router's own discovery, dispatcher and supervisor on a thread."""

import asyncio
import itertools
import logging
import os
import random
import re
import secrets
import sys
import threading
import time
from multiprocessing import get_context
from pathlib import Path

from kvbaton.protocol.record import Record, Sampling
from kvbaton.targets import Targets
from kvbaton_cli.tools.admin_client import scrape
from kvbaton_router.discovery import Discovery
from kvbaton_router.dispatcher import Dispatcher
from kvbaton_router.supervision.clock import FleetClock
from kvbaton_router.supervision.placement import Placement
from kvbaton_router.supervision.supervisor import Supervisor
from kvbaton_router.worker_check import WorkerCheck
from tests.rdma.worker import BLOCKS, FINGERPRINT, IDENTITY, run_worker
from tests.sim.devices import ChecksumDevice, plain_run

PATIENCE_S = 240
TOKEN = secrets.token_hex(8)
# Within one machine UCX would copy directly. TCP stays on offer, so that RDMA is a choice.
APART = "^sm,self"

_ports = itertools.count(21000, 2)


def wait_for(find, period_s=0.1):
    """Polls slowly, since the emulated cores have little to spare."""
    deadline = time.monotonic() + PATIENCE_S
    while not (found := find()):
        assert time.monotonic() < deadline, f"still not so after {PATIENCE_S} s"
        time.sleep(period_s)
    return found


def packets():
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts").read_text())


class Worker:
    """A forked process, which saves it a minute of imports. No router may be running then."""

    def __init__(self, role, transports, folder, require_rdma=True):
        self._require_rdma = require_rdma
        self.port = next(_ports)
        self.admin_url = f"http://127.0.0.1:{self.port + 1}"
        self._log = folder / f"{role}-{self.port}.log"
        self._log.touch()
        assert threading.active_count() == 1
        self.process = get_context("fork").Process(target=self._run, args=(role, transports))
        self.process.start()

    def _run(self, role, transports):
        sys.stdout = sys.stderr = self._log.open("a", buffering=1)
        for descriptor in (1, 2):
            os.dup2(sys.stderr.fileno(), descriptor)
        logging.root.handlers.clear()  # pytest's
        os.environ["UCX_TLS"] = transports
        run_worker(role, self.port, self.port + 1, TOKEN, self._require_rdma)
        os._exit(0)

    def log(self):
        return self._log.read_text()

    def expect(self, pattern):
        def find():
            alive = self.process.is_alive()
            match = re.search(pattern, self.log(), re.DOTALL)
            assert alive or match, f"it ended without logging {pattern!r}"
            return match

        return wait_for(find)

    def exit_status(self):
        self.process.join(PATIENCE_S)
        return self.process.exitcode

    @property
    def id(self):
        """Waits until it is ready."""
        return self.expect(r"(\S+) is ready")[1]

    def metric(self, name):
        return scrape(f"{self.admin_url}/metrics")[name]

    def wait_until_zero(self, *names):
        wait_for(lambda: not any(self.metric(name) for name in names), period_s=1)


class Router:
    def __init__(self, *workers):
        names = [worker.id for worker in workers]
        self._started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._run(workers)], daemon=True)
        self._thread.start()
        assert self._started.wait(PATIENCE_S)
        wait_for(lambda: set(names) <= set(self.supervisor.fleet.workers))

    async def _run(self, workers):
        self._loop = asyncio.get_running_loop()
        self._stop = asyncio.Event()
        self.supervisor = Supervisor(Placement.SPLIT, PATIENCE_S, Targets())
        check = WorkerCheck(FINGERPRINT.tokenizer, IDENTITY)
        self.dispatcher = Dispatcher(self.supervisor, check, FleetClock(), lambda _: None, None)
        discovery = Discovery(
            [("127.0.0.1", w.port) for w in workers], lambda: [TOKEN], self.dispatcher
        )
        self._tasks = [asyncio.create_task(each.run()) for each in (self.dispatcher, discovery)]
        self._started.set()
        await self._stop.wait()

    def call(self, action, *arguments):
        async def on_loop():
            return action(*arguments)

        return asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result(PATIENCE_S)

    def submit(self, length, max_tokens):
        """Each length has a prompt of its own, so that no cache holds it."""
        prompt = random.Random(length).choices(range(ChecksumDevice.vocab_size), k=length)
        sampling = Sampling(max_tokens, seed=length, temperature=1.0)
        record = Record((time.time(), str(length)), prompt, length, sampling)
        return self.call(self.dispatcher.submit, record, [], asyncio.Event())

    def transports(self, worker):
        return self.dispatcher.connections[worker.id].transports

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(PATIENCE_S)


def assert_exact(seq):
    record = seq.record
    wait_for(lambda: seq.failure or record.finish_reason())
    assert seq.failure is None
    prompt, output = record.tokens[: record.prompt_len], record.tokens[record.prompt_len :]
    expected = plain_run(ChecksumDevice(BLOCKS), prompt, record.sampling)
    assert output == [token for token, *_ in expected]
