"""Reads a stream of the Messages API, and checks the order of its events on the way."""

import json
import re

import pydantic_core

from tests.support.resuming import parse_events

_ORDER = re.compile(
    "message_start "
    "(content_block_start (content_block_delta )*content_block_stop )*"
    "message_delta message_stop"
)
_DELTAS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("thinking", "signature"),
    "input_json_delta": ("tool_use", "partial_json"),
}


def events_of(stream):
    events = list(parse_events(stream.split("\n")))
    for event in events:
        assert event.text.startswith(f"event: {event.data['type']}\ndata: ")
    return [event.data for event in events]


def input_deltas(events):
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    return [delta["partial_json"] for delta in deltas if delta.get("partial_json")]


def accumulate(events):
    """Returns the message. Like Anthropic's Python SDK, it raises on input that is not JSON."""
    assert _ORDER.fullmatch(" ".join(event["type"] for event in events))
    start, *middle, last, _ = json.loads(json.dumps(events))
    message = start["message"]
    content = message["content"]
    assert (content, message["stop_reason"]) == ([], None)
    for event in middle:
        if event["type"] == "content_block_start":
            content.append(event["content_block"])
            written = ""
        elif event["type"] == "content_block_delta":
            block = content[-1]
            block_type, field = _DELTAS[event["delta"]["type"]]
            assert block["type"] == block_type
            if block_type != "tool_use":
                block[field] += event["delta"][field]
            elif written := written + event["delta"][field]:
                block["input"] = pydantic_core.from_json(written, allow_partial=True)
        assert event["index"] == len(content) - 1
    return message | last["delta"] | {"usage": message["usage"] | last["usage"]}


def prompt_length(usage):
    counts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return sum(usage[name] for name in counts)
