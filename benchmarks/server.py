"""A `kvbaton serve` of one's own, for benchmarks and tests."""

import itertools
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import psutil

from kvbaton_cli.completions import Completion, CompletionsClient
from kvbaton_cli.tools.admin_client import AdminClient, fetch, scrape

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KVBATON = (sys.executable, "-m", "kvbaton_cli")
ON_GPU = os.environ.get("SERVE_ON") == "cuda"
# Unless a flag says otherwise. Most runs are about the handoff.
_DEFAULTS = {"KVBATON_DEVICE": "cpu", "KVBATON_PLACEMENT": "split"}
if ON_GPU:  # with a CPU's sizes, so that many workers fit on one card
    _DEFAULTS |= {
        "KVBATON_DEVICE": "cuda",
        "KVBATON_KV_CACHE_TOKENS": "32768",
        "KVBATON_MAX_BATCH_TOKENS": "512",
    }

_START_S = 400 if ON_GPU else 120  # Triton may have to compile every kernel
_READY = r" at http://[\d.]+:(\d+)/v1.* at http://[\d.]+:(\d+)/met"  # a router's two ports

Found = TypeVar("Found")


def wait_for(find: Callable[[], Found | None], within_s: float = 60) -> Found:
    deadline = time.monotonic() + within_s
    while not (found := find()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {within_s} s")
        time.sleep(0.02)
    return found


def completed(
    client: CompletionsClient,
    body: dict[str, Any],
    on_chunk: Callable[[Completion], object] = lambda _: None,
) -> Completion:
    result = client.complete(body, on_chunk)
    if result.error or len(result.choices[0].tokens) != body["max_tokens"]:
        raise RuntimeError(f"a request did not complete: {result.error}")
    return result


def by_label(metrics_url: str, counter: str) -> Counter[str]:
    """Returns a counter that has one label, by that label's values."""
    parts = urlsplit(metrics_url)
    _, text = fetch(parts.netloc, "GET", parts.path)
    series = re.findall(rf'^kvbaton_{counter}_total{{\w+="(\w+)"}} (.+)', text, re.MULTILINE)
    return Counter({label: int(float(value)) for label, value in series})


def cpu_s(pid: int, thread: int | str) -> float:
    """To the nanosecond, where psutil counts in ticks. The thread `*` means all."""
    stats = Path(f"/proc/{pid}/task").glob(f"{thread}/schedstat")
    return sum(int(each.read_text().split()[0]) for each in stats) / 1e9


def has_ended(process: psutil.Process) -> bool:
    """Tells whether the last thread has ended, which is when ports and memory become free.

    A process's status is that of its main thread, which may be a zombie before the others are.
    """
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


class Process:
    """A command with its output in a file, and no kvbaton settings but those given."""

    def __init__(self, command: Sequence[object], environment: Mapping[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("KVBATON_")}
        inherited |= {**_DEFAULTS, "XDG_STATE_HOME": self._folder.name, **environment}
        self._log.touch()
        self.popen = self._start([str(word) for word in command], inherited, self._log)

    def _start(
        self, command: list[str], environment: dict[str, str], log: Path
    ) -> subprocess.Popen[bytes]:
        with log.open("wb") as file:
            return subprocess.Popen(command, env=environment, stdout=file, stderr=file)

    def log(self) -> str:
        return self._log.read_text()

    def expect(self, pattern: str, within_s: float = _START_S) -> re.Match[str]:
        def find() -> re.Match[str] | None:
            ended, match = self.popen.poll() is not None, re.search(pattern, self.log(), re.DOTALL)
            if ended and not match:
                raise RuntimeError(f"it ended without logging {pattern!r}:\n{self.log()}")
            return match

        return wait_for(find, within_s)

    def send(self, signum: signal.Signals) -> None:
        self.popen.send_signal(signum)

    def close(self) -> None:
        running = self.popen.poll() is None
        children = psutil.Process(self.popen.pid).children(recursive=True) if running else []
        self.popen.kill()
        self.popen.wait()
        # They die with it, but their memory is free only once their last thread has ended.
        wait_for(lambda: all(map(has_ended, children)))
        self._folder.cleanup()


class Front:
    """A router, as its clients and operators see it."""

    def __init__(self, host: str, port: int, admin_port: int, token: str) -> None:
        self.url, self.admin_url = f"http://{host}:{port}", f"http://{host}:{admin_port}"
        self.client = CompletionsClient(host, port)
        self.admin = AdminClient(host, admin_port, token)
        self.admin_port, self.token = admin_port, token

    def workers(self, role: str | None = None) -> list[dict[str, Any]]:
        return [worker for worker in self.admin.workers() if role in (None, worker["role"])]

    def wait_for_workers(self, count: int, gone: str | None = None, within_s: float = 60) -> None:
        def whole() -> bool:
            ready = [w["id"] for w in self.workers() if w["state"] == "ready"]
            return len(ready) == count and gone not in ready

        wait_for(whole, within_s)

    def scrapes(self) -> dict[str, dict[str, float]]:
        """The metrics of the router and of the workers that it has now."""
        workers = {worker["id"]: scrape(worker["metrics_url"]) for worker in self.workers()}
        return workers | {"router": self.admin.metrics()}

    def fetched_tokens(self) -> Counter[str]:
        """By tier, over the workers that it has now."""
        urls = (worker["metrics_url"] for worker in self.workers())
        return sum((by_label(url, "prefix_fetched_tokens") for url in urls), Counter())

    def audits(self) -> Counter[str]:
        """By result."""
        return by_label(f"{self.admin_url}/metrics", "audits")

    def total(self, metric: str) -> float:
        scrapes = self.scrapes().values()
        return sum([each[metric] for each in scrapes if metric in each] or [float("nan")])


class _OwnFront(Front):
    """A router that a command of ours has started. It ends with the `with` block."""

    process_class = Process

    def __init__(
        self, command: Sequence[object], token: str, environment: Mapping[str, str]
    ) -> None:
        started = time.monotonic()
        self.process = self.process_class(command, {"KVBATON_CLUSTER_TOKEN": token, **environment})
        try:
            ports = self.process.expect(_READY)
        except BaseException:
            self.process.close()
            raise
        self.ready_s = time.monotonic() - started
        super().__init__("127.0.0.1", int(ports[1]), int(ports[2]), token)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            print(self.process.log(), file=sys.stderr)
        self.process.close()


class Server(_OwnFront):
    """`kvbaton serve` on free ports. Further models may come before the flags."""

    def __init__(self, model: object, *flags: object, **environment: str) -> None:
        more_models = list(itertools.takewhile(lambda each: not str(each).startswith("-"), flags))
        own_flags = ["--port=0", "--admin-port=0", *flags[len(more_models) :]]
        command = [*KVBATON, "serve", model, *more_models, *own_flags]
        super().__init__(command, secrets.token_hex(16), environment)


class ExtraRouter(_OwnFront):
    """One more router on the workers of a server. The `with` block begins once it has them all."""

    def __init__(
        self, server: Front, model: object, *flags: object, program: Sequence[str] = KVBATON
    ) -> None:
        self._addresses = [worker["address"] for worker in server.workers()]
        own_flags = ["--host=127.0.0.1", "--port=0", "--admin-port=0"]
        workers_flag = f"--workers={','.join(self._addresses)}"
        command = [*program, "router", model, workers_flag, *own_flags, *flags]
        super().__init__(command, server.token, {})

    def __enter__(self) -> Self:
        try:
            self.wait_for_workers(len(self._addresses))
        except BaseException:
            self.process.close()
            raise
        return self
