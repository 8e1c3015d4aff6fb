import contextlib
import itertools
import json

import pytest
from transformers import PreTrainedTokenizerFast

from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.routes.tokens import tokenize
from kvbaton_router.api_types.tokens import TokenizeRequest
from kvbaton_router.text.tool_formats.json_calls import HERMES, LLAMA3, MISTRAL
from tests.router.rig import CHAT, RESPONSES, spec_of_today
from tests.support.templates import HELLO, TEMPLATE_STYLES, TOOLS, WEATHER, served, with_template

ARGUMENTS = {"city": "Zürich <&>", "days": [1]}


def history(arguments, call_id="abcdefghi", content="", text=str):
    function = {"name": "weather", "arguments": arguments}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "system", "content": text("Be brief.")},
        {"role": "user", "content": text("Rain?")},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "content": text("dry"), "tool_call_id": call_id},
        {"role": "assistant", "content": text("No."), "reasoning_content": "It is dry."},
        {"role": "user", "content": text("Thanks")},
    ]


def ids(model, dialect=CHAT, **fields):
    return spec_of_today(dialect, model, **fields).record(0).tokens


@pytest.fixture(params=TEMPLATE_STYLES)
def model(request, tiny, tmp_path):
    return served(with_template(tiny, tmp_path / "model", request.param))


def test_prompt_ids_are_those_of_apply_chat_template(model):
    oracle = PreTrainedTokenizerFast.from_pretrained(model.folder)
    reordered = [{"function": dict(reversed(WEATHER.items())), "type": "function"}]
    # A template that knows no tools would drop the call and so gets only the other turns.
    turns = range(6) if model.template.takes_tools else (0, 1, 4, 5)
    theirs, ours = (
        [history(each)[i] for i in turns] for each in (ARGUMENTS, json.dumps(ARGUMENTS))
    )
    for tools in (None, TOOLS, reordered) if model.template.takes_tools else (None,):
        expected = oracle.apply_chat_template(theirs, tools, add_generation_prompt=True)
        assert ids(model, messages=ours, tools=tools) == expected["input_ids"]


def test_parts_nulls_and_absent_content_give_the_same_prompt(model):
    def as_part(text):
        return [{"type": "text", "text": text}]

    expected = ids(model, messages=history("{}"), tools=TOOLS)
    noisy = [
        {"tool_calls": None, "name": None} | m for m in history("", content=None, text=as_part)
    ]
    assert ids(model, messages=noisy, tools=TOOLS) == expected
    del noisy[2]["content"]
    noisy[0]["role"], noisy[4]["tool_calls"] = "developer", []
    noisy[4]["reasoning"] = noisy[4].pop("reasoning_content")
    assert ids(model, messages=noisy, tools=TOOLS) == expected


def test_the_items_of_a_response_mean_the_same_conversation(model):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
        {"type": "function_call", "call_id": "call_long_id", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_long_id", "output": "dry"},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "It is dry."}]},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "No."}],
        },
        {"role": "user", "content": "Thanks"},
    ]
    flat = [{"type": "function", **tool["function"]} for tool in TOOLS]
    got = ids(model, RESPONSES, input=items, instructions="Be brief.", tools=flat)
    assert got == ids(model, messages=history("{}", "call_long_id"), tools=TOOLS)


def test_reasoning_items_join_their_turn(model):
    def thought(*texts):
        parts = [{"type": "reasoning_text", "text": text} for text in texts]
        return {"type": "reasoning", "summary": [], "content": parts}

    question, answer = HELLO[0], {"role": "assistant", "content": "No."}
    expected = ids(model, messages=[question, answer | {"reasoning_content": "A\nB"}, question])
    for turn in (
        [thought(), thought("A"), thought("B"), answer],
        [thought("A"), answer, thought("B"), thought()],
    ):
        assert ids(model, RESPONSES, input=[question, *turn, question]) == expected


def test_any_run_of_items_makes_a_prompt_or_a_clear_error(model):
    items = [{"type": "function_call", "call_id": "", "name": "", "arguments": ""}]
    for text in ("", [], "A"):
        items += [{"role": role, "content": text} for role in ("system", "user", "assistant")]
        items.append({"type": "reasoning", "content": text})
        items.append({"type": "function_call_output", "call_id": "", "output": text})
    prompts = []
    for run in [*zip(items), *itertools.product(items, repeat=2)]:
        with contextlib.suppress(ApiError):
            prompts.append(ids(model, RESPONSES, input=run))
    assert len(prompts) > len(items)
    assert all(prompts)


def test_a_refusal_is_what_the_assistant_said(model):
    def with_reply(**fields):
        return ids(model, messages=[*HELLO, {"role": "assistant", **fields}, *HELLO])

    assert with_reply(content=None, refusal="No.") == with_reply(content="No.")


def test_a_template_without_tools_is_told_of_them_in_plain_turns(tiny):
    model = served(tiny)
    text = model.tokenizer.decode(ids(model, messages=history('{"days": []}'), tools=TOOLS))
    assert json.dumps(TOOLS[0], ensure_ascii=False) in text.partition("Be brief.")[0]
    assert '[assistant]<tool_call>\n{"name": "weather", "arguments": {"days": []}}\n</tool' in text
    assert "[user]<tool_response>\ndry\n</tool_response>[assistant]No." in text


def test_indentation_cannot_blow_a_prompt_up_without_bound(tiny, tmp_path):
    deep = json.loads("[" * 90 + "0," * 99_000 + "0" + "]" * 90)
    tool = {"function": {"name": "f", "parameters": {"default": deep}}}
    with pytest.raises(ApiError, match="too long: it has over 8388608 characters"):
        ids(served(with_template(tiny, tmp_path / "model", "llama3")), messages=HELLO, tools=[tool])


def test_the_template_tells_the_format_and_an_unknown_one_is_refused(tiny, tmp_path):
    for style, expected in {"hermes": HERMES, "llama3": LLAMA3, "mistral": MISTRAL}.items():
        assert served(with_template(tiny, tmp_path / style, style)).tool_format == expected
    (other := tmp_path / "other.jinja").write_text("{{ tools }}<tool_call><function=f>")
    with pytest.raises(ApiError, match="--tool-call-parser"):
        ids(served(tiny, chat_template=other), messages=HELLO, tools=TOOLS)
    assert served(tiny, chat_template=other, tool_call_parser="mistral").tool_format == MISTRAL


def test_enable_thinking_reaches_the_template(tiny, tmp_path):
    model = served(with_template(tiny, tmp_path / "model", "hermes"))
    on = ids(model, messages=HELLO)
    off = ids(model, messages=HELLO, chat_template_kwargs={"enable_thinking": False})
    assert on != off
    assert ids(model, messages=HELLO, enable_thinking=False) == off
    assert ids(model, messages=HELLO, enable_thinking=True, reasoning_effort="none") == on
    overruled = {"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}
    assert ids(model, messages=HELLO, **overruled) == on
    assert tokenize(TokenizeRequest(messages=HELLO, enable_thinking=False), model)["tokens"] == off
    assert ids(model, RESPONSES, input=HELLO, enable_thinking=False) == off
