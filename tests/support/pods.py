"""Routers and workers started one by one, as pods are."""

import itertools
import os
import secrets
import signal
import sys

import psutil

from benchmarks.server import KVBATON, ON_GPU, Front, Process, wait_for
from kvbaton_cli.tools.admin_client import scrape
from tests.support.forking import Forked

FAULTY = (sys.executable, "-m", "tests.support.faulty_worker")
FAULTY_ROUTER = (sys.executable, "-m", "tests.support.faulty_router")
HOST_A, HOST_B = "10.77.0.1", "10.77.0.2"  # see tests/rigs/isolate.sh

BY_TCP = "tcp,cuda_copy" if ON_GPU else "tcp"

# Below the range that the kernel hands out, and apart for jobs that have to share a network.
_JOB = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = itertools.count(11000 + _JOB % 16 * 1300, 2)


def is_frozen(process):
    """Asks every thread, since a process's status is that of its main thread alone."""
    try:
        statuses = {psutil.Process(thread.id).status() for thread in process.threads()}
    except psutil.NoSuchProcess:  # a thread was ending, so the caller must ask again
        return False
    return statuses == {psutil.STATUS_STOPPED}


class Pod:
    def __init__(self, command, host, environment):
        self.host, self.port = host, next(_ports)
        self.address, self.admin_url = f"{host}:{self.port}", f"http://{host}:{self.port + 1}"
        enter = ["ip", "netns", "exec", "b"] if host == HOST_B else []
        ports = [f"--host={host}", f"--port={self.port}", f"--admin-port={self.port + 1}"]
        self._command, self.environment = [*enter, *command, *ports], environment
        self._kind = Process if enter or command[0] != sys.executable else Forked
        self.process = self._kind(self._command, self.environment)

    def restart(self):
        self.process.close()
        self.process = self._kind(self._command, self.environment)

    def kill(self):
        self.process.send(signal.SIGKILL)
        self.process.popen.wait()

    def freeze(self):
        """On a busy host, its threads run on for a while after the signal."""
        self.process.send(signal.SIGSTOP)
        wait_for(lambda: is_frozen(psutil.Process(self.process.popen.pid)))

    def thaw(self):
        self.process.send(signal.SIGCONT)

    def stop(self):
        self.process.send(signal.SIGTERM)

    def exit_status(self, within_s=20):
        return self.process.popen.wait(within_s)

    def metric(self, name):
        return scrape(f"{self.admin_url}/metrics")[name]


class RouterPod(Pod, Front):
    pass


class Pods:
    def __init__(self, model, *, token=None, router_program=KVBATON, worker_program=FAULTY):
        """The programs may be those of another release."""
        self.model = model
        self.token = token or secrets.token_hex(8)
        self._router_program, self._worker_program = router_program, worker_program
        self._pods = []

    def worker(self, role, *flags, host="127.0.0.1", model=None, step_s=0.004, **environment):
        """KV goes by TCP, where a read needs its source's help and can hang. Steps are slowed."""
        command = ["prefill"] if role == "prefill" else ["decode", f"--role={role}"]
        environment |= {"UCX_TLS": BY_TCP, "STEP_DELAY_S": str(step_s)}
        command = [*self._worker_program, *command, model or self.model, "--threads=1", *flags]
        return self._add(Pod, command, host, environment)

    def router(self, workers, *flags, expect=None, more=(), within_s=60):
        """It dials `more` workers too, but nobody waits for those."""
        pod = self._start_router(self._router_program, (*workers, *more), flags, {})
        pod.process.expect("ready at" if expect != 0 else "not using|waiting for")
        pod.wait_for_workers(len(workers) if expect is None else expect, within_s=within_s)
        return pod

    def faulty_router(self, worker, **environment):
        pod = self._start_router(FAULTY_ROUTER, [worker], (), environment)
        pod.process.expect("ready at")
        return pod

    def _start_router(self, program, workers, flags, environment):
        addresses = ",".join(worker.address for worker in workers)
        command = [*program, "router", self.model, f"--workers={addresses}", *flags]
        pod = self._add(RouterPod, command, "127.0.0.1", environment)
        Front.__init__(pod, pod.host, pod.port, pod.port + 1, self.token)
        return pod

    def _add(self, kind, command, host, environment):
        self._pods.append(kind(command, host, {"KVBATON_CLUSTER_TOKEN": self.token} | environment))
        return self._pods[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pod in self._pods:
            print(f"--- {pod.address}\n{pod.process.log()}")
            pod.process.close()
