"""How far a stream has been delivered, and the request that asks for the rest."""

import re
from typing import Protocol
from urllib.parse import quote

import httpx2

from kvbaton_client.events import Event, json_object

CURSOR_HEADER = "Last-Event-ID"
_RESUMABLE_HEADER = "Kvbaton-Resumable"
_GENERATING_PATH = re.compile(r"/(completions|responses|messages)$")
_STORED_RESPONSE_PATH = re.compile(r"/responses/[^/]+$")


class Position(Protocol):
    """Follows the events that the caller has been given."""

    def is_followed_by(self, response: httpx2.Response) -> bool:
        """Whether this event stream goes on from here. If not, it is a reply of its own."""

    def advance(self, event: Event) -> bool:
        """Moves past the event. Returns False if the caller has had it or does not want it."""

    def request_for_rest(self) -> httpx2.Request | None:
        """None if no request is sure to give exactly the rest."""


class CursorPosition:
    """The id of the last event. The same request with that id as Last-Event-ID gives the rest."""

    def __init__(self, request: httpx2.Request) -> None:
        self._request = request
        self._cursor = request.headers.get(CURSOR_HEADER, "")
        self._has_advanced = False

    def is_followed_by(self, response: httpx2.Response) -> bool:
        return _RESUMABLE_HEADER in response.headers  # other servers' ids are not cursors

    def advance(self, event: Event) -> bool:
        self._cursor = event.field(b"id").decode("ascii", errors="replace")
        self._has_advanced = True
        return True

    def request_for_rest(self) -> httpx2.Request | None:
        if self._has_advanced and not self._cursor:  # a gateway has dropped the id
            return None
        headers = self._request.headers.copy()
        if self._cursor:
            headers[CURSOR_HEADER] = self._cursor
            # The cursor alone asks for ids. If a proxy drops it, the new reply that the router
            # begins is then not marked as resumable, and cannot be taken for the rest.
            headers.pop(_RESUMABLE_HEADER, None)
        return httpx2.Request(
            "POST", self._request.url, headers=headers, content=self._request.content
        )


class BackgroundPosition:
    """The sequence number of a background response's last event.

    The rest comes by GET, since a second POST would start a second response.
    """

    def __init__(self, request: httpx2.Request) -> None:
        self._request = request
        self._url = request.url if request.method == "GET" else None
        self._last_number = -1
        starting_after = request.url.params.get("starting_after", "")
        self._last_unwanted = int(starting_after) if starting_after.isdecimal() else -1

    def is_followed_by(self, response: httpx2.Response) -> bool:
        return True  # its events have numbers, so none is passed on twice

    def advance(self, event: Event) -> bool:
        data = json_object(event.field(b"data"))
        if self._url is None and (response_id := data.get("response", {}).get("id")):
            url = self._request.url
            path = f"{url.path}/{quote(response_id, safe='')}"
            self._url = url.copy_with(path=path).copy_set_param("stream", "true")
        number = data.get("sequence_number")
        if not isinstance(number, int):
            return True
        is_new = number > max(self._last_number, self._last_unwanted)
        self._last_number = max(self._last_number, number)
        return is_new

    def request_for_rest(self) -> httpx2.Request | None:
        if self._url is None:
            return None
        # The caller's own `starting_after` may lie past the last event. Only a stream from the
        # start then shows that the response has ended.
        url = self._url.copy_remove_param("starting_after")
        if self._last_number >= 0:
            url = url.copy_set_param("starting_after", self._last_number)
        headers = self._request.headers.copy()
        for name in ("Content-Length", "Content-Type"):
            headers.pop(name, None)
        return httpx2.Request("GET", url, headers=headers)


def start_of(request: httpx2.Request) -> Position | None:
    """The position at the start of the request's stream, or None if it asks for no such stream.

    It marks a request that is resumed by cursor, so that the server gives its events ids.
    """
    path = request.url.path
    if request.method == "GET" and _STORED_RESPONSE_PATH.search(path):
        return BackgroundPosition(request) if request.url.params.get("stream") == "true" else None
    is_repeatable = isinstance(request.stream, httpx2.ByteStream)
    if request.method != "POST" or not is_repeatable or not _GENERATING_PATH.search(path):
        return None
    body = json_object(request.read())
    if not body.get("stream"):
        return None
    if body.get("background") and path.endswith("/responses"):
        return BackgroundPosition(request)
    if not request.headers.get(CURSOR_HEADER):
        request.headers.setdefault(_RESUMABLE_HEADER, "true")
    return CursorPosition(request)
