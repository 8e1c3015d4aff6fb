"""The openai SDK with the resuming clients, against a server that breaks as told."""

import asyncio
import json
import logging
import threading
import time

import httpx2
import openai
import pytest

from kvbaton_client import AsyncResumingClient, ResumingClient, events, resumption
from tests.python_client.scripted import Answer, Scripted, refusal

DONE = b"id: end\ndata: [DONE]\n\n"
WORDS = ["zero", "één", "two\u2028", '"error"']


def chunk(number, with_id=True):
    data = json.dumps({"choices": [{"text": WORDS[number]}]}, ensure_ascii=False)
    return (f"id: c{number}\n" if with_id else "").encode() + f"data: {data}\n\n".encode()


def rest(start):
    return Answer([*map(chunk, range(start, len(WORDS))), DONE])


def failure(code):
    error = json.dumps({"error": {"message": f"it was {code}", "code": code}})
    return f"data: {error}\n\ndata: [DONE]\n\n".encode()


def response_event(number, kind="output_text.delta"):
    data = {"type": f"response.{kind}", "sequence_number": number}
    if kind != "output_text.delta":
        data["response"] = {"id": "resp_1", "error": None}
    return f"event: response.{kind}\ndata: {json.dumps(data)}\n\n".encode()


BACKGROUND = [response_event(0, "created"), *map(response_event, (1, 2))]
BACKGROUND.append(response_event(3, "completed"))


def complete(sdk):
    return sdk.completions.create(model="m", prompt="p", stream=True)


def respond_in_background(sdk):
    return sdk.responses.create(model="m", input="p", stream=True, background=True)


def texts(chunks):
    return [each.choices[0].text for each in chunks]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(resumption, "_FIRST_PAUSE_S", 0.001)
    with Scripted() as started:
        yield started


@pytest.fixture(params=["sync", "async"])
def read(request, server):
    """Reads one stream while the server follows a script. `read.seen` has what came so far."""

    def run(*script, call=complete, **options):
        server.script[:], server.requests[:], run.seen = script, [], []
        settings = {"base_url": server.url, "api_key": "key", "max_retries": 0}
        options["verify"] = False  # loading certificates takes longer than a test

        async def run_async():
            http = AsyncResumingClient(**options)
            async with openai.AsyncOpenAI(**settings, http_client=http) as sdk:
                async for event in await call(sdk):
                    run.seen.append(event)

        if request.param == "async":
            asyncio.run(run_async())
        else:
            with openai.OpenAI(**settings, http_client=ResumingClient(**options)) as sdk:
                run.seen.extend(call(sdk))
        assert server.script == []
        return run.seen

    return run


def test_an_unbroken_stream_is_asked_for_once_as_resumable(read, server):
    assert texts(read(rest(0))) == WORDS
    (request,) = server.requests
    assert (request.headers["Kvbaton-Resumable"], server.cursors()) == ("true", [None])


@pytest.mark.parametrize("gzip", [False, True])
@pytest.mark.parametrize("then", ["break", "end", "hang"])
def test_half_an_event_is_dropped_and_asked_for_again(read, server, then, gzip):
    first = Answer([chunk(0), b": ping\n", chunk(1), chunk(2)[:-1]], then, gzip=gzip)
    second = Answer([b": a proxy's ping\n\n", chunk(2), chunk(3)[:9]], then, gzip=not gzip)
    assert texts(read(first, second, rest(3), max_silence_s=0.3)) == WORDS
    assert server.cursors() == [None, "c1", "c2"]
    assert len({(each.body, each.headers["Authorization"]) for each in server.requests}) == 1


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_events_are_the_same_wherever_the_bytes_are_cut(ending):
    whole = b"\xef\xbb\xbf" + b"".join([chunk(1), b": ping\n", chunk(2), b"\n", DONE])
    whole = whole.replace(b"\n", ending)
    cuts = [[whole[:at], whole[at:]] for at in range(1, len(whole))]
    for pieces in [*cuts, [bytes([byte]) for byte in whole]]:
        reader = events.EventReader()
        found = [event.encode() for piece in pieces for event in reader.feed(piece)]
        assert found == [chunk(1), chunk(2), DONE]


def test_an_endless_event_is_not_held(read, monkeypatch):
    monkeypatch.setattr(events, "MAX_EVENT_BYTES", 100)
    endless = Answer([b"data: ", b"x" * 100], "hang")
    with pytest.raises(openai.APIError, match="more than 100 bytes"):
        read(endless, endless, max_attempts=1)


def test_a_break_before_the_first_event_is_a_plain_repeat(read, server):
    assert texts(read(Answer([b": ping\n"], "break"), rest(0))) == WORDS
    assert server.cursors() == [None, None]


def test_a_router_that_stops_is_left_unseen(read, server):
    assert texts(read(Answer([chunk(0) + failure("router_stopped")], "hang"), rest(1))) == WORDS
    assert server.cursors() == [None, "c0"]


def test_any_other_error_event_reaches_the_caller(read):
    with pytest.raises(openai.APIError, match=r"^it was stream_changed"):
        read(Answer([chunk(0), failure("stream_changed")]))
    assert texts(read.seen) == WORDS[:1]


def test_refusals_that_may_pass_are_retried(read, server):
    gateway = Answer([b"<html>"], status=502, headers={"Content-Type": "text/html"})
    refusals = [refusal(429), gateway, refusal(503), None, refusal(504)]
    assert texts(read(Answer([chunk(0)], "break"), *refusals, rest(1))) == WORDS
    assert server.cursors() == [None] + 6 * ["c0"]


def test_pauses_double_up_to_a_bound_and_obey_retry_after(read, caplog, monkeypatch):
    monkeypatch.setattr(resumption, "_MAX_PAUSE_S", 0.004)
    monkeypatch.setattr(resumption, "_MAX_RETRY_AFTER_S", 0.05)
    monkeypatch.setattr(resumption.random, "uniform", max)
    caplog.set_level(logging.INFO, "kvbaton_client")
    patient = refusal(429, **{"Retry-After": "3600"})
    read(Answer([chunk(0)]), *4 * [refusal(503)], patient, rest(1))
    pauses = [record.args[0] for record in caplog.records if record.name == "kvbaton_client"]
    assert pauses == [0, 0.001, 0.002, 0.004, 0.004, 0.05]


@pytest.mark.parametrize("call", [complete, lambda sdk: sdk.responses.create(stream=True)])
@pytest.mark.parametrize(("status", "code"), [(400, "invalid_cursor"), (410, "fingerprint_gone")])
def test_a_final_refusal_is_an_error_with_the_servers_words(read, call, status, code):
    with pytest.raises(openai.APIError, match=f"not be resumed: refused with {status}") as raised:
        read(Answer([chunk(0)]), refusal(status, code), call=call)
    assert (raised.value.code, len(read.seen)) == (code, 1)


def test_attempts_are_bounded_and_counted_anew_after_each_event(read, server):
    script = [Answer([chunk(0)]), None, Answer([chunk(1)]), Answer([]), Answer([b": ping\n"])]
    with pytest.raises(openai.APIError, match="ended before its last event") as raised:
        read(*script, max_attempts=2)
    assert (raised.value.code, texts(read.seen)) == ("resume_failed", WORDS[:2])
    assert len(server.requests) == 5


def test_a_router_too_old_to_resume_repeats_no_event(read, server):
    old = Answer([chunk(0, with_id=False), chunk(1, with_id=False)], headers={})
    assert texts(read(Answer([chunk(0)], "break"), old, rest(1))) == WORDS
    assert server.cursors() == [None, "c0", "c0"]


def test_a_server_that_sends_no_ids_may_be_silent_and_is_never_asked_again(read, server):
    chunks = [0.3, chunk(0, with_id=False), 0.3, chunk(1, with_id=False)]
    assert texts(read(Answer(chunks, headers={}), max_silence_s=0.1)) == WORDS[:2]
    with pytest.raises(openai.APIConnectionError):
        read(Answer(chunks[1:2], "break", headers={}))
    with pytest.raises(openai.APITimeoutError):
        read(Answer([], "hang", headers={}), timeout=0.3)
    assert len(server.requests) == 1


def test_another_servers_ids_are_not_taken_for_cursors(read, server):
    """It would answer Last-Event-ID with a new reply, and need not send [DONE]."""
    for chunks in ([chunk(0), chunk(1)], []):
        with pytest.raises(openai.APIConnectionError):
            read(Answer(chunks, "break", headers={}), rest(0))
        assert (len(read.seen), len(server.requests)) == (len(chunks), 1)
    assert texts(read(Answer([chunk(0)], headers={}))) == WORDS[:1]


def test_a_proxy_that_drops_the_cursor_repeats_no_event(read, server):
    def router_behind_proxy(request):
        is_resumable = "Kvbaton-Resumable" in request.headers
        chunks = [chunk(number, with_id=is_resumable) for number in range(2)]
        return rest(0) if is_resumable else Answer(chunks, headers={})

    with pytest.raises(openai.APIError, match="ignored Last-Event-ID"):
        read(Answer([chunk(0)], "break"), router_behind_proxy, max_attempts=1)
    assert texts(read.seen) == WORDS[:1]


def test_a_gateway_that_drops_the_ids_cannot_end_a_stream_silently(read, server):
    chunks = [chunk(number, with_id=False) for number in range(2)]
    assert texts(read(Answer([*chunks, b"data: [DONE]\n\n"]))) == WORDS[:2]
    with pytest.raises(openai.APIError, match="could not be resumed"):
        read(Answer(chunks))
    assert (texts(read.seen), len(server.requests)) == (WORDS[:2], 1)


def test_a_callers_own_cursor_is_never_answered_with_a_new_reply(read, server):
    old = Answer([chunk(0, with_id=False)], headers={})
    assert texts(read(old, rest(1), headers={"Last-Event-ID": "c0"})) == WORDS[1:]
    assert server.cursors() == ["c0", "c0"]


def test_a_first_refusal_is_the_sdks_own(read):
    with pytest.raises(openai.RateLimitError):
        read(refusal(429))


def test_a_background_response_is_started_once_and_resumed_by_get(read, server):
    script = [Answer(BACKGROUND[:2], "break"), refusal(503), Answer(BACKGROUND[1:])]
    seen = read(*script, call=respond_in_background)
    assert [event.sequence_number for event in seen] == [0, 1, 2, 3]
    again = ("GET", "/v1/responses/resp_1?stream=true&starting_after=1", "Bearer key")
    sent = [(each.command, each.path, each.headers["Authorization"]) for each in server.requests]
    assert sent == [("POST", "/v1/responses", "Bearer key"), again, again]


def test_a_background_response_whose_id_never_came_is_not_started_again(read, server):
    with pytest.raises(openai.APIError, match="could not be resumed"):
        read(Answer([], "break"), call=respond_in_background)
    assert len(server.requests) == 1


@pytest.mark.parametrize(("after", "numbers"), [(1, [2, 3]), (3, []), (9, [])])
def test_a_retrieved_stream_ends_only_when_its_response_has(read, after, numbers):
    def retrieve(sdk):
        return sdk.responses.retrieve("resp_1", stream=True, starting_after=after)

    seen = read(Answer([]), Answer(BACKGROUND), call=retrieve)
    assert [event.sequence_number for event in seen] == numbers


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("/completions", b'{"stream": false}'),
        ("/completions", b"[not json"),
        ("/audio/speech", b'{"stream": true}'),
        ("/completions", [b'{"stream": true}']),
    ],
)
def test_other_requests_are_left_alone(server, path, content):
    server.script.append(Answer([chunk(0), b": ping\n\n"]))
    with ResumingClient() as http, http.stream("POST", server.url + path, content=content) as reply:
        assert reply.read() == chunk(0) + b": ping\n\n"
    assert "Kvbaton-Resumable" not in server.requests[0].headers


def test_closing_a_stream_ends_its_attempts(server):
    server.script += [Answer([chunk(0)]), refusal(503, **{"Retry-After": "60"})]
    with openai.OpenAI(base_url=server.url, api_key="key", http_client=ResumingClient()) as sdk:
        stream = complete(sdk)
        reader = threading.Thread(target=list, args=(stream,), daemon=True)
        reader.start()
        while server.script:
            time.sleep(0.01)
        stream.close()
        reader.join(20)
    assert not reader.is_alive()
    assert (len(server.requests), stream.response.elapsed.days) == (2, 0)


def test_cancelling_a_task_frees_its_connection(server):
    server.script += [Answer([chunk(0)]), Answer([chunk(1)], "hang"), rest(0)]
    http = AsyncResumingClient(limits=httpx2.Limits(max_connections=1), timeout=20)

    async def run():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="k", http_client=http) as sdk:
            stream = await complete(sdk)
            assert texts([await anext(stream), await anext(stream)]) == WORDS[:2]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.05)
            return [each async for each in await complete(sdk)]

    assert texts(asyncio.run(run())) == WORDS


@pytest.mark.parametrize("limit", [{"max_attempts": 0}, {"max_silence_s": float("nan")}])
def test_limits_that_make_no_sense_are_refused(limit):
    with pytest.raises(ValueError, match="must be at least 1"):
        ResumingClient(**limit)
