"""Cursors, and the events that follow one, for replies with reasoning and tool calls."""

import asyncio
import dataclasses
import json
import random
import time

import msgspec
import pytest

from kvbaton_router.api import generation as generation_module
from kvbaton_router.api.body.parsing import parse
from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.generation import Generation
from kvbaton_router.api.resuming.cursor import (
    Cursor,
    Position,
    Resolved,
    digest_of_body,
    digest_of_spec,
)
from kvbaton_router.api.resuming.event_ids import (
    MAX_CHOICES,
    EventIds,
    read_cursor,
    wants_event_ids,
)
from kvbaton_router.api.resuming.events import TrackedEvents
from kvbaton_router.api.routes.reply import Reply
from tests.router.rig import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    Api,
    Pinning,
    call,
    context,
    spec_of,
)
from tests.support.resuming import by_choice, parse_events
from tests.support.templates import HELLO, TOOLS, served, with_template

CALL = '<tool_call>\n{"name": "now", "arguments": {"a": "\\n\\n"}}\n</tool_call>'
WRITTEN = f"<think>a\n\nb</think>é€\n\nx{CALL}{CALL}</s>"
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
RESOLVED = Resolved(bytes(range(16)), 1000.5, 2**64 - 1, (8192,), b"b" * 8, b"s" * 8)
REQUESTS = {
    "chat": (CHAT, {"messages": HELLO, "tools": TOOLS, "logprobs": True}),
    "a stop string": (COMPLETIONS, {"prompt": "a", "max_tokens": 99, "stop": "x<tool"}),
    "responses": (RESPONSES, {"input": "Hello", "tools": FLAT_TOOLS, "top_logprobs": 1}),
}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return served(with_template(tiny, tmp_path_factory.mktemp("resuming") / "model", "hermes"))


def stream(dialect, spec, model, after=None, written=WRITTEN, **script):
    """Returns the stream's text."""
    start = after and read_cursor({"Last-Event-ID": after}, "own", ["secret"]).position

    async def run():
        generation = Generation(spec, model.tokenizer, Pinning(model, written, **script), int)
        formatter = dialect.formatter(spec, model, generation)
        ids = EventIds(RESOLVED, "own", "secret")
        reply = Reply(
            generation,
            formatter,
            stream=True,
            error_body=dialect.error_body,
            on_status=int,
            on_end=str,
            events=TrackedEvents(generation, formatter, start, ids.label),
        )
        return await call(reply, {})

    return asyncio.run(run())[1].decode()


def events(*arguments, **options):
    return list(parse_events(stream(*arguments, **options).split("\n")))


@pytest.mark.parametrize(("dialect", "fields"), REQUESTS.values(), ids=REQUESTS)
def test_after_any_event_the_rest_is_the_same_with_the_same_ids(model, dialect, fields):
    spec = spec_of(dialect, model, **fields, stream=True)
    whole = events(dialect, spec, model)
    assert len({event.id for event in whole}) == len(whole) > 10
    for count, event in enumerate(whole, 1):
        assert events(dialect, spec, model, after=event.id) == whole[count:]


def test_choices_lose_and_repeat_nothing_however_they_take_turns(model):
    spec = spec_of(CHAT, model, messages=HELLO, tools=TOOLS, n=3, stream=True)
    expected = by_choice(events(CHAT, spec, model))
    choose = random.Random(0)
    for _ in range(10):
        got = []
        while not got or got[-1].data != "[DONE]":
            after, at_once = got[-1].id if got else None, choose.choice([None, 11, 40])
            got += events(CHAT, spec, model, after, tokens_at_once=at_once)[: choose.randint(1, 99)]
        assert by_choice(got) == expected


@pytest.mark.parametrize("written", [WRITTEN.replace("b", "c"), "</s>"])
def test_other_tokens_than_those_delivered_give_only_an_error(model, written):
    spec = spec_of(CHAT, model, messages=HELLO, stream=True)
    after = events(CHAT, spec, model)[20].id
    error, done = events(CHAT, spec, model, after, written=written)
    assert (error.data["error"]["code"], done.data) == ("stream_changed", "[DONE]")
    assert (error.id, done.id) == (None, None)


def test_an_error_has_no_id_so_the_stream_can_be_resumed_before_it(model):
    spec = spec_of(RESPONSES, model, input="Hello", stream=True)
    *head, error, failed = events(RESPONSES, spec, model, written=WRITTEN[:20], failure="no_worker")
    assert (error.id, failed.id) == (None, None)
    assert head + events(RESPONSES, spec, model, head[-1].id) == events(RESPONSES, spec, model)


def test_a_ping_among_ids_has_no_blank_line(model, monkeypatch):
    """The openai SDK would make an empty event of it, and fail to parse that."""
    monkeypatch.setattr(generation_module, "PING_PERIOD_S", 0.0001)
    spec = spec_of(CHAT, model, messages=HELLO, stream=True)
    text = stream(CHAT, spec, model, tokens_at_once=5)
    assert ": ping\n" in text
    assert ": ping\n\n" not in text


def test_an_id_is_read_back_whole_and_stays_short_enough_for_a_header():
    resolved = msgspec.structs.replace(RESOLVED, adapter_digest="a" * 32)
    position = Position.at_start(MAX_CHOICES)
    for index, choice in enumerate(position.choices):
        position.pin(index, f"{index % 4:012}", cached_tokens=60_000)
        choice.num_pieces = 60_000
    (event,) = parse_events(
        EventIds(resolved, "ü", "new").label(b"data: 1\n\n", position).decode().split("\n")
    )
    assert len(event.id) < 3000
    headers = {"Last-Event-ID": f" {event.id} "}
    assert read_cursor(headers, "ü", ["old", "new"]) == Cursor(resolved, position)
    with pytest.raises(ApiError, match="not the id of an event"):
        read_cursor(headers, "ü", ["old"])


def test_no_character_of_an_id_can_be_changed():
    labelled = EventIds(RESOLVED, "own", "secret").label(b"", Position.at_start(1))
    event_id = labelled.decode().removeprefix("id: ").strip()
    for at, own in enumerate(event_id):
        for other in set("AB.é") - {own}:
            forged = event_id[:at] + other + event_id[at + 1 :]
            with pytest.raises(ApiError):
                read_cursor({"Last-Event-ID": forged}, "own", ["secret"])


def test_a_genuine_id_in_another_format_is_refused():
    labelled = EventIds({"new": 1}, "own", "secret").label(b"", Position.at_start(1))
    with pytest.raises(ApiError, match="another release"):
        read_cursor({"Last-Event-ID": labelled.decode().removeprefix("id: ")}, "own", ["secret"])


def test_the_ids_and_digests_of_this_release_hold_in_later_ones(tiny):
    """A rollout replaces routers, which is just when streams are resumed."""
    event_id = (
        "lsQQAAECAwQFBgcICQoLDA0OD8tAj0QAAAAAAM___________5HNIADECGJiYmJiYmJixAhzc3Nzc3Nzcw."
        "lJKTAAAAkwEAIADOiQ4K4JGsMDEyMzQ1Njc4OWFi.5WKVmsR_tWfwv7zVMpvR"
    )
    position = Position.at_start(2)
    position.pin(1, "0123456789ab", 32)
    position.add_piece(1, 77)
    assert read_cursor({"Last-Event-ID": event_id}, "own", ["secret"]) == Cursor(RESOLVED, position)
    model = served(tiny)
    specs = [
        spec_of(CHAT, model, messages=HELLO, stream=True),
        spec_of(COMPLETIONS, model, prompt="a", stream=True, echo=True, n=2),
        spec_of(RESPONSES, model, input="Hello", stream=True),
    ]
    digests = [*map(digest_of_spec, specs), digest_of_body("/v1/x", {"b": [1.5, "é"], "a": None})]
    assert " ".join(digest.hex() for digest in digests) == (
        "a1871ecc61712209 b636a9d7d3e6f114 ea790ff2ae63db1b 00b7a30db5b51520"
    )


def test_a_template_writes_the_date_of_the_first_request(tiny):
    model = served(tiny, chat_template='{{ strftime_now("%Y") }}')
    request = parse(json.dumps({"messages": HELLO}).encode(), CHAT.request_type)
    first = dataclasses.replace(context(model), now=time.mktime((1999, 6, 1, 0, 0, 0, 0, 0, 0)))
    resolved = Resolved.of(first, CHAT.to_spec(request, first), b"")
    resolved = msgspec.msgpack.decode(msgspec.msgpack.encode(resolved), type=Resolved)
    spec = CHAT.to_spec(request, resolved.apply_to(context(model)))
    assert model.tokenizer.decode(list(spec.prompts[0].token_ids)) == "1999"


@pytest.mark.parametrize(("value", "wanted"), [("True ", True), ("1", True), ("false", False)])
def test_the_header_is_read_as_clients_write_it(value, wanted):
    assert wants_event_ids({"Kvbaton-Resumable": value}) is wanted


@pytest.mark.parametrize(
    ("value", "fields", "words"),
    [
        (b"please", {}, "must be true or false"),
        (b"true", {"prompt": ["a"] * 3, "n": 100}, "at most 256 choices"),
    ],
)
def test_a_stream_that_cannot_be_resumable_is_refused(model, value, fields, words):
    scope = {"method": "POST", "path": COMPLETIONS.path, "headers": [(b"kvbaton-resumable", value)]}
    body = json.dumps({"prompt": "a", "stream": True} | fields).encode()
    status, reply = asyncio.run(call(Api(model).app, scope, body))
    assert status == 400
    assert words in reply.decode()
