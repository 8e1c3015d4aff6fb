"""A client of resumable streams that shows every event."""

import itertools
import json
from typing import NamedTuple

import httpx


class Event(NamedTuple):
    id: str | None
    text: str  # its other lines

    @property
    def data(self):
        data = self.text.rpartition("data: ")[2]
        return data if data == "[DONE]" else json.loads(data)


def parse_events(lines):
    event_id, own = None, []
    for line in lines:
        if line.startswith("id: "):
            event_id = line.removeprefix("id: ")
        elif line and not line.startswith(":"):
            own.append(line)
        elif not line and own:
            yield Event(event_id, "\n".join(own))
            event_id, own = None, []


def headers_for(after=None, key="key"):
    headers = {"Authorization": f"Bearer {key}", "Kvbaton-Resumable": "true"}
    return headers | ({"Last-Event-ID": after} if after else {})


def open_events(front, path, body, after=None, key="key"):
    """Yields a stream's events. Closing the generator is the client leaving."""
    headers, body = headers_for(after, key), body | {"stream": True}
    with httpx.stream("POST", front.url + path, json=body, headers=headers, timeout=120) as reply:
        assert reply.status_code == 200, reply.read()
        assert reply.headers["Kvbaton-Resumable"] == "true"
        yield from parse_events(reply.iter_lines())


def take(events, count):
    taken = list(itertools.islice(events, count))
    assert len(taken) == count
    return taken


def by_choice(events):
    """The choices of the chunks of chat or completions, whose turns depend on timing."""
    chunks = {}
    for event in events:
        assert "error" not in event.data, event
        for choice in () if event.data == "[DONE]" else event.data["choices"]:
            chunks.setdefault(choice["index"], []).append(choice)
    return chunks
