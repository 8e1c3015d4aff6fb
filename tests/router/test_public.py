"""The API's application by itself, with no server and no worker."""

import asyncio
import json
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from kvbaton_router.api.body import queue as body_queue
from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.routes import tokens
from kvbaton_router.supervision.state import Sequence
from tests.router.rig import CHAT, COMPLETIONS, RESPONSES, Api, ScriptedDispatcher
from tests.support.templates import HELLO, served

LARGE = {"prompt": "a" * 500_000}


@pytest.fixture
def api(tiny):
    return Api(served(tiny))


@pytest.fixture
def gate(monkeypatch):
    """Holds the tokenising of every prompt over 32 KiB until it is opened."""
    gate = SimpleNamespace(opened=threading.Event(), sizes=[])

    def tokenize(request, _):
        gate.sizes.append(len(request.prompt))
        if len(request.prompt) > 32 << 10:
            gate.opened.wait(20)
        return {}

    monkeypatch.setattr(tokens, "tokenize", tokenize)
    yield gate
    gate.opened.set()


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


async def queue_up(api, count, path, body, leave=None):
    before = api.admission.open_requests
    posts = [asyncio.create_task(api.post(path, body, leave)) for _ in range(count)]
    await until(lambda: api.admission.open_requests == before + count)
    await asyncio.sleep(0.01)
    return posts


def test_the_bodies_of_clients_that_left_are_never_tokenised(api, gate, monkeypatch):
    parse = mock.Mock()
    monkeypatch.setattr("kvbaton_router.api.call.parse", parse)

    async def run():
        leave = asyncio.Event()
        await queue_up(api, 20, "/tokenize", LARGE, leave)
        await queue_up(api, 3, "/v1/completions", LARGE, leave)
        leave.set()
        await until(lambda: api.admission.open_requests == api.admission.open_bytes == 0)
        gate.opened.set()
        assert await api.post("/tokenize", LARGE) == 200

    asyncio.run(run())
    assert len(gate.sizes) == 3  # the two that had begun, and the last
    parse.assert_not_called()
    assert [call.args[1] for call in api.observer.end.call_args_list] == ["cancelled"] * 3


def test_smaller_bodies_pass_larger_ones(api, gate):
    async def run():
        posts = await queue_up(api, 10, "/tokenize", LARGE)
        async with asyncio.timeout(10):
            assert await api.post("/tokenize", {"prompt": "a" * 2000}) == 200
        posts += await queue_up(api, 1, "/tokenize", {"prompt": "a" * 40_000})
        gate.opened.set()
        assert await asyncio.gather(*posts) == [200] * 11

    asyncio.run(run())
    assert gate.sizes.index(40_000) < len(gate.sizes) - 1


def test_the_wait_for_a_thread_has_a_bound(monkeypatch):
    monkeypatch.setattr(body_queue, "_MAX_WAIT_S", 0.05)
    opened, body = threading.Event(), b" " * 2000

    async def run():
        queue = body_queue.BodyQueue()
        first = asyncio.create_task(queue.run(lambda _: opened.wait(20), body))
        await asyncio.sleep(0)
        with pytest.raises(ApiError, match="overloaded"):
            await queue.run(len, body)
        opened.set()
        assert await first
        assert await queue.run(len, body) == 2000

    asyncio.run(run())


def test_a_schema_is_not_waited_for_once_its_client_has_left(api):
    async def run():
        leave, checking = asyncio.Event(), asyncio.get_running_loop().create_future()
        api.checker.fault_in = lambda *_: checking
        await queue_up(api, 1, "/v1/completions", {"prompt": "a", "guided_regex": "a"}, leave)
        leave.set()
        await until(lambda: checking.cancelled() and api.admission.open_requests == 0)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        (CHAT, {"messages": HELLO, "n": 2}),
        (COMPLETIONS, {"prompt": "a", "stream": True}),
        (RESPONSES, {"input": "a"}),
    ],
)
def test_a_formatter_that_fails_to_start_leaves_nothing_behind(api, monkeypatch, dialect, body):
    monkeypatch.setattr(type(dialect), "formatter", mock.Mock(side_effect=ZeroDivisionError))
    api.dispatcher.submit.side_effect = lambda record, *_, **__: Sequence(record, [])
    with pytest.raises(ZeroDivisionError):
        asyncio.run(api.post(dialect.path, body))
    assert (api.admission.open_requests, api.admission.open_bytes) == (0, 0)
    assert api.dispatcher.release.call_count == api.dispatcher.submit.call_count == body.get("n", 1)
    assert [call.args[1] for call in api.observer.end.call_args_list] == ["internal"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("failure", "max_tokens"), [(None, 2), ("no_worker", 50)])
def test_a_request_is_closed_before_its_client_can_send_the_next(tiny, stream, failure, max_tokens):
    model = served(tiny)
    api = Api(model, ScriptedDispatcher(model, "abc", failure))
    body = {"prompt": "a", "max_tokens": max_tokens, "stream": stream}
    parts = [{"type": "http.request", "body": json.dumps(body).encode()}]
    open_requests = []

    async def receive():
        return parts.pop() if parts else await asyncio.Event().wait()

    def count():
        open_requests.append(api.admission.open_requests)

    async def send(message):
        if "body" in message and not message.get("more_body"):
            count()
            asyncio.get_running_loop().call_soon(count)

    scope = {"type": "http", "method": "POST", "path": COMPLETIONS.path}
    asyncio.run(api.app(scope | {"headers": [], "query_string": b""}, receive, send))
    assert open_requests == [1, 0]
    assert [each.args[1] for each in api.observer.end.call_args_list] == [failure or "ok"]
