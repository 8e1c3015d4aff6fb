"""The faults that `kvbaton drill` injects, into the processes of a `serve` on this host only.

kill        SIGKILL to one rank of a worker
freeze      SIGSTOP to one rank, until a second after the router has given the worker up
pause       SIGSTOP to one rank for one second
terminate   SIGTERM to a worker, which then drains
drain       a drain, ordered through the router
disconnect  the router aborts its link to a worker
wave        SIGKILL to up to three workers of one model, half a second apart

router             SIGKILL to the router
router-and-worker  SIGKILL to the router and to a worker at once
"""

import contextlib
import random
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import psutil

from kvbaton.errors import SetupError
from kvbaton.net.sockets import split_address
from kvbaton_cli.tools.admin_client import AdminClient

_RECOVERY_S = 600
_REDIAL_S = 60
_WAVE_WORKERS = 3
_WAVE_GAP_S = 0.5
_PROCESS_FAULTS = ("kill", "freeze", "pause", "terminate", "drain")
_OTHER_FAULTS = ("disconnect", "wave")
ROUTER_FAULTS = ("router", "router-and-worker")
FAULTS = _PROCESS_FAULTS + _OTHER_FAULTS + ROUTER_FAULTS


def order_faults(kinds: Collection[str], rng: random.Random) -> list[str]:
    """One round of the given kinds. Those that strike a single worker come first, shuffled."""
    shuffled = rng.sample(_PROCESS_FAULTS, len(_PROCESS_FAULTS))
    return [fault for fault in (*shuffled, *_OTHER_FAULTS, *ROUTER_FAULTS) if fault in kinds]


class _Strike(NamedTuple):
    target: str  # in words, for the report
    num_sequences: int  # that were running there
    ended: list[str]  # the ids of the workers that must be replaced


class Saboteur:
    """Injects one fault at a time. It raises SetupError if the fleet does not recover from one."""

    def __init__(
        self,
        admin: AdminClient,
        admin_port: int,
        rng: random.Random,
        before_strike: Callable[[], object] = lambda: None,
    ) -> None:
        """Raises SetupError unless every worker belongs to a `serve` on this host."""
        self._admin = admin
        self._admin_port = admin_port
        self._rng = rng
        self._before_strike = before_strike
        workers = admin.workers()
        self._num_workers = len(workers)
        if not workers:
            raise SetupError("the router has no workers")
        for worker in workers:
            _process_of(worker)

    def find_router(self) -> psutil.Process | None:
        """The router's process, or None unless the workers' `serve` would start it again."""
        with contextlib.suppress(psutil.Error):
            serve = _process_of(self._admin.workers()[0]).parent()
            for child in serve.children() if serve else []:
                with contextlib.suppress(psutil.Error):
                    if "router" in child.cmdline() and _listens_at(child, self._admin_port):
                        return child
        return None

    def check_api_port(self, port: int) -> None:
        """Raises SetupError if the faults would strike another server than the one at that port."""
        router = self.find_router()
        if router and not _listens_at(router, port):
            ports = f"--port {port} and --admin-port {self._admin_port}"
            raise SetupError(f"{ports} belong to different servers")

    def can_disconnect(self) -> bool:
        return self._admin.can_disconnect()

    def strike(self, fault: str) -> str:
        """Injects a fault, waits until the fleet is whole and serving, and says what it did."""
        role = self._rng.choice(sorted({worker["role"] for worker in self._admin.workers()}))
        time.sleep(self._rng.uniform(0, 1))
        self._before_strike()
        victim = self._busy_worker(role)
        if fault == "wave":
            strike = self._kill_in_a_wave(victim)
        elif fault == "disconnect":
            strike = self._disconnect(victim)
        elif fault == "router":
            strike = self._kill_router([])
        elif fault == "router-and-worker":
            strike = self._kill_router([victim])
        else:
            strike = self._strike_process(fault, victim)
        _wait_until(
            lambda: self._is_whole(strike.ended), f"the fleet has not recovered from a {fault}"
        )
        num_tokens = self._num_generated()
        _wait_until(lambda: self._num_generated() > num_tokens, "no tokens are being generated")
        return f"{fault} {strike.target}, which held {strike.num_sequences} sequences"

    def _strike_process(self, fault: str, victim: dict[str, Any]) -> _Strike:
        process = _process_of(victim)
        ended = [victim["id"]]
        # A rank that Ray placed is not the leader's child, and may be on another host.
        local_followers = [each for each in process.children() if each.pid in victim["rank_pids"]]
        if fault not in ("terminate", "drain"):
            process = self._rng.choice([process, *local_followers])
        if fault == "kill":
            process.kill()
        elif fault == "terminate":
            process.terminate()
        elif fault == "drain":
            self._admin.drain(victim["id"])
        else:
            self._freeze(process, victim["id"], until_lost=fault == "freeze")
            ended = []
        rank = f"rank {victim['rank_pids'].index(process.pid)} of " if local_followers else ""
        return _Strike(f"{rank}{victim['id']}", victim["running"], ended)

    def _disconnect(self, victim: dict[str, Any]) -> _Strike:
        """The worker lives on, so it must come back under the same id."""
        self._admin.disconnect(victim["id"])
        failure = f"{victim['id']} has not come back from a dropped link"
        _wait_until(lambda: victim["id"] in self._ready_ids(), failure, _REDIAL_S)
        return _Strike(victim["id"], victim["running"], [])

    def _kill_in_a_wave(self, first: dict[str, Any]) -> _Strike:
        """As when spot machines are reclaimed. It follows the streams to the busiest worker.

        It keeps to one model's workers, and spares at least one unless there are only two.
        """
        standing = {
            worker["id"]: _process_of(worker)
            for worker in self._admin.workers()
            if worker.get("model") == first.get("model")  # the first release names none
        }
        num_victims = min(_WAVE_WORKERS, max(len(standing) - 1, 2))
        victims = [first]
        standing.pop(first["id"]).kill()
        while len(victims) < num_victims:
            time.sleep(_WAVE_GAP_S)
            left = [worker for worker in self._admin.workers() if worker["id"] in standing]
            if not left:
                break
            victims.append(max(left, key=lambda worker: worker["running"] + worker["waiting"]))
            standing.pop(victims[-1]["id"]).kill()
        ended = [victim["id"] for victim in victims]
        held = sum(victim["running"] for victim in victims)
        return _Strike(f"of kills: {', '.join(ended)}", held, ended)

    def _kill_router(self, victims: list[dict[str, Any]]) -> _Strike:
        """Kills these workers with it, and returns once the next router answers."""
        router = self.find_router()
        if router is None:
            raise SetupError("the router is no longer a process of the workers' `kvbaton serve`")
        processes = [router, *map(_process_of, victims)]
        held = sum(worker["running"] for worker in self._admin.workers())
        for process in processes:
            process.kill()
        _wait_until(lambda: not router.is_running(), "the killed router has not ended")
        _wait_until(self._router_answers, "the router has not come back")
        ended = [victim["id"] for victim in victims]
        return _Strike(f"kill of {' and '.join([f'process {router.pid}', *ended])}", held, ended)

    def _router_answers(self) -> bool:
        try:
            self._admin.workers()
        except SetupError:
            return False
        return True

    def _busy_worker(self, role: str) -> dict[str, Any]:
        """A worker of that role, with running sequences if any has some within 10 seconds."""
        deadline = time.monotonic() + 10
        while True:
            workers = [worker for worker in self._admin.workers() if worker["role"] == role]
            busy = [worker for worker in workers if worker["running"]]
            if busy or (workers and time.monotonic() > deadline):
                return self._rng.choice(busy or workers)
            if time.monotonic() > deadline:
                raise SetupError(f"the {role} workers have gone")
            time.sleep(0.01)

    def _freeze(self, process: psutil.Process, worker_id: str, *, until_lost: bool) -> None:
        def lost() -> bool:
            return all(worker["id"] != worker_id for worker in self._admin.workers())

        try:
            process.suspend()
            if until_lost:
                _wait_until(lost, "the router has not noticed a frozen worker", 30)
            time.sleep(1)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def _ready_ids(self) -> set[str]:
        return {worker["id"] for worker in self._admin.workers() if worker["state"] == "ready"}

    def _is_whole(self, ended: list[str]) -> bool:
        ready = self._ready_ids()
        return len(ready) >= self._num_workers and ready.isdisjoint(ended)

    def _num_generated(self) -> float:
        return self._admin.metrics()["generated_tokens_total"]


def _process_of(worker: dict[str, Any]) -> psutil.Process:
    """The worker's leading process. Raises SetupError unless a `serve` on this host started it.

    The pid of a worker on another host, or in a container, would mean some other process here.
    """
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(worker["pid"])
        listening = {tuple(each.laddr) for each in process.net_connections()}
        parent = process.parent()
        if split_address(worker["address"]) in listening and parent and "serve" in parent.cmdline():
            return process
    raise SetupError(f"{worker['id']} is not a worker of a `kvbaton serve` of yours on this host")


def _listens_at(process: psutil.Process, port: int) -> bool:
    sockets = process.net_connections("tcp")
    return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets)


def _wait_until(condition: Callable[[], bool], failure: str, within_s: float = _RECOVERY_S) -> None:
    deadline = time.monotonic() + within_s
    while not condition():
        if time.monotonic() > deadline:
            raise SetupError(f"{failure} after {within_s:g} s")
        time.sleep(0.05)
