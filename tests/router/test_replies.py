"""From a request and the tokens that a model writes for it, to the reply on each route."""

import json
from collections import deque
from types import SimpleNamespace

import pytest

from kvbaton.protocol.messages import Token
from kvbaton_router.api.generation import Usage
from kvbaton_router.text.output import TextOutput
from tests.router.rig import CHAT, COMPLETIONS, RESPONSES, spec_of
from tests.support.templates import HELLO, TEMPLATE_STYLES, TOOLS, served, with_template
from tests.support.tiny_model import save_tokenizer

CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
FLAT_TOOLS = [{"type": "function", "name": "now"}]


@pytest.fixture(scope="module", params=["hermes", "hermes in plain text"])
def model(request, tiny, tmp_path_factory):
    folder = with_template(tiny, tmp_path_factory.mktemp("replies") / "model", request.param)
    save_tokenizer(folder, special=["<|im_start|>", "<|pad|>"], **TEMPLATE_STYLES[request.param])
    return served(folder)


def run(model, written, dialect, **fields):
    """The whole reply, or the events of the stream, if the model writes that text and EOS."""
    spec = spec_of(dialect, model, **fields)
    ids = model.tokenizer.encode(written + "</s>", add_special_tokens=False)
    progress = SimpleNamespace(usage=lambda: Usage(0, 0, 0, 0), system_fingerprint=str)
    reply = dialect.formatter(spec, model, progress)
    output = TextOutput(model.tokenizer, spec.record(0).sampling, spec.stop, spec.layout)
    pieces = output.take(deque(Token(0, 0, each) for each in ids))
    lines = b"".join(reply.add(0, piece) for piece in pieces).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
    return events if fields.get("stream") else reply.whole()


def chat(model, written, **fields):
    """The reasoning, the content, the called names and the finish reason, streamed or not."""
    fields = {"messages": HELLO} | fields
    (choice,) = run(model, written, CHAT, **fields)["choices"]
    chunks = [each["choices"][0] for each in run(model, written, CHAT, stream=True, **fields)]

    def joined(parts):
        calls = [call["function"] for part in parts for call in part.get("tool_calls", [])]
        return (
            "".join(part.get("reasoning", "") for part in parts),
            "".join(part.get("content") or "" for part in parts),
            [call["name"] for call in calls if "name" in call],
        )

    assert joined([chunk["delta"] for chunk in chunks]) == joined([choice["message"]])
    assert chunks[-1]["finish_reason"] == choice["finish_reason"]
    return (*joined([choice["message"]]), choice["finish_reason"])


def complete(model, written, **fields):
    fields = {"prompt": "Hello", "max_tokens": 99} | fields
    (choice,) = run(model, written, COMPLETIONS, **fields)["choices"]
    chunks = run(model, written, COMPLETIONS, stream=True, **fields)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    return choice["text"]


def respond(model, written, **fields):
    return run(model, written, RESPONSES, **{"input": "Hello"} | fields)["output"]


@pytest.mark.parametrize(
    ("stop", "written", "expected"),
    [
        (["<|im_start|>"], "a<|im_start|>b", "a"),
        (["<|im_start|>user"], "a<|im_start|>us<|im_start|>user b", "aus"),
        (["\n<|im_start|>"], "a<|im_start|>b\nc\n<|im_start|>d", "ab\nc"),
        (["<|pad|><|im_start|>"], "a<|im_start|>b<|pad|><|im_start|>c", "ab"),
        (["\n</s>"], "a\n", "a"),
        (["<|im_start|>user"], "a<|im_start|>us", "aus"),
        (["<|im_start|>user", "ab"], "ca<|im_start|>bd", "c"),
        (["start", "<"], "a<|im_start|>b", "ab"),
    ],
)
def test_a_stop_string_may_name_special_tokens(model, stop, written, expected):
    assert chat(model, written, stop=stop) == ("", expected, [], "stop")
    assert complete(model, written, stop=stop) == expected
    assert respond(model, written, stop=stop)[0]["content"][0]["text"] == expected


def test_a_special_token_stops_a_reply_in_any_section_but_not_before_min_tokens(model):
    stop = {"stop": "<|im_start|>", "tools": TOOLS}
    assert chat(model, "<think>a<|im_start|>b", **stop) == ("a", "", [], "stop")
    assert chat(model, f"{CALL}\n<|im_start|>b", **stop) == ("", "", ["now"], "tool_calls")
    assert chat(model, "a<|im_start|>b<|im_start|>c", min_tokens=2, **stop)[1] == "ab"


@pytest.mark.parametrize("stop", ["\n\n", "\n", "t", ">"])
def test_stop_strings_apply_to_the_answer(model, stop):
    thought = "a\n\nt > b"
    rest = f"\n{thought}\n</think>\n\nYes{stop}No"
    opened = {"chat_template_kwargs": {"opening": "<think>"}}
    for written, fields in [(f"<think>{rest}", {}), (f"\n\n<think>{rest}", {}), (rest, opened)]:
        assert chat(model, written, stop=stop, **fields) == (thought, "Yes", [], "stop")
        items = respond(model, written, stop=stop, **fields)
        assert [item["content"][0]["text"] for item in items] == [thought, "Yes"]
    assert complete(model, f"a{stop}<think>{rest}", stop=stop) == "a"
    assert complete(model, "<think>a\n\nb", stop="\n\n") == "<think>a"


@pytest.mark.parametrize(("blanks", "stop"), [(" \n\n", "\n\n"), ("\r\n\r\n", "\n")])
def test_blank_lines_after_the_reasoning_do_not_stop_the_answer(model, blanks, stop):
    assert chat(model, f"<think>a</think>{blanks}x{stop}y", stop=stop) == ("a", "x", [], "stop")


def test_a_stop_string_does_not_span_the_reasoning_and_the_answer(model):
    assert chat(model, "<think>a</think>b", stop="ab") == ("a", "b", [], "stop")


def test_a_stop_string_that_names_the_end_of_the_reasoning_stops_there(model):
    assert chat(model, "<think>a</think>b", stop="</think>") == ("a", "", [], "stop")


def test_a_model_that_does_not_think_stops_at_its_first_blank(tiny):
    written = run(served(tiny), "\n\n\n", CHAT, messages=HELLO, stop="\n", stream=True)
    assert [chunk["choices"][0]["finish_reason"] for chunk in written] == ["stop"]


def test_a_call_in_reasoning_that_never_closes_is_returned(model):
    written = f"<think>\nI need the time.\n{CALL}\n{CALL}"
    expected = ("I need the time.", "", ["now", "now"], "tool_calls")
    assert chat(model, written, tools=TOOLS) == expected
    assert chat(model, written, tools=TOOLS, stop=["\n", "now"]) == expected
    assert chat(model, written, tools=TOOLS, parallel_tool_calls=False)[2] == ["now"]
    assert chat(model, written, tools=TOOLS, tool_choice="none")[2] == []
    items = respond(model, written, tools=FLAT_TOOLS)
    assert [item.get("name") for item in items] == [None, "now", "now"]


def test_a_call_id_follows_from_the_seed_and_the_prompt(model):
    def call_ids(question, seed=1):
        fields = {"messages": [{"role": "user", "content": question}], "tools": TOOLS}
        (choice,) = run(model, CALL * 2, CHAT, seed=seed, **fields)["choices"]
        (item,) = respond(model, CALL, seed=seed, input=question + "?", tools=FLAT_TOOLS)
        return [item["call_id"], *(call["id"] for call in choice["message"]["tool_calls"])]

    assert call_ids("Oslo") == call_ids("Oslo")
    assert len({*call_ids("Oslo"), *call_ids("Rome"), *call_ids("Oslo", seed=-1)}) == 9


def test_the_reasoning_can_be_left_out(model):
    written = f"<think>a</think>b{CALL}"
    assert chat(model, written, tools=TOOLS, include_reasoning=True)[0] == "a"
    hidden = chat(model, written, tools=TOOLS, include_reasoning=False)
    assert hidden == ("", "b", ["now"], "tool_calls")
    assert chat(model, "<think>a", include_reasoning=False) == ("", "", [], "stop")
    fields = {"include_reasoning": False, "top_logprobs": 1}
    (message,) = respond(model, "<think>a</think>b", **fields)
    assert message["content"][0]["text"] == "b"
    shown = respond(model, "<think>a</think>b", top_logprobs=1)[1]
    assert message["content"] == shown["content"]
