"""How each server is started. Only the one being measured runs; the others are stopped."""

import contextlib
import importlib.metadata
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from benchmarks.server import KVBATON, Process, wait_for
from kvbaton import host
from kvbaton.checkpoint.files import Checkpoint
from kvbaton_cli.completions import CompletionsClient
from kvbaton_cli.tools.bench.load import Load, request

_LLAMA_FLAGS = ("--parallel", "16", "--ctx-size", "65536", "--cache-ram", "0", "--no-webui")


class System:
    """A server that has started and warmed up, and that is stopped except within `running`.

    Its name is a kind, a peer's type, and flags to pass on, as in "llama.cpp BF16 -ub 64".
    """

    def __init__(
        self, name: str, model: str | Path, peers: Path | None, warm_up_tokens: int = 128
    ) -> None:
        kind, *flags = name.split()
        self.name = name
        self.is_peer = kind != "kvbaton"
        launch = _launch(kind, str(model), flags, peers)
        self.version = launch.version
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.process = Process([*launch.command, "--port", port], launch.environment)
        self.load = Load(CompletionsClient("127.0.0.1", port))
        try:
            wait_for(self._answers, 1800)
            self.load.closed([request(warm_up_tokens, 8) for _ in range(16)], 16)
        except BaseException:
            self.close()
            raise
        self._signal(signal.SIGSTOP)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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


class Launch(NamedTuple):
    command: list[object]  # without the port
    environment: dict[str, str]
    version: str = ""  # a peer's, with its name


def _launch(kind: str, model: str, flags: list[str], peers: Path | None) -> Launch:
    if kind == "kvbaton":
        command: list[object] = [*KVBATON, "serve", model, "--admin-port=0", *flags]
        return Launch(command, {"KVBATON_PLACEMENT": "adaptive"})
    if kind == "transformers":
        return _transformers(model, flags)
    if kind not in _INSTALLED:
        raise SystemExit(f"a system is kvbaton, transformers, llama.cpp or vllm, and not {kind}")
    if not peers:
        raise SystemExit(f"{kind} needs --peers, the folder of benchmarks/peers/install.sh")
    return _INSTALLED[kind](model, flags, peers)


def _version(metadata_files: Iterator[Path]) -> str:
    """Reads it from the first of these files of a Python package's metadata."""
    for path in metadata_files:
        return importlib.metadata.PathDistribution(path.parent).version
    return "of an unknown version"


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
    version = f"llama.cpp from llama-cpp-python {_version(peers.glob('llama/PKG-INFO'))}"
    return Launch([*command, *_LLAMA_FLAGS, *flags], {}, version)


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
    command += ["--host=127.0.0.1", f"--dtype={dtype}", *flags]
    metadata_files = peers.glob("vllm/lib/python*/site-packages/vllm_cpu-*.dist-info/METADATA")
    return Launch(command, environment, f"vLLM {_version(metadata_files)}")


def _transformers(model: str, flags: list[str]) -> Launch:
    (dtype,) = flags
    command: list[object] = [sys.executable, "-m", "benchmarks.peers.transformers_server"]
    command += [Checkpoint.find(model).folder, f"--dtype={dtype}"]
    return Launch(command, {}, f"transformers {importlib.metadata.version('transformers')}")


_INSTALLED = {"llama.cpp": _llama, "vllm": _vllm}  # by install.sh
