"""Sends orders to the replicas' admin ports, and collects the reports that they answer with."""

import dataclasses
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import msgspec

from kvbaton.net.auth import Tokens
from kvbaton.net.http_client import REQUEST_ERRORS, request
from kvbaton.protocol.lifecycle import PATH, Order, Report
from kvbaton_controller.decisions import Replica

log = logging.getLogger(__name__)

_TIMEOUT_S = 2
_MAX_REPORT_BYTES = 1 << 16
_MAX_REQUESTS_AT_ONCE = 64


class AdminClient:
    """Asks many replicas at once, so that silent ones hold up a pass only for a short timeout."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._threads = ThreadPoolExecutor(_MAX_REQUESTS_AT_ONCE, "admin-client")

    def send_orders(self, orders: Iterable[tuple[Replica, Order]]) -> list[Replica]:
        """Sends each replica its order, and waits until all have answered or timed out.

        Returns the replicas in the same order, with `answered` and `report` filled in. One that
        cannot be reached comes back unchanged, and one that refuses the order has no report.
        """
        answers = [self._threads.submit(self._send, replica, order) for replica, order in orders]
        return [answer.result() for answer in answers]

    def _send(self, replica: Replica, order: Order) -> Replica:
        if replica.address is None:
            return replica
        try:
            for token in self._tokens():  # each pod sees a rotation at its own time
                status, body = _post(replica.address, order, token)
                if status != 401:
                    break
            report = msgspec.json.decode(body, type=Report) if status == 200 else None
        except (*REQUEST_ERRORS, msgspec.DecodeError) as error:
            log.debug("%s does not answer: %s", replica.name, error)
            return replica
        if report is None:
            log.warning("%s refuses orders with %d: %r", replica.name, status, body[:200])
        return dataclasses.replace(replica, answered=True, report=report)


def _post(address: str, order: Order, token: str) -> tuple[int, bytes]:
    path = f"{PATH}?{urlencode(msgspec.to_builtins(order))}"
    with request(address, "POST", path, timeout_s=_TIMEOUT_S, bearer=token) as response:
        return response.status, response.read(_MAX_REPORT_BYTES)
