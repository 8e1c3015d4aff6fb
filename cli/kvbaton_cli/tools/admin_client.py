"""A client for a router's admin port."""

import http.client
import json
from collections import defaultdict
from typing import Any
from urllib.parse import quote, urlsplit

from prometheus_client.parser import text_string_to_metric_families

from kvbaton.errors import SetupError
from kvbaton.net.sockets import join_address
from kvbaton_cli.runtime import cluster_token


class AdminClient:
    def __init__(self, host: str, port: int, token: str | None = None) -> None:
        self._address = (host, port)
        self._token = token or cluster_token.find(port)

    def workers(self) -> list[dict[str, Any]]:
        workers: list[dict[str, Any]] = self._call("GET", "/admin/workers")["workers"]
        return workers

    def drain(self, worker_id: str) -> None:
        self._call("POST", f"/admin/workers/{quote(worker_id, safe='')}/drain")

    def disconnect(self, worker_id: str) -> None:
        """Has the router abort its control connection to the worker, which it then dials again."""
        self._call("POST", f"/admin/workers/{quote(worker_id, safe='')}/disconnect")

    def metrics(self) -> dict[str, float]:
        """The router's own."""
        return scrape(f"http://{join_address(*self._address)}/metrics")

    def _call(self, method: str, path: str) -> Any:
        where = join_address(*self._address)
        status, body = fetch(where, method, path, f"Bearer {self._token}")
        try:
            if status != 200:
                raise SetupError(f"{where} answered: {json.loads(body)['error']['message']}")
            return json.loads(body)
        except (ValueError, KeyError, TypeError) as error:
            raise SetupError(f"{where} is not a router's admin port") from error


def scrape(url: str) -> dict[str, float]:
    """Each metric, summed over its labels, by its name less the prefix `kvbaton_`."""
    parts, values = urlsplit(url), defaultdict[str, float](float)
    for family in text_string_to_metric_families(fetch(parts.netloc, "GET", parts.path)[1]):
        for sample in family.samples:
            values[sample.name.removeprefix("kvbaton_")] += sample.value
    return dict(values)


def fetch(where: str, method: str, path: str, authorization: str = "") -> tuple[int, str]:
    connection = http.client.HTTPConnection(where, timeout=10)
    try:
        connection.request(method, path, headers={"Authorization": authorization.encode()})
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        raise SetupError(f"nothing answers at {where}: {error}") from error
    finally:
        connection.close()
