"""A fourth dialect, defined wholly in this file, is served like the other three."""

import asyncio
import json
from typing import Literal

import pytest
from pydantic import BaseModel

from kvbaton_router.api.dialects.interface import Dialect, Formatter
from kvbaton_router.api.dialects.registry import DIALECTS
from kvbaton_router.api.spec.building import SamplingParams, build_spec
from kvbaton_router.api.spec.constraints import AnswerFormat, constrain_turn
from kvbaton_router.api.spec.conversation import render_conversation
from kvbaton_router.api.spec.prompts import tokenize_prompts
from kvbaton_router.api.spec.tools import ToolUse
from kvbaton_router.api.spec.types import FieldNames, ReplyOptions
from kvbaton_router.api_types.fields import Fields, TokenLimit
from kvbaton_router.text import grammars
from kvbaton_router.text.checker import GrammarChecker
from tests.router.rig import CHAT, Api, ScriptedDispatcher, spec_of
from tests.support.templates import HELLO, served

NAMES = FieldNames(prompt="question", min_tokens="at_least")


class Question(Fields):
    question: str
    at_most: TokenLimit | None = None
    at_least: int = 0
    shape: str | None = None
    live: bool = False


class Answer(BaseModel):
    answer: str
    cost: int


class Oops(BaseModel):
    oops: str
    blame: str | None
    kind: Literal["toy"]


class ToyFormatter(Formatter):
    def __init__(self, spec, progress):
        self._spec = spec
        self._progress = progress
        self._answer = ""

    def opening(self):
        return b"event: hello\ndata: %s\n\n" % self._spec.model_name.encode()

    def add(self, index, piece):
        text = "".join(delta.text for delta in piece.deltas if delta.kind == "content")
        self._answer += text
        return b"event: say\ndata: %s\n\n" % text.encode() if text else b""

    def closing(self):
        return b"event: bye\ndata: %d\n\n" % self._progress.usage().output_tokens

    def failure(self, error):
        return b"event: oops\ndata: %s\n\n" % str(error).encode()

    def whole(self):
        return {"answer": self._answer, "cost": self._progress.usage().output_tokens}


class ToyDialect(Dialect[Question]):
    path = "/toy/ask"
    request_type = Question
    summary = "Ask a question"
    reply_type = Answer
    error_type = Oops
    events_summary = "with `live` its events"

    def to_spec(self, request, context):
        model = context.model
        turns = [{"role": "user", "content": request.question}]
        text = render_conversation(turns, [], {}, model, NAMES.prompt, now=context.now)
        answer = AnswerFormat(grammars.regex(request.shape), "shape") if request.shape else None
        constraints = constrain_turn(text, answer, ToolUse(), [], model, NAMES)
        prompts = tokenize_prompts([text], model, NAMES, add_special_tokens=False)
        params = SamplingParams(max_tokens=request.at_most, min_tokens=request.at_least)
        reply = ReplyOptions(stream=request.live)
        return build_spec(context, NAMES, prompts, constraints, params, reply)

    def formatter(self, spec, model, progress):
        return ToyFormatter(spec, progress)

    def error_body(self, error):
        return {"oops": str(error), "blame": error.param, "kind": "toy"}


@pytest.fixture(scope="module")
def model(tiny):
    return served(tiny)


def serving(model, written="Hi</s>", failure=None, **options):
    dispatcher = ScriptedDispatcher(model, written, failure)
    return Api(model, dispatcher, [*DIALECTS, ToyDialect()], **options)


def ask(api, method="POST", **fields):
    return asyncio.run(api.request(method, "/toy/ask", {"question": "Hello"} | fields))


def oops(reply):
    status, body = reply
    return status, Oops.model_validate_json(body).blame


def test_it_gives_the_spec_of_the_same_chat(model):
    toy = spec_of(ToyDialect(), model, question="Hello", at_most=5, shape="a+", live=True)
    assert toy == spec_of(CHAT, model, messages=HELLO, max_tokens=5, guided_regex="a+", stream=True)


def test_it_is_answered_whole_and_streamed_and_counted(model):
    api = serving(model, "<think>hm</think>Hi</s>")
    assert ask(api) == (200, b'{"answer":"Hi","cost":20}')
    events = [("hello", "tiny"), ("say", "H"), ("say", "i"), ("bye", "20")]
    expected = "".join(f"event: {name}\ndata: {data}\n\n" for name, data in events)
    assert ask(api, live=True) == (200, expected.encode())
    ended = [(call.args[0].route, call.args[1]) for call in api.observer.end.call_args_list]
    assert ended == [("/toy/ask", "ok")] * 2
    assert api.admission.open_requests == 0


def test_its_refusals_have_its_format_and_name_its_fields(model):
    api = serving(model)
    assert oops(ask(api, at_most=0)) == (400, "at_most")
    assert oops(ask(api, question="a" * 9000)) == (400, "question")
    assert oops(ask(api, at_most=1, at_least=2)) == (400, "at_least")
    assert oops(ask(api, "GET")) == (405, None)
    assert oops(ask(serving(model, api_key=["key"]))) == (401, None)
    _, others = asyncio.run(api.request("POST", "/v1/completions", {}))
    assert json.loads(others)["error"]["param"] == "prompt"


def test_its_grammar_is_checked(model):
    api, checker = serving(model), GrammarChecker(model.folder)
    api.checker.fault_in = checker.fault_in

    async def run():
        try:
            return await api.request("POST", "/toy/ask", {"question": "a", "shape": "(?!a)"})
        finally:
            await checker.aclose()

    assert oops(asyncio.run(run())) == (400, "shape")


def test_a_failure_in_mid_reply_has_its_format(model):
    api = serving(model, "H", failure="no_worker")
    assert oops(ask(api)) == (503, None)
    _, events = ask(api, live=True)
    assert events.endswith(b"event: say\ndata: H\n\nevent: oops\ndata: the worker failed\n\n")


def test_it_is_described(model):
    _, body = asyncio.run(serving(model).request("GET", "/openapi.json"))
    document = json.loads(body)
    operation = document["paths"]["/toy/ask"]["post"]
    responses = operation["responses"]
    parts = [operation["requestBody"], responses["200"], responses["400"]]
    names = [part["content"]["application/json"]["schema"]["$ref"].split("/")[-1] for part in parts]
    assert names == ["Question", "Answer", "Oops"]
    assert document["components"]["schemas"].keys() >= set(names)
