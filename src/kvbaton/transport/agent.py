"""One NIXL agent over one KV pool. This is the only module that calls NIXL."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

from kvbaton import host
from kvbaton.errors import SetupError
from kvbaton.protocol.messages import Endpoint
from kvbaton.transport.devices import rdma_ports
from kvbaton.transport.routes import Route, RouteBook, Transport
from kvbaton.transport.ucx_log import ucx_log

log = logging.getLogger(__name__)


class Outcome(Enum):
    """How a read stands."""

    PENDING = auto()
    DONE = auto()
    FAILED = auto()  # and nothing more will be written
    UNKNOWN = auto()  # failed in a way that does not prove that the writes have stopped


class Reach(Enum):
    """The networks on which an agent listens. It matters because UCX authenticates nobody."""

    LOOPBACK = auto()
    LOOPBACK_AND_RDMA = auto()
    EVERYWHERE = auto()


def _ucx_defaults(reach: Reach, *, on_gpu: bool) -> dict[str, str]:
    """The variables that UCX gets unless the user has set them."""
    defaults = {
        # Otherwise adding a peer blocks for as long as packets to it are dropped.
        "UCX_TCP_CONN_NB": "y",
        # Otherwise UCX copies through a buffer wherever it reckons that the network is the limit.
        "UCX_ZCOPY_THRESH": "1",
    }
    if on_gpu:
        # Otherwise reads between GPUs that share no NVLink go through the host.
        defaults["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
        # Otherwise a dead peer's pool stays mapped, and its successor finds the GPU full.
        defaults["UCX_CUDA_IPC_CACHE"] = "n"
    if reach is not Reach.EVERYWHERE:
        ports = rdma_ports() if reach is Reach.LOOPBACK_AND_RDMA else []
        usable = [port.name for port in ports if port.usable]
        defaults["UCX_NET_DEVICES"] = ",".join(["lo", *usable])
    if not Path("/sys/module/efa").exists():  # its module crashes at exit beside Debian's rdma-core
        defaults["UCX_MODULES"] = "^efa"
    return defaults


@contextlib.contextmanager
def _ucx_settings(reach: Reach, *, on_gpu: bool, as_remote: bool) -> Iterator[None]:
    """Sets UCX's variables while an agent starts, since UCX reads only the environment.

    Afterwards the environment is put back, since it would mislead a child process.
    """
    defaults = _ucx_defaults(reach, on_gpu=on_gpu)
    settings = {name: value for name, value in defaults.items() if name not in os.environ}
    settings["UCX_PROTO_INFO"] = "remote memory read*"  # prints the tables that `routes` parses
    settings["UCX_LOG_FILE"] = ucx_log().path
    if as_remote:
        settings["UCX_TLS"] = "^sm,self,cuda_ipc"  # all but those within one host
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
        ucx_log().attach()
        ucx_log().relay()


def _load_nixl() -> Any:
    # NIXL imports torch only to learn which CUDA to match. Without a GPU, any will do.
    hide_torch = "torch" not in sys.modules and not host.has_gpu()
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        # The public wrapper fixes the progress thread's delay at 0, which spins a core for ever.
        from nixl import _bindings
    finally:
        if hide_torch:
            del sys.modules["torch"]
    return _bindings


class Agent:
    """Lets peers read this rank's KV pool, and reads theirs into it.

    A pool is one run of memory. It holds equal blocks, and a block holds its KV heads one after
    another. So any range of heads in a block is contiguous, which lets workers with different
    numbers of ranks read each other. A peer here is one other agent, by its name.

    Only one thread at a time may call the methods, and they can block. Other threads may read the
    attributes. The pool must outlive the agent, and every read into it.
    """

    def __init__(
        self,
        name: str,
        address: int,
        num_blocks: int,
        block_bytes: int,
        *,
        heads: range = range(1),
        gpu: int | None = None,
        reach: Reach,
        as_remote: bool = False,
    ) -> None:
        """Starts NIXL and registers the pool at `address` with it. Raises SetupError.

        `heads` are the model's KV heads that this pool holds, and `gpu` is None for host memory.
        With `as_remote`, it offers its peers only the transports that would work between hosts.
        """
        self.block_bytes = block_bytes
        self.heads = heads
        self.reach = reach
        # The route from each connected peer. It is replaced, never changed, for other threads.
        self.peers: Mapping[str, Route] = {}
        self.bytes_asked = dict.fromkeys(Transport, 0)  # in all reads that have begun
        self._head_bytes = block_bytes // len(heads)
        self._route_book = RouteBook()
        try:
            with _ucx_settings(reach, on_gpu=gpu is not None, as_remote=as_remote):
                self._start_nixl(name)
                self._register_pool(address, num_blocks * block_bytes, gpu)
        except Exception as error:  # NIXL's errors share no base class
            raise SetupError(f"NIXL cannot start its UCX back end: {error}") from error
        # All that a peer needs in order to read this pool. A router passes it on.
        self.endpoint = Endpoint(
            name=name,
            metadata=self._nixl_agent.getLocalMD(),
            address=address,
            blocks=num_blocks,
            gpu=gpu,
            heads=(heads.start, heads.stop),
        )

    def start_read(
        self,
        source: Endpoint,
        remote_blocks: Sequence[int],
        local_blocks: Sequence[int],
        heads: range,
    ) -> int | None:
        """Starts to copy `heads` of each remote block into the local block at the same index.

        Both pools must hold those heads. It returns a handle for `poll`, or None if the read could
        not start, in which case nothing is written. On one host, this call itself copies it all.
        """
        local = self._block_offsets(self.endpoint, local_blocks, heads)
        remote = self._block_offsets(source, remote_blocks, heads)
        return self.start_copies(
            source, remote, local, [len(heads) * self._head_bytes] * len(local)
        )

    def start_copies(
        self,
        source: Endpoint,
        remote_offsets: Sequence[int],
        local_offsets: Sequence[int],
        sizes: Sequence[int],
    ) -> int | None:
        """Is like `start_read`, for any runs of bytes. Offsets count from the pools' starts."""
        try:
            local = self._descriptors(self.endpoint, local_offsets, sizes)
            remote = self._descriptors(source, remote_offsets, sizes)
            if source.name in self.peers:
                handle = self._post_read(source, local, remote)
            else:
                handle = self._connect_and_post_read(source, local, remote)
        except Exception as error:
            log.warning("cannot start a read from %s: %s", source.name, error)
            return None
        transport = self.peers[source.name].transport
        self.bytes_asked[transport] += sum(sizes)
        return handle

    def poll(self, handle: int) -> Outcome:
        """Says how a read stands. After any outcome but PENDING, the handle must not be used."""
        try:
            if self._nixl_agent.getXferStatus(handle) == self._nixl.NIXL_IN_PROG:
                return Outcome.PENDING
            outcome = Outcome.DONE
        # NotFound: another read saw the disconnection first, and NIXL dropped the peer.
        except (self._nixl.nixlRemoteDisconnectError, self._nixl.nixlNotFoundError):
            outcome = Outcome.FAILED
        except Exception as error:
            log.warning("a read failed, and its blocks will not be used again: %s", error)
            outcome = Outcome.UNKNOWN
        with contextlib.suppress(Exception):
            self._nixl_agent.releaseXferReq(handle)
        return outcome

    def forget(self, peer: str) -> None:
        """Disconnects, so that the next read connects afresh. No read from it may be pending."""
        if peer in self.peers:
            self.peers = {name: route for name, route in self.peers.items() if name != peer}
            self._disconnect(peer)

    def _start_nixl(self, name: str) -> None:
        self._nixl = _load_nixl()
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True  # so that peers can read while this process computes
        config.pthrDelay = 100_000  # microseconds; traffic wakes it sooner
        self._nixl_agent = self._nixl.nixlAgent(name, config)
        self._nixl_agent.createBackend("UCX", {})

    def _register_pool(self, address: int, num_bytes: int, gpu: int | None) -> None:
        region = (address, num_bytes, gpu or 0, "")  # the last two are the device and a label
        self._nixl_agent.registerMem(self._nixl.nixlRegDList(self._memory_type(gpu), [region]))

    def _connect_and_post_read(self, source: Endpoint, local: Any, remote: Any) -> int:
        """UCX chooses its transport at the first read, so this also learns the peer's route."""
        with ucx_log().capture() as lines:
            with ucx_log().debugging():
                self._nixl_agent.loadRemoteMD(source.metadata)
            try:
                handle = self._post_read(source, local, remote)
            except Exception:
                self._disconnect(source.name)
                raise
        route = self._route_book.identify(lines, self.block_bytes, from_gpu=source.gpu is not None)
        self.peers = {**self.peers, source.name: route}
        return handle

    def _post_read(self, source: Endpoint, local: Any, remote: Any) -> int:
        operation = self._nixl.NIXL_READ
        handle: int = self._nixl_agent.createXferReq(operation, local, remote, source.name)
        with contextlib.suppress(Exception):  # the handle keeps the error, for `poll`
            self._nixl_agent.postXferReq(handle)
        return handle

    def _disconnect(self, peer: str) -> None:
        """Does nothing if NIXL has dropped the peer by itself."""
        no_descriptors = self._nixl.nixlXferDList(self._nixl.DRAM_SEG)
        if self._nixl_agent.checkRemoteMD(peer, no_descriptors) == self._nixl.NIXL_SUCCESS:
            self._nixl_agent.invalidateRemoteMD(peer)

    def _block_offsets(self, pool: Endpoint, blocks: Sequence[int], heads: range) -> list[int]:
        """Returns where `heads` begin in each of the pool's `blocks`."""
        first_head, end_head = pool.heads
        heads_per_block = end_head - first_head
        heads_before = heads.start - first_head
        return [(block * heads_per_block + heads_before) * self._head_bytes for block in blocks]

    def _descriptors(self, pool: Endpoint, offsets: Sequence[int], sizes: Sequence[int]) -> Any:
        """Returns NIXL's list of memory ranges."""
        table = np.zeros((len(offsets), 3), dtype=np.uint64)
        table[:, 0] = np.array(offsets, dtype=np.uint64) + pool.address  # the address
        table[:, 1] = sizes  # the length
        table[:, 2] = pool.gpu or 0  # the device
        return self._nixl.nixlXferDList(self._memory_type(pool.gpu), table)

    def _memory_type(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG
