"""One end of `kvbaton doctor`'s transfer. It is a process, so that a crash in UCX is a finding."""

import ctypes
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvbaton import host
from kvbaton.errors import SetupError
from kvbaton.protocol.messages import Endpoint
from kvbaton.transport.agent import Agent, Reach
from kvbaton.transport.routes import Route
from kvbaton.transport.trial import read_and_wait
from kvbaton.transport.ucx_log import find_library, ucx_log

if TYPE_CHECKING:
    from kvbaton.kernels.gpu_buffer import GpuBuffer

BLOCK_BYTES = 1 << 20
_TIMED_S = 0.5


class Setup(Struct):
    """The command's first message. Each later one is an Endpoint to read from."""

    is_source: bool
    num_blocks: int
    device: str
    timeout_s: float


class Started(Struct, tag=True):
    """The answer to a Setup."""

    endpoints: list[Endpoint]  # a source's second one acts as if it were on another host
    memory: str  # where the pool is, in words
    libraries: str
    why_no_gpu: str | None  # if the host has a GPU that cannot be used


class Measured(Struct, tag=True):
    """The answer to an Endpoint."""

    route: Route
    bytes_per_s: float
    intact: bool


class Failed(Struct, tag=True):
    reason: str


class HostBuffer:
    """A pool in host memory, with the interface of `GpuBuffer`."""

    place = "host memory"

    def __init__(self, contents: NDArray[np.uint8]) -> None:
        self._array = contents
        self.address: int = contents.ctypes.data

    def read(self) -> NDArray[np.uint8]:
        return self._array

    def clear(self) -> None:
        self._array.fill(0)


def _pattern(num_blocks: int) -> NDArray[np.uint8]:
    """A pool's contents. No two words are alike, so misplaced bytes show too."""
    words = np.arange(1, num_blocks * BLOCK_BYTES // 8 + 1, dtype=np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    return words.view(np.uint8)


def _choose_gpu(setup: Setup) -> tuple[int | None, str | None]:
    """The GPU's number, if one is used, and the reason if the host has one that cannot be."""
    if setup.device == "cpu" or (setup.device == "auto" and not host.has_gpu()):
        return None, None
    try:
        from kvbaton.kernels.select import choose_gpu

        # The two peers take the GPUs that `serve` would give its two workers.
        local_rank = 0 if setup.is_source else 1
        gpu = choose_gpu("cuda", "auto", local_rank=local_rank, local_world_size=2)
    except (ImportError, SetupError) as error:
        if setup.device == "cuda":
            raise
        return None, str(error).removeprefix("--device cuda cannot be used: ")
    return gpu.number if gpu else None, None


def _allocate(contents: NDArray[np.uint8], gpu: int | None) -> "HostBuffer | GpuBuffer":
    if gpu is None:
        return HostBuffer(contents)
    from kvbaton.kernels.gpu_buffer import GpuBuffer

    return GpuBuffer(contents, gpu)


def _describe_libraries() -> str:
    version = "of an unknown version"
    if path := find_library("libucp"):
        get_version = ctypes.CDLL(str(path)).ucp_get_version_string
        get_version.restype = ctypes.c_char_p
        version = get_version().decode()
    modules = [name for name in ("cma", "ib", "ib_mlx5", "cuda") if find_library(f"libuct_{name}")]
    return f"UCX {version}, with the modules: {', '.join(modules) or 'none'}"


def _measure(
    agent: Agent, pool: "HostBuffer | GpuBuffer", source: Endpoint, setup: Setup
) -> Measured:
    """Reads the source's whole pool, again and again for _TIMED_S, and checks what arrived."""
    blocks = range(setup.num_blocks)
    read_and_wait(agent, source, blocks[:1], setup.timeout_s)  # connecting is not timed
    pool.clear()
    started_at = time.monotonic()
    num_bytes = 0
    while not num_bytes or time.monotonic() - started_at < _TIMED_S:
        route = read_and_wait(agent, source, blocks, setup.timeout_s)
        num_bytes += setup.num_blocks * BLOCK_BYTES
    bytes_per_s = num_bytes / (time.monotonic() - started_at)
    intact = np.array_equal(pool.read(), _pattern(setup.num_blocks))
    return Measured(route, bytes_per_s, intact)


def _answer(messages: Iterator[bytes]) -> Iterator[Started | Measured]:
    """Answers the Setup, and then each Endpoint, until the messages end."""
    setup = msgspec.json.decode(next(messages), type=Setup)
    gpu, why_no_gpu = _choose_gpu(setup)
    pool = _allocate(_pattern(setup.num_blocks), gpu)

    def start_agent(name: str, *, as_remote: bool = False) -> Agent:
        return Agent(
            name=name,
            address=pool.address,
            num_blocks=setup.num_blocks,
            block_bytes=BLOCK_BYTES,
            gpu=gpu,
            reach=Reach.LOOPBACK_AND_RDMA,
            as_remote=as_remote,
        )

    if setup.is_source:
        agents = [start_agent("near"), start_agent("far", as_remote=True)]
    else:
        agents = [start_agent("destination")]
    endpoints = [agent.endpoint for agent in agents]
    yield Started(endpoints, pool.place, _describe_libraries(), why_no_gpu)
    for message in messages:
        source = msgspec.json.decode(message, type=Endpoint)
        yield _measure(agents[0], pool, source, setup)


def main() -> None:
    channel_fd, log_level = sys.argv[1:]
    logging.basicConfig(format="%(message)s", level=log_level.upper())
    channel = socket.socket(fileno=int(channel_fd))
    try:
        for answer in _answer(channel.makefile("rb")):
            ucx_log().relay()
            channel.sendall(msgspec.json.encode(answer) + b"\n")
    except Exception as error:
        ucx_log().relay()
        channel.sendall(msgspec.json.encode(Failed(str(error) or repr(error))) + b"\n")
        os._exit(1)  # before the pool is freed, which a read may still write to


if __name__ == "__main__":
    main()
