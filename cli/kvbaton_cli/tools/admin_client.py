"""A client for a router's admin port."""

import json
from collections import defaultdict
from typing import Any
from urllib.parse import quote, urlsplit

from prometheus_client.parser import text_string_to_metric_families

from kvbaton.errors import SetupError
from kvbaton.net.http_client import REQUEST_ERRORS, request
from kvbaton.net.sockets import join_address
from kvbaton_cli.runtime import cluster_token

_TIMEOUT_S = 10


class AdminClient:
    """Its calls block, and raise SetupError if the router does not answer or refuses them."""

    def __init__(self, host: str, port: int, token: str | None = None) -> None:
        self._address = join_address(host, port)
        self._token = token or cluster_token.find(port)

    def workers(self) -> list[dict[str, Any]]:
        workers: list[dict[str, Any]] = self._call("GET", "/admin/workers")["workers"]
        return workers

    def drain(self, worker_id: str) -> None:
        self._call("POST", f"/admin/workers/{quote(worker_id, safe='')}/drain")

    def disconnect(self, worker_id: str) -> None:
        """Has the router abort its link to the worker, which it then dials again."""
        self._call("POST", f"/admin/workers/{quote(worker_id, safe='')}/disconnect")

    def can_disconnect(self) -> bool:
        """The first release lacks the route. A router that has it refuses only the method."""
        status, _ = fetch(self._address, "GET", "/admin/workers/any/disconnect")
        return status == 405

    def metrics(self) -> dict[str, float]:
        """The router's own metrics, as `scrape` gives them."""
        return scrape(f"http://{self._address}/metrics")

    def _call(self, method: str, path: str) -> Any:
        status, body = fetch(self._address, method, path, bearer=self._token)
        try:
            answer = json.loads(body)
            if status != 200:
                raise SetupError(f"{self._address} answered: {answer['error']['message']}")
        except (ValueError, KeyError, TypeError) as error:
            raise SetupError(f"{self._address} is not a router's admin port") from error
        return answer


def scrape(url: str) -> dict[str, float]:
    """Each metric, summed over its labels, by its name without the prefix `kvbaton_`."""
    parts = urlsplit(url)
    _, text = fetch(parts.netloc, "GET", parts.path)
    values = defaultdict[str, float](float)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            values[sample.name.removeprefix("kvbaton_")] += sample.value
    return dict(values)


def fetch(address: str, method: str, path: str, bearer: str | None = None) -> tuple[int, str]:
    """The status and the body of one request. Raises SetupError if no response comes."""
    try:
        with request(address, method, path, timeout_s=_TIMEOUT_S, bearer=bearer) as response:
            return response.status, response.read().decode(errors="replace")
    except REQUEST_ERRORS as error:
        raise SetupError(f"nothing answers at {address}: {error}") from error
