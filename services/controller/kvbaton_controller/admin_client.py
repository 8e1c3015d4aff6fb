"""Carries orders to the replicas' admin ports, and their reports back."""

import dataclasses
import http.client
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import msgspec

from kvbaton.net.auth import Tokens
from kvbaton.protocol.lifecycle import PATH, Order, Report
from kvbaton_controller.decisions import Replica

log = logging.getLogger(__name__)

_TIMEOUT_S = 2
_REPORT_BYTES = 1 << 16


class AdminClient:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._threads = ThreadPoolExecutor(64, "courier")

    def deliver(self, orders: Iterable[tuple[Replica, Order]]) -> list[Replica]:
        """The same replicas, each with its answer."""
        return list(self._threads.map(lambda each: self._deliver(*each), orders))

    def _deliver(self, replica: Replica, order: Order) -> Replica:
        if replica.address is None:
            return replica
        try:
            for token in self._tokens():  # each pod sees a rotation at its own time
                status, body = _post(replica.address, order, token)
                if status != 401:
                    break
            report = msgspec.json.decode(body, type=Report) if status == 200 else None
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            log.debug("%s does not answer: %s", replica.name, error)
            return replica
        if report is None:
            log.warning("%s refuses orders with %d: %r", replica.name, status, body[:200])
        return dataclasses.replace(replica, answered=True, report=report)


def _post(address: str, order: Order, token: str) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection(address, timeout=_TIMEOUT_S)
    try:
        path = f"{PATH}?{urlencode(msgspec.to_builtins(order))}"
        connection.request("POST", path, headers={"Authorization": f"Bearer {token}".encode()})
        response = connection.getresponse()
        return response.status, response.read(_REPORT_BYTES)
    finally:
        connection.close()
