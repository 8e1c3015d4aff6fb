"""What --require-rdma does: hold a worker back until a trial read goes by RDMA."""

import logging
import time
from collections.abc import Callable

from kvbaton.errors import SetupError
from kvbaton.transport.advice import advise
from kvbaton.transport.agent import Agent
from kvbaton.transport.devices import locked_memory_limit, rdma_ports
from kvbaton.transport.routes import Transport
from kvbaton.transport.trial import why_no_rdma

log = logging.getLogger(__name__)

_RETRY_S = 15.0


def wait_for_rdma(
    start_agent: Callable[[], Agent], timeout_s: float, on_unready: Callable[[str], None]
) -> Agent:
    """Blocks until an agent passes the trial, and returns that agent.

    `on_unready` is given the reason for each failure, and may raise to end the wait. UCX looks for
    devices only when an agent starts, so each try starts a new one.
    """
    while True:
        try:
            agent = start_agent()
        except SetupError as error:
            advice = advise(Transport.UNKNOWN, rdma_ports(), locked_memory_limit(), gpu=False)
            reason: str | None = f"{error}. {advice}"
        else:
            reason = why_no_rdma(agent, timeout_s)
            if reason is None:
                log.info("a trial read went by RDMA")
                return agent
            del agent  # which ends a trial read that may still be pending
        on_unready(f"--require-rdma is set, but {reason}")
        time.sleep(_RETRY_S)
