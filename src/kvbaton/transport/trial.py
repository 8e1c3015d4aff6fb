"""Trial reads, which show what UCX would do for a worker's peers."""

import time
from collections.abc import Sequence

from kvbaton.errors import SetupError
from kvbaton.protocol.messages import Endpoint
from kvbaton.transport.advice import advise
from kvbaton.transport.agent import Agent, Outcome
from kvbaton.transport.devices import locked_memory_limit, rdma_ports
from kvbaton.transport.routes import Route, Transport

_POLL_S = 0.0002


def read_and_wait(agent: Agent, source: Endpoint, blocks: Sequence[int], timeout_s: float) -> Route:
    """Reads the source's `blocks` into the same blocks here, and returns the route that it took.

    Raises SetupError if the read fails or times out. It may then still write, so the pool must not
    be used.
    """
    handle = agent.start_read(source, blocks, blocks, agent.heads)
    if handle is None:
        raise SetupError("UCX found no way to the peer")
    deadline = time.monotonic() + timeout_s
    route = agent.peers[source.name]
    while (outcome := agent.poll(handle)) is Outcome.PENDING:
        if time.monotonic() > deadline:
            raise SetupError(f"a read by {route} did not end within {timeout_s:g} s")
        time.sleep(_POLL_S)
    if outcome is not Outcome.DONE:
        raise SetupError(f"a read by {route} failed")
    return route


def why_no_rdma(agent: Agent, timeout_s: float) -> str | None:
    """Returns None if KV from another host would come by RDMA, and else the reason with advice.

    It reads the pool's first block onto itself, from a second agent that stands in for a peer on
    another host. So the pool must not be in use yet. If a reason is returned, drop the agent, which
    ends a read that may still be pending.
    """
    pool = agent.endpoint
    try:
        stand_in = Agent(
            name=f"{pool.name}-trial",
            address=pool.address,
            num_blocks=1,
            block_bytes=agent.block_bytes,
            heads=agent.heads,
            gpu=pool.gpu,
            reach=agent.reach,
            as_remote=True,
        )
        route = read_and_wait(agent, stand_in.endpoint, [0], timeout_s)
    except SetupError as error:
        transport = Transport.UNKNOWN
        finding = f"a trial read failed: {error}"
    else:
        agent.forget(stand_in.endpoint.name)
        agent.bytes_asked[route.transport] -= agent.block_bytes  # the metric counts only KV
        if route.transport is Transport.RDMA:
            return None
        transport = route.transport
        finding = f"KV from other hosts would come by {route}"
    advice = advise(transport, rdma_ports(), locked_memory_limit(), gpu=pool.gpu is not None)
    return f"{finding}. {advice}"
