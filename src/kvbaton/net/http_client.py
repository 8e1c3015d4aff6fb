"""One blocking HTTP request on a connection of its own, for the controller and the tools.

It uses the standard library's `http.client`, which reads no proxy variable, follows no redirect,
never retries, and hands over each line of a streamed reply as soon as it has arrived.
"""

import contextlib
import http.client
from collections.abc import Iterator, Mapping
from http.client import HTTPResponse

# What a request raises if the server cannot be reached, times out or does not speak HTTP.
REQUEST_ERRORS = (OSError, http.client.HTTPException)


@contextlib.contextmanager
def request(
    address: str,
    method: str,
    path: str,
    *,
    timeout_s: float,
    bearer: str | None = None,
    json_body: str | None = None,
    headers: Mapping[str, str] | None = None,
    secure: bool = False,
) -> Iterator[HTTPResponse]:
    """Sends a request to HOST:PORT and yields the response, whatever its status, for reading.

    `timeout_s` bounds the connecting and each read, not the whole. The block's end closes the
    connection. Sending and reading both raise one of REQUEST_ERRORS.
    """
    sent: dict[str, str | bytes] = dict(headers or {})
    if bearer is not None:
        sent["Authorization"] = f"Bearer {bearer}".encode()  # a str would be sent as Latin-1
    if json_body is not None:
        sent["Content-Type"] = "application/json"
    connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
    with contextlib.closing(connect(address, timeout=timeout_s)) as connection:
        connection.request(method, path, json_body, sent)
        with connection.getresponse() as response:
            yield response
