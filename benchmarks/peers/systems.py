"""How each server is started. Only the one being measured runs; the others are stopped."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.server import KVBATON, Process, quantized_copy, wait_for
from kvbaton import host
from kvbaton.checkpoint.files import Checkpoint
from kvbaton_cli.completions import CompletionsClient
from kvbaton_cli.tools.bench.load import Load, request

# Flags that follow a system's name, as in "llama.cpp BF16 -ub 64", are passed on to it.
# A word before kvbaton's flags, as in "kvbaton awq", is the layout to quantise the model into.
_LLAMA_FLAGS = ("--parallel", "16", "--ctx-size", "65536", "--cache-ram", "0", "--no-webui")


class System:
    def __init__(self, name: str, model: str, peers: Path, warm_up_tokens: int = 128) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        kind, *flags = name.split()
        command, environment = _LAUNCHERS[kind](model, flags, peers)
        self.name, self.process = name, Process([*command, "--port", port], environment)
        self.load = Load(CompletionsClient("127.0.0.1", port))
        try:
            wait_for(self._answers, 1800)
            self.load.closed([request(warm_up_tokens, 8) for _ in range(16)], 16)
        except BaseException:
            self.close()
            raise
        self._signal(signal.SIGSTOP)

    @contextlib.contextmanager
    def running(self) -> Iterator[Load]:
        """Some servers spin while they are idle."""
        self._signal(signal.SIGCONT)
        try:
            wait_for(self._answers)
            yield self.load
        finally:
            self._signal(signal.SIGSTOP)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self.process.close()

    def _answers(self) -> bool:
        if self.process.popen.poll() is not None:
            raise RuntimeError(f"{self.name} has ended:\n{self.process.log()[-3000:]}")
        return not self.load.closed([request(8, 2)], 1).outcomes[0].error

    def _signal(self, signum: signal.Signals) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.process.popen.pid)
            for each in [*parent.children(recursive=True), parent]:
                each.send_signal(signum)


Launch = tuple[list[object], dict[str, str]]


def _kvbaton(model: str, flags: list[str], peers: Path) -> Launch:
    if flags and not flags[0].startswith("-"):
        layout, *flags = flags
        model = str(quantized_copy(model, layout, peers))
    return [*KVBATON, "serve", model, "--admin-port=0", *flags], {"KVBATON_PLACEMENT": "adaptive"}


def _llama(model: str, flags: list[str], peers: Path) -> Launch:
    kind, *flags = flags
    stem, programs = peers / model.replace("/", "--"), peers / "llama/build/bin"
    original, weights = Path(f"{stem}.F32.gguf"), Path(f"{stem}.{kind}.gguf")
    if not weights.exists():
        borrowed = {"PYTHONPATH": str(next(peers.glob("llama/lib/python*/site-packages")))}
        convert = [sys.executable, Path(__file__).with_name("to_gguf.py"), model, original]
        subprocess.run(list(map(str, convert)), env=os.environ | borrowed, check=True)
        quantize = [programs / "llama-quantize", original, weights, kind]
        subprocess.run(list(map(str, quantize)), check=True, capture_output=True)
        original.unlink()
    command = [programs / "llama-server", "--model", weights, "--threads", host.cores()]
    return [*command, *_LLAMA_FLAGS, *flags], {}


def _vllm(model: str, flags: list[str], peers: Path) -> Launch:
    dtype, *flags = flags
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "LD_PRELOAD": str(peers / "vllm/lib/libiomp5.so"),
    }
    command: list[object] = [peers / "vllm/bin/vllm", "serve", Checkpoint.find(model).folder]
    return [*command, "--host=127.0.0.1", f"--dtype={dtype}", *flags], environment


def _transformers(model: str, flags: list[str], peers: Path) -> Launch:
    (dtype,) = flags
    module = "benchmarks.peers.transformers_server"
    return [sys.executable, "-m", module, Checkpoint.find(model).folder, f"--dtype={dtype}"], {}


_LAUNCHERS = {
    "kvbaton": _kvbaton,
    "llama.cpp": _llama,
    "vllm": _vllm,
    "transformers": _transformers,
}
