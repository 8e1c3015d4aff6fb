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
    source: bool
    blocks: int
    device: str
    timeout_s: float


class Started(Struct, tag=True):
    endpoints: list[Endpoint]  # a source's second one acts as if it were on another host
    memory: str
    libraries: str
    no_gpu: str | None  # why a host's GPU is not used


class Measured(Struct, tag=True):
    route: Route
    bytes_per_s: float
    intact: bool


class Failed(Struct, tag=True):
    reason: str


class HostBuffer:
    place = "host memory"

    def __init__(self, contents: NDArray[np.uint8]) -> None:
        self._array = contents
        self.address: int = contents.ctypes.data

    def read(self) -> NDArray[np.uint8]:
        return self._array

    def clear(self) -> None:
        self._array.fill(0)


def _pattern(blocks: int) -> NDArray[np.uint8]:
    """No two words are alike, so misplaced bytes show too."""
    words = np.arange(1, blocks * BLOCK_BYTES // 8 + 1, dtype=np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    return words.view(np.uint8)


def _choose_gpu(setup: Setup) -> tuple[int | None, str | None]:
    if setup.device == "cpu" or (setup.device == "auto" and not host.has_gpu()):
        return None, None
    try:
        from kvbaton.kernels.select import choose_gpu

        # The two peers take the GPUs that `serve` would give its two workers.
        gpu = choose_gpu("cuda", "auto", local_rank=0 if setup.source else 1, local_world_size=2)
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


def _measure(agent: Agent, pool: "HostBuffer | GpuBuffer", source: Endpoint, s: Setup) -> Measured:
    blocks = range(s.blocks)
    read_and_wait(agent, source, blocks[:1], s.timeout_s)  # connecting is not timed
    pool.clear()
    started, rounds = time.monotonic(), 0
    while not rounds or time.monotonic() - started < _TIMED_S:
        route = read_and_wait(agent, source, blocks, s.timeout_s)
        rounds += 1
    bytes_per_s = rounds * s.blocks * BLOCK_BYTES / (time.monotonic() - started)
    return Measured(route, bytes_per_s, np.array_equal(pool.read(), _pattern(s.blocks)))


def _answer(orders: Iterator[bytes]) -> Iterator[Started | Measured]:
    """First a Setup, then an Endpoint for each transfer, until the orders end."""
    setup = msgspec.json.decode(next(orders), type=Setup)
    gpu, no_gpu = _choose_gpu(setup)
    pool = _allocate(_pattern(setup.blocks), gpu)
    layout, reach = (pool.address, setup.blocks, BLOCK_BYTES), Reach.LOOPBACK_AND_RDMA
    kinds = {"near": False, "far": True} if setup.source else {"destination": False}
    agents = [Agent(n, *layout, gpu=gpu, reach=reach, as_remote=far) for n, far in kinds.items()]
    yield Started([agent.endpoint for agent in agents], pool.place, _describe_libraries(), no_gpu)
    for order in orders:
        yield _measure(agents[0], pool, msgspec.json.decode(order, type=Endpoint), setup)


def main() -> None:
    logging.basicConfig(format="%(message)s", level=sys.argv[2].upper())
    channel = socket.socket(fileno=int(sys.argv[1]))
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
