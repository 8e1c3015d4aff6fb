"""What prompt and spec a request of the Messages API gives, and which requests are refused."""

import dataclasses
import json

import pytest

from kvbaton_router.api.body.parsing import parse
from kvbaton_router.api.dialects.messages.dialect import MessagesDialect
from kvbaton_router.api.dialects.messages.request import CountTokensRequest
from kvbaton_router.api.dialects.messages.signatures import sign
from kvbaton_router.api.errors import ApiError
from tests.router.rig import CHAT, context, spec_of
from tests.router.test_real_templates import TRL
from tests.support.templates import HELLO, JSON_FORMAT, SCHEMA, WEATHER, served, with_template
from tests.support.tool_formats import FAMILIES

MESSAGES = MessagesDialect()
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
TOOL = {"name": "weather", "description": WEATHER["description"], "input_schema": SCHEMA}
NOW = {"name": "now", "input_schema": {"type": "object", "properties": {}}}
CHAT_TOOLS = [
    {"type": "function", "function": WEATHER},
    {"type": "function", "function": {"name": "now", "parameters": NOW["input_schema"]}},
]
FORMAT = {"type": "json_schema", "schema": SCHEMA}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PDF = {"type": "document", "source": {"type": "url", "url": "http://localhost/a.pdf"}}
CALL_ID = "toolu_0123456789abcdef01234567"


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def said(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def use(call_id=CALL_ID, name="weather", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def result(content, call_id=CALL_ID, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def loop(*results):
    return [*HELLO, said("assistant", use(city="Oslo")), said("user", *results)]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return served(with_template(tiny, tmp_path_factory.mktemp("messages") / "model", "hermes"))


def spec(model, messages=HELLO, **fields):
    return spec_of(MESSAGES, model, **{"messages": messages, "max_tokens": 9} | fields)


def prompt(model, messages=HELLO, **fields):
    return model.tokenizer.decode(list(spec(model, messages, **fields).prompts[0].token_ids))


def count(model, messages=HELLO, **fields):
    counter = MESSAGES.token_counter
    request = parse(json.dumps({"messages": messages} | fields).encode(), counter.request_type)
    return counter.count(request, context(model))["input_tokens"]


SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 3, "cache_salt": "a"}
TOOLS = {"tools": [TOOL | CACHED, NOW | {"type": "custom"}]}
SAME_AS_CHAT = {
    "sampling": (SAMPLING | {"stop_sequences": ["x"]}, SAMPLING | {"stop": ["x"]}),
    "system blocks": (
        {"system": [text("Be"), text("brief", **CACHED)], **CACHED},
        {"messages": [{"role": "system", "content": "Be\nbrief"}, *HELLO]},
    ),
    "one role twice": (
        {"messages": [*HELLO, said("user", text("you"))]},
        {"messages": [{"role": "user", "content": "Hello\nyou"}]},
    ),
    "a prefill": (
        {"messages": [*HELLO, said("assistant", text("It is"))]},
        {
            "messages": [*HELLO, {"role": "assistant", "content": "It is"}],
            "continue_final_message": True,
        },
    ),
    "an empty prefill": ({"messages": [*HELLO, {"role": "assistant", "content": ""}]}, {}),
    "auto": (TOOLS, {"tools": CHAT_TOOLS}),
    "none": (
        TOOLS | {"tool_choice": {"type": "none"}},
        {"tools": CHAT_TOOLS, "tool_choice": "none"},
    ),
    "any": (
        TOOLS | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        {"tools": CHAT_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    ),
    "tool": (
        TOOLS | {"tool_choice": {"type": "tool", "name": "now"}},
        {"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "function": {"name": "now"}}},
    ),
    "a format": ({"output_config": {"format": FORMAT}}, {"response_format": JSON_FORMAT}),
    "the beta's format": ({"output_format": FORMAT}, {"response_format": JSON_FORMAT}),
    "no thinking": (
        {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
        {"reasoning_effort": "none", "include_reasoning": False},
    ),
    "a budget of nothing": (
        {"thinking": {"type": "disabled", "budget_tokens": 0}},
        {"reasoning_effort": "none", "include_reasoning": False},
    ),
    "nulls": ({"system": None, "tools": None, "thinking": None, "stop_sequences": None}, {}),
}


@pytest.mark.parametrize(("own", "chat"), SAME_AS_CHAT.values(), ids=SAME_AS_CHAT)
def test_it_gives_the_spec_of_the_same_chat_and_counts_its_prompt(model, own, chat):
    expected = spec_of(CHAT, model, **{"messages": HELLO, "max_tokens": 9} | chat)
    assert spec(model, **own) == expected
    assert count(model, **own) == len(expected.prompts[0].token_ids)


def test_only_a_strict_tool_needs_a_grammar(model):
    assert not spec(model, tools=[TOOL]).sampling.grammar
    assert "maxLength" in spec(model, tools=[TOOL | {"strict": True}]).sampling.grammar


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "None None"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "True None"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "True max"),
        ({"thinking": {"type": "between_tools"}}, "False none"),
        ({"messages": [*HELLO, said("system", output_config={"effort": "low"})]}, "True low"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "False None"),
    ],
)
def test_the_template_hears_of_thinking_and_effort(tiny, fields, expected):
    template = "{{ enable_thinking | default(none) }} {{ reasoning_effort | default(none) }}"
    assert prompt(served(tiny, chat_template=template), **fields) == expected


def test_results_follow_the_order_of_their_calls_and_come_before_the_users_text(model):
    calls = said("assistant", text("Well"), use("a", city=None), use("b", "now"))
    failed = result([text("no"), text("clock")], "b", is_error=True)
    results = said("user", text("Go on"), failed, result("dry", "a"))
    assert prompt(model, [calls, results]) == (
        '[assistant]\nWell<tool_call>{"name": "weather", "arguments": {"city": null}}</tool_call>'
        '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
        "[tool]\ndry[tool]\nError: no\nclock[user]\nGo on[assistant]\n"
    )


def test_the_turns_after_many_calls_do_not_each_go_through_the_calls(model):
    looked_up = []

    class WatchedId(str):
        def __hash__(self):
            looked_up.append(self)
            return super().__hash__()

    def num_lookups(num_turns):
        messages = [*loop(result("dry")), *[said("system"), *HELLO] * num_turns]
        request = parse(json.dumps({"messages": messages}).encode(), CountTokensRequest)
        request.messages[1].content[0].id = WatchedId(CALL_ID)
        looked_up.clear()
        MESSAGES.token_counter.count(request, context(model))
        return len(looked_up)

    assert num_lookups(50) == num_lookups(1) > 0


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        ({"type": "thinking", "thinking": "Hmm é", "signature": "anything"}, True),
        ({"type": "thinking", "thinking": "", "signature": sign("Hmm é", is_omitted=True)}, True),
        ({"type": "thinking", "thinking": "", "signature": sign("Hmm é", is_omitted=False)}, False),
        ({"type": "thinking", "thinking": "", "signature": "another server's é"}, False),
        ({"type": "redacted_thinking", "data": "AAAA"}, False),
    ],
)
def test_earlier_thinking_reaches_the_template_if_it_can_be_read(model, block, shown):
    thought = "<think>Hmm é</think>" if shown else ""
    rendered = prompt(model, [*HELLO, said("assistant", block, text("Hi")), *HELLO])
    assert f"[assistant]\n{thought}Hi[user]" in rendered


def test_documents_become_text_and_a_tools_image_becomes_a_note(model):
    plain = {"type": "document", "title": "T", "source": {"type": "text", "data": "body"}}
    parts = {"type": "document", "source": {"type": "content", "content": [text("a"), text("b")]}}
    found = {"type": "search_result", "title": "S", "source": "url", "content": [text("hit")]}
    assert "T\nbody\na\nb\nS\nurl\nhit" in prompt(model, [said("user", plain, parts, found)])
    rendered = prompt(model, loop(result([text("Read"), IMAGE, PDF])))
    assert "Read\n[Left out: an image." in rendered
    assert "[Left out: a PDF" in rendered


def test_an_image_within_a_document_is_treated_as_one_beside_it(model):
    document = {"type": "document", "source": {"type": "content", "content": [text("a"), IMAGE]}}
    assert "a\n[Left out: an image." in prompt(model, loop(result([document])))
    with pytest.raises(ApiError, match="an image is not supported"):
        spec(model, [said("user", document)])


def test_the_billing_line_never_reaches_the_prompt(model):
    line = "x-anthropic-billing-header: cc_version=2.1; cch=81b3f;"
    expected = prompt(model, system="Be brief")
    assert prompt(model, system=[text(line), text("Be brief")]) == expected
    assert prompt(model, system=f"{line}\n\nBe brief") == expected
    assert prompt(model, system=line) == prompt(model)


def test_a_passing_system_message_goes_once_the_user_speaks_again(model):
    history = [*HELLO, said("system", text("Hurry"), clear_at="next_user_message")]
    assert "Hurry" in prompt(model, history)
    assert "Hurry" not in prompt(model, [*history, said("assistant", text("Hi")), *HELLO])


def test_a_deferred_tool_is_shown_once_something_names_it(model):
    def available(messages=HELLO, tools=(NOW, TOOL | {"defer_loading": True}), **fields):
        resolved = spec(model, messages, tools=tools, **fields)
        names = [tool.name for tool in resolved.layout.tools]
        rendered = model.tokenizer.decode(list(resolved.prompts[0].token_ids))
        assert (WEATHER["description"] in rendered) == ("weather" in names)
        return names

    def change(kind, **tool):
        return [*HELLO, said("system", {"type": f"tool_{kind}", "tool": tool})]

    both = ["now", "weather"]
    assert available() == ["now"]
    assert available(loop(result([{"type": "tool_reference", "tool_name": "weather"}]))) == both
    assert available(tool_choice={"type": "tool", "name": "weather"}) == ["weather"]
    assert available(change("addition", type="tool_reference", name="weather")) == both
    assert available(change("addition", type="tool_definition", definition=TOOL), [NOW]) == both
    assert available(change("removal", type="tool_reference", name="now")) == []
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert available(tools=[search, NOW, TOOL | {"defer_loading": True}]) == both


def test_a_tools_examples_join_its_description(model):
    rendered = prompt(model, tools=[TOOL | {"input_examples": [{"city": "Oslo"}]}])
    assert json.dumps('venir\nExample inputs: [{"city":"Oslo"}]')[1:] in rendered


@pytest.mark.parametrize(
    ("family", "id_pattern"), [("kimi_k2", "functions.weather:0"), ("mistral", "")]
)
def test_our_ids_suit_templates_with_rules_of_their_own(tiny, tmp_path, family, id_pattern):
    """Mistral's template raises on an id that has not nine characters."""
    rendered = prompt(FAMILIES[family].served(tiny, tmp_path), loop(result("dry")), tools=[TOOL])
    assert CALL_ID not in rendered
    assert not id_pattern or rendered.count(id_pattern) == 2
    assert rendered.index("Oslo") < rendered.index("dry")


@pytest.mark.parametrize(
    ("family", "template", "keeps_role"),
    [
        ("qwen3_coder", "qwen3_coder", True),
        ("qwen3_coder", "qwen3_5_think", False),
        ("glm47", "glm4_7", True),
        ("deepseek_v31", "deepseekv3_v6", False),
        ("mistral", "mistral_medium_3_5", False),
        ("openai", "gptoss", False),
    ],
)
def test_an_agents_reminders_stay_in_place_with_the_publishers_templates(
    tiny, tmp_path, family, template, keeps_role
):
    model = FAMILIES[family].served(tiny, tmp_path, chat_template=TRL / f"{template}.jinja")
    first = [*HELLO, said("system", text("First reminder"))]
    second = [*first, *loop(result("Stays dry"))[1:], said("system", text("Second reminder"))]
    before, after = (prompt(model, each, system="Terse", tools=[TOOL]) for each in (first, second))
    assert after.startswith(before[: before.index("First reminder")])
    order = ["Terse", "Hello", "First reminder", "Oslo", "Stays dry", "Second reminder"]
    assert sorted(order, key=after.index) == order
    assert ("Hello\n\nFirst reminder" not in after) == keeps_role
    asks_for_reply = prompt(model, system="Terse", tools=[TOOL]).rpartition("Hello")[2]
    assert before.endswith(asks_for_reply[-12:])


def test_max_tokens_beyond_the_context_fills_it(model):
    (resolved,) = spec(model, max_tokens=10**30).prompts
    assert len(resolved.token_ids) + resolved.max_tokens == 8192


def test_a_prompt_that_does_not_fit_is_refused_in_anthropics_words_but_counted(model):
    def refusal(length, **fleet):
        messages = [{"role": "user", "content": "a" * (length - count(model) + len("Hello"))}]
        assert count(model, messages) == length
        body = json.dumps({"messages": messages, "max_tokens": 32000}).encode()
        request = parse(body, MESSAGES.request_type)
        try:
            MESSAGES.to_spec(request, dataclasses.replace(context(model), **fleet))
        except ApiError as error:
            return MESSAGES.error_body(error)["error"]["message"]

    assert refusal(8191) is None
    assert refusal(8192) == "prompt is too long: 8192 tokens > 8191 maximum"
    assert refusal(50_000) == "prompt is too long: 50000 tokens > 8191 maximum"
    in_small_pool = refusal(700, worker_max_lens=(640,))
    assert in_small_pool.startswith("prompt is too long: 700 tokens > 639 maximum, which a worker")


PREFILLED = [*HELLO, said("assistant", text("{"))]
REFUSED = [
    ({"max_tokens": None}, "max_tokens: Field required"),
    ({"max_tokens": -1}, "max_tokens: "),
    ({"messages": []}, "messages: "),
    ({"messages": [said("assistant")]}, "the messages are empty"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0]: Input tag 'tool'"),
    ({"messages": [said("user", use())]}, "'tool_use'"),
    ({"messages": [said("user", IMAGE)]}, "content[0]: an image is not supported"),
    ({"messages": [said("user", PDF)]}, "a PDF or a file is not supported"),
    ({"system": [IMAGE]}, "system[0]: an image is not supported"),
    ({"messages": loop()[:2]}, "no tool_result follows it"),
    ({"messages": loop(*[result("")] * 16384)}, "more than 16384 messages and tool results"),
    ({"messages": [said("assistant", {"type": "server_tool_use"}), *HELLO]}, "'server_tool_use'"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "no built-in tools"),
    ({"tools": [{"name": "now"}]}, "tools[0].input_schema: Field required"),
    ({"tools": [NOW, NOW]}, "two tools have the same name"),
    ({"tools": [NOW], "tool_choice": {"type": "tool"}}, "needs the field name"),
    ({"tools": [NOW], "tool_choice": {"type": "tool", "name": "a"}}, "names 'a', which is not"),
    ({"tool_choice": {"type": "any"}}, "there is no tool"),
    ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
    ({"response_format": JSON_FORMAT}, "response_format is not supported"),
    ({"output_format": FORMAT, "output_config": {"format": FORMAT}}, "cannot be used together"),
    ({"output_format": FORMAT, "messages": PREFILLED}, "with a prefilled answer"),
    ({"output_format": FORMAT | {"schema": {"city": {"type": "string"}}}}, "would be ignored"),
    (
        {"messages": [*HELLO, said("system", output_config={"format": FORMAT})]},
        "output_config.format is not supported",
    ),
    ({"thinking": {"type": "sometimes"}}, "thinking.type: "),
]


@pytest.mark.parametrize(("fields", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_a_bad_request_is_refused_with_its_cause(model, fields, words):
    with pytest.raises(ApiError) as refusal:
        spec(model, **fields)
    assert refusal.value.status == 400
    assert words in str(refusal.value)


def test_a_refusal_does_not_repeat_all_of_a_long_value(model):
    with pytest.raises(ApiError, match=r"messages\[0\]: Input tag 'aaa") as refusal:
        spec(model, [said("a" * 100_000)])
    assert len(str(refusal.value)) < 1000
