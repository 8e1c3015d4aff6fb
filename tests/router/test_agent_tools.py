"""What coding agents send to /v1/responses: what the model sees of it, and what comes back."""

import json
import re
from collections import deque
from types import SimpleNamespace

import pytest

from kvbaton.protocol.messages import Token
from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.generation import Usage
from kvbaton_router.text.output import TextOutput
from tests.router.rig import CHAT, RESPONSES, spec_of
from tests.support.agent_tools import (
    ALL_TOOLS,
    HOSTED,
    KINDS,
    LARK,
    READ,
    custom,
    namespace,
    with_regex,
    without_ids,
)
from tests.support.replies import encode
from tests.support.templates import HELLO, served, with_template


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return served(with_template(tiny, tmp_path_factory.mktemp("agents") / "model", "hermes"))


def spec_for(model, **fields):
    return spec_of(RESPONSES, model, **{"input": HELLO, "seed": 1} | fields)


def prompt(model, **fields):
    return model.tokenizer.decode(list(spec_for(model, **fields).prompts[0].token_ids))


def callable_names(model, **fields):
    return [tool.name for tool in spec_for(model, **fields).layout.tools]


def refusal(model, **fields):
    with pytest.raises(ApiError) as raised:
        spec_for(model, **fields)
    assert raised.value.status == 400
    return raised.value


def call_text(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def respond(model, written, **fields):
    """The response and its events, if the model writes that text."""
    spec = spec_for(model, stream=True, **fields)
    progress = SimpleNamespace(usage=lambda: Usage(0, 0, 0, 0), system_fingerprint=str)
    formatter = RESPONSES.formatter(spec, model, progress)
    output = TextOutput(model.tokenizer, spec.record(0).sampling, spec.stop, spec.layout)
    pieces = output.take(deque(Token(0, 0, each) for each in encode(model, written + "</s>")))
    stream = formatter.opening() + b"".join(formatter.add(0, each) for each in pieces)
    lines = (stream + formatter.closing()).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
    response = events[-1]["response"]
    for stage in ("added", "done"):
        items = [each["item"] for each in events if each["type"].endswith(f"item.{stage}")]
        assert [item["id"] for item in items] == [item["id"] for item in response["output"]]
    assert items == response["output"]
    return response, events


@pytest.mark.parametrize("name", KINDS)
def test_a_call_comes_in_its_own_form_and_goes_back_as_the_model_wrote_it(model, name):
    kind = KINDS[name]
    response, _ = respond(model, call_text(kind.function, kind.arguments), tools=ALL_TOOLS)
    (item,) = response["output"]
    assert (without_ids(item), item["status"]) == (kind.call, "completed")

    history = [*HELLO, item, kind.output | {"call_id": item["call_id"]}]
    function = {"name": kind.function, "arguments": kind.arguments}
    chat = [*HELLO, {"role": "assistant", "tool_calls": [{"function": function}]}]
    chat.append({"role": "tool", "content": kind.shown})
    expected = model.tokenizer.decode(
        list(spec_of(CHAT, model, messages=chat).prompts[0].token_ids)
    )
    assert prompt(model, input=history, tools=ALL_TOOLS).endswith(expected)
    assert prompt(model, input=history).endswith(expected)  # as when Codex compacts a thread


def test_names_that_collide_or_are_unfit_stay_apart_and_map_back(model):
    def function(name):
        return {"type": "function", "name": name}

    members = [
        ("a", "b"),
        ("a", "b__c"),
        ("a__b", "c"),
        ("a__", "b"),
        ("functions", "a__b"),
        ("functions", "x"),
        ("mcp__server__", "x"),
        ("a b.é", "x"),
        ("a b.ü", "x"),
        ("n" * 255 + "1", "t" * 256),
        ("n" * 255 + "2", "t" * 256),
    ]
    tools = [namespace(space, function(name)) for space, name in members]
    tools += [{"type": "shell"}, function("a__b"), custom("shell")]
    names = callable_names(model, tools=tools)
    assert len(set(names)) == len(tools)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)
    assert (names[1], names[5:7], names[-2:]) == (
        "a__b__c",
        ["x", "mcp__server__x"],
        ["a__b", "shell"],
    )

    written = "".join(call_text(name, {"commands": ["ls"]}) for name in names)
    items = respond(model, written, tools=tools)[0]["output"]
    called = [(item.get("namespace"), item.get("name")) for item in items]
    assert called == [*members, (None, None), (None, "a__b"), (None, "shell")]
    replayed = prompt(model, input=[*HELLO, *items], tools=tools)
    assert re.findall(r'<tool_call>\{"name": "(.*?)"', replayed) == names


def test_a_member_is_also_found_by_its_own_name_if_no_other_tool_has_that(model):
    def namespace_of_call(*tools):
        (item,) = respond(model, call_text("read", {}), tools=tools)[0]["output"]
        return item.get("namespace")

    files = namespace("files", READ)
    assert namespace_of_call(files) == "files"
    assert namespace_of_call(files, READ) is None
    assert namespace_of_call(files, namespace("web", READ)) is None
    call = {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"}
    assert '<tool_call>{"name": "files__read"' in prompt(model, input=[call], tools=[files])


def test_an_earlier_call_in_the_default_namespace_is_one_to_the_plain_tool(model):
    call = {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"}
    in_default = prompt(model, input=[call | {"namespace": "functions"}], tools=[READ])
    assert in_default == prompt(model, input=[call], tools=[READ])


def test_the_model_reads_descriptions_grammars_and_skills(model):
    skill = {"name": "pdf", "description": "Fills forms.", "path": "/skills/pdf"}
    tools = [
        namespace("files", READ, custom("edit", format=LARK), description="On the laptop."),
        {"type": "shell", "environment": {"type": "local", "skills": [skill]}},
    ]
    text = prompt(model, tools=tools)
    for expected in ("On the laptop.", "Reads a file.", LARK["definition"], "/skills/pdf"):
        assert text.count(json.dumps(expected)[1:-1]) == 1
    assert spec_for(model, tools=tools[:1]).sampling.grammar == ""


def test_input_items_load_tools_and_replace_earlier_ones(model):
    newer = namespace("files", READ | {"description": "Newer.", "defer_loading": True})
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [custom("edit"), HOSTED[0]]},
        *HELLO,
        {"type": "tool_search_call", "execution": "server", "call_id": None, "arguments": {}},
        {"type": "tool_search_output", "execution": "server", "call_id": None, "tools": [newer]},
    ]
    loaded = spec_for(model, input=items, tools=[namespace("files", READ)])
    assert loaded == spec_for(model, tools=[newer, custom("edit")])


def allowed(*tools, mode="auto"):
    return {"type": "allowed_tools", "mode": mode, "tools": tools}


@pytest.mark.parametrize(
    ("choice", "names", "must_call"),
    [
        ({"type": "function", "name": "read"}, ["files__read"], True),
        ({"type": "function", "name": "read", "namespace": "files"}, ["files__read"], True),
        ({"type": "custom", "name": "edit"}, ["edit"], True),
        ({"type": "namespace", "name": "notes"}, ["notes__write"], True),
        ({"type": "apply_patch"}, ["apply_patch"], True),
        (allowed({"type": "shell"}, HOSTED[0], custom("edit")), ["shell", "edit"], False),
        (allowed(HOSTED[0], {"name": "read"}, mode="required"), ["files__read"], True),
        (allowed(HOSTED[0]), [], False),
    ],
)
def test_tool_choice_picks_among_all_kinds(model, choice, names, must_call):
    fields = {"tools": [*ALL_TOOLS, HOSTED[0]], "tool_choice": choice}
    assert callable_names(model, **fields) == names
    assert (spec_for(model, stop="x", **fields).stop == ()) == must_call


def test_a_hosted_tool_changes_no_token_and_the_reply_names_it(model):
    assert spec_for(model, tools=HOSTED) == spec_for(model)
    assert spec_for(model, tools=[*HOSTED, READ]) == spec_for(model, tools=[READ])
    response, events = respond(model, "a", tools=[*HOSTED, READ])
    assert [tool["name"] for tool in response["tools"]] == ["read"]
    assert response["ignored_tools"] == [tool["type"] for tool in HOSTED]
    assert not re.search('a secret|"_output"', json.dumps(events))
    assert "ignored_tools" not in respond(model, "a", tools=[READ])[0]


@pytest.mark.parametrize("tool", HOSTED, ids=lambda tool: tool["type"])
def test_a_choice_that_needs_a_hosted_tool_is_refused(model, tool):
    reference = {"type": tool["type"]}
    for tools, choice in [
        ([READ, tool], reference),
        ([READ, tool], allowed(reference, mode="required")),
        ([tool], "required"),
    ]:
        error = refusal(model, tools=tools, tool_choice=choice)
        assert (error.param, error.code) == ("tool_choice", "unsupported_parameter")
        assert f"the hosted tool {tool['type']}" in str(error)


def test_what_hosted_tools_did_elsewhere_is_left_out(model):
    items = [
        {"type": "web_search_call", "id": "a", "action": {"type": "search", "query": "b"}},
        {"type": "mcp_list_tools", "tools": [{"name": "a", "input_schema": {}}]},
        {"type": "mcp_call", "name": "a", "arguments": "{}", "output": "b"},
        {"type": "computer_call_output", "call_id": "a", "output": {"image_url": "b"}},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAAB"},
    ]
    assert spec_for(model, input=[*items, *HELLO, *items]) == spec_for(model)


def test_the_further_fields_of_agents_change_nothing(model):
    message = {"type": "message", "id": "msg_1", "status": "completed", "phase": "commentary"}
    fields = {
        "input": [message | HELLO[0]],
        "store": False,
        "include": ["reasoning.encrypted_content", "web_search_call.action.sources"],
        "reasoning": {"summary": "auto", "context": "all_turns"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "a",
        "client_metadata": {"turn_id": "a"},
        "stream_options": {"include_obfuscation": False},
    }
    assert spec_for(model, **fields) == spec_for(model)


def test_the_latest_effort_counts(model):
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    updated = spec_for(model, input=[update, *HELLO], reasoning={"effort": "high"})
    assert updated == spec_for(model, reasoning={"effort": "none"}) != spec_for(model)


def test_outputs_and_messages_of_agents_become_text(model):
    parts = [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": "data:b"}]
    payload = {"type": "encrypted_content", "encrypted_content": "Do it."}
    items = [
        {"type": "function_call_output", "call_id": "1", "output": parts},
        {"type": "local_shell_call_output", "id": "2", "output": "c"},
        {"type": "function_call_output", "name": "watch", "output": "d"},
        {"type": "agent_message", "author": "/root", "content": [parts[0], payload]},
    ]
    turns = [
        ("tool", "a\n[Left out: an image. This model reads only text.]"),
        ("tool", "c"),
        ("user", "Output of watch:\nd"),
        ("user", "a\nDo it."),
    ]
    messages = [*HELLO, *({"role": role, "content": text} for role, text in turns)]
    assert spec_for(model, input=[*HELLO, *items]) == spec_of(
        CHAT, model, messages=messages, seed=1
    )


def test_reasoning_has_a_summary_and_can_be_carried_only_on_request(model):
    written = "<think>Grüße</think>b"
    (plain, _), plain_events = items_and_events(model, written)
    assert (plain["summary"], "encrypted_content" in plain) == ([], False)
    assert not any("summary" in event["type"] for event in plain_events)

    asking = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    (item, answer), events = items_and_events(model, written, **asking)
    assert item["summary"] == [{"type": "summary_text", "text": "Grüße"}]
    deltas = [each["delta"] for each in events if each["type"].endswith("summary_text.delta")]
    assert "".join(deltas) == "Grüße"

    def replayed(**fields):
        return prompt(model, input=[*HELLO, item | fields, answer, *HELLO])

    assert "<think>Grüße</think>" in replayed()
    assert replayed(content=None) == replayed()
    assert "<think>" not in replayed(content=None, encrypted_content=item["encrypted_content"][:-1])


def test_the_reasoning_items_of_a_turn_are_joined(model):
    def replayed(*texts):
        items = [{"type": "reasoning", "content": text} for text in texts]
        return prompt(model, input=[*HELLO, *items, {"role": "assistant", "content": "c"}, *HELLO])

    assert "<think>a\nb</think>" in replayed("a", "", "b")


def items_and_events(model, written, **fields):
    response, events = respond(model, written, **fields)
    return response["output"], events


def test_the_input_of_a_custom_tool_streams(model):
    kind = KINDS["custom"]
    _, events = respond(model, call_text(kind.function, kind.arguments), tools=[kind.tool])
    own = [each for each in events if each["type"].startswith("response.custom_tool_call_input")]
    *deltas, done = own
    assert [each["delta"] for each in deltas] == list(kind.call["input"])
    assert done["input"] == kind.call["input"]
    assert not any("function_call" in each["type"] for each in events)


@pytest.mark.parametrize("name", KINDS)
def test_a_call_that_is_cut_short_is_incomplete_and_can_be_sent_back(model, name):
    kind = KINDS[name]
    written = call_text(kind.function, kind.arguments)
    limit = len(encode(model, written)) - 7
    response, _ = respond(model, written, tools=ALL_TOOLS, max_output_tokens=limit)
    (item,) = response["output"]
    assert item["status"] == response["status"] == "incomplete"
    assert item["type"] == ("custom_tool_call" if "custom" in name else "function_call")
    assert kind.function in prompt(model, input=[*HELLO, item], tools=ALL_TOOLS).split("Hello")[1]


_MANY = [{"type": "function", "name": f"f{number}"} for number in range(300)]
_IMAGE = {"role": "user", "content": [{"type": "input_image"}]}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [{"type": "fuction"}]}, "tools[0].type", "not supported"),
        ({"tools": [{"name": "a"}]}, "tools[0].type", "required"),
        ({"tools": [{"type": ["custom"]}]}, "tools[0].type", "function"),
        ({"tools": ["a"]}, "tools[0]", "dictionary"),
        ({"tools": [{"type": "custom"}]}, "tools[0].name", "required"),
        ({"tools": [custom("a", format=LARK | {"syntax": "x"})]}, "tools[0].format.syntax", "lark"),
        ({"tools": [namespace("a", namespace("b"))]}, "tools[0].tools[0].type", "not supported"),
        ({"tools": [READ, custom("read")]}, "tools", "same name"),
        ({"tools": [namespace("a", READ), namespace("a", READ)]}, "tools", "same name"),
        ({"tools": [namespace("a", *_MANY), namespace("b", *_MANY)]}, "tools", "more than 512"),
        ({"tools": [with_regex("a)|(b")]}, "tools", "'write' cannot be enforced: it is malformed"),
        ({"tools": [with_regex("[a")]}, "tools", "malformed"),
        ({"tools": [with_regex("(?<!a)b")]}, "tools", "look-around"),
        ({"tools": [with_regex(r"(a)\1")]}, "tools", "back-reference"),
        ({"tools": [with_regex("[a-z&&[^b]]")]}, "tools", "operation on sets"),
        ({"tools": [with_regex("a" * 600_000)]}, "tools", "larger than 512 KiB"),
        ({"tools": [READ], "tool_choice": {"type": "shell"}}, "tool_choice", "not in tools"),
        ({"tools": [READ], "tool_choice": custom("a")}, "tool_choice", "not in tools"),
        ({"tool_choice": {"type": "custom"}}, "tool_choice", "needs a name"),
        (
            {"tools": [namespace("a", READ), namespace("b", READ)], "tool_choice": READ},
            "tool_choice",
            "several namespaces",
        ),
        ({"input": [{"type": "compaction"}]}, "input[0].type", "not supported"),
        ({"input": [{"type": "web_search_call"}]}, "input", "no item that the model can read"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0]", "needs call_id"),
        (
            {"input": [{"type": "custom_tool_call", "call_id": "", "name": ""}]},
            "input[0].input",
            "",
        ),
        ({"input": [_IMAGE]}, "input[0].content[0].type", "text"),
    ],
)
def test_bad_tools_and_items_get_a_clear_error(model, fields, param, words):
    error = refusal(model, **fields)
    assert error.param == param
    assert words in str(error)


def test_chat_says_where_custom_tools_work(model):
    call = {"type": "custom", "id": "1", "custom": {"name": "a", "input": "b"}}
    for fields in [
        {"messages": HELLO, "tools": [{"type": "custom", "custom": {"name": "a"}}]},
        {"messages": [{"role": "assistant", "tool_calls": [call]}]},
    ]:
        with pytest.raises(ApiError, match="custom tools need /v1/responses"):
            spec_of(CHAT, model, **fields)
