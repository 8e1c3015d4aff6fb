"""A schema is enforced or refused, wherever in a request a client puts it."""

import json

import pytest

from kvbaton_router.api.errors import ApiError
from tests.router.rig import CHAT, COMPLETIONS, RESPONSES, context, spec_of
from tests.support.templates import HELLO, JSON_FORMAT, SCHEMA, served

NAMED = JSON_FORMAT["json_schema"]
ROUTES = {
    "chat": (CHAT, {"messages": HELLO}),
    "completions": (COMPLETIONS, {"prompt": "a"}),
    "responses": (RESPONSES, {"input": "a"}),
}


@pytest.fixture(scope="module")
def grammar(tiny):
    model = served(tiny)

    def of(route, **fields):
        dialect, prompt = ROUTES[route]
        return spec_of(dialect, model, **prompt | fields).sampling.grammar

    return of


def in_format(route, text_format):
    if route == "responses":
        return {"text": {"format": text_format}}
    return {"response_format": text_format}


@pytest.mark.parametrize("route", ["chat", "completions"])
@pytest.mark.parametrize(
    "text_format",
    [
        {"type": "json_schema", "json_schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "a", "strict": True, **SCHEMA}},
        {"type": "json_schema", "json_schema": {"name": "a"}, "schema": SCHEMA},
        {"type": "json_schema", "schema": SCHEMA},
        {"type": "json_object", "schema": SCHEMA},
        {"type": "json_object", "json_schema": SCHEMA},
        {"type": "json_object", "json_schema": NAMED},
    ],
)
def test_a_schema_anywhere_in_the_response_format_is_enforced(grammar, route, text_format):
    expected = grammar(route, response_format=JSON_FORMAT)
    assert grammar(route, response_format=text_format) == expected


@pytest.mark.parametrize("route", ["chat", "completions", "responses"])
@pytest.mark.parametrize("strict", [True, False])
def test_a_schema_beside_json_object_keeps_its_strictness(grammar, route, strict):
    given = in_format(route, {"type": "json_object", "schema": SCHEMA, "strict": strict})
    expected = {"type": "json_schema", "json_schema": NAMED | {"strict": strict}}
    assert grammar(route, **given) == grammar("chat", response_format=expected)


def test_a_bare_schema_keeps_its_nulls(grammar):
    bare = {"type": "json_schema", "json_schema": {"const": None}}
    assert grammar("chat", response_format=bare) == grammar("chat", guided_json={"const": None})


@pytest.mark.parametrize("route", ["chat", "completions", "responses"])
@pytest.mark.parametrize(
    "text_format",
    [
        {"type": "text", "schema": SCHEMA},
        {"type": "text", "json_schema": NAMED},
        {"type": "json_object", "value": SCHEMA},
        {"type": "json_object", "value": json.dumps(SCHEMA)},
        {"type": "json_object", "value": [SCHEMA]},
        {"type": "json_schema", "json_schema": {"name": "a", "definition": json.dumps(SCHEMA)}},
        {"type": "json_object", "properties": SCHEMA["properties"]},
        {"type": "json_object", "json_schema": '{"type": "null"}'},
        {"type": "json_schema", "json_schema": {"name": "a", "parameters": SCHEMA}},
        {"type": "json_schema", "json_schema": {"json_schema": NAMED}},
        {"type": "json_schema", "json_schema": {"schema": NAMED}},
        {"type": "json_schema", "schema": NAMED},
        {"type": "json_schema", "schema": SCHEMA, "json_schema": {"schema": {"type": "null"}}},
    ],
)
def test_a_format_whose_schema_would_be_lost_is_refused(grammar, route, text_format):
    with pytest.raises(ApiError, match="schema") as refusal:
        grammar(route, **in_format(route, text_format))
    assert refusal.value.status == 400


@pytest.mark.parametrize("route", ["chat", "completions", "responses"])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"json_schema": SCHEMA}, "json_schema"),
        ({"schema": SCHEMA}, "schema"),
        ({"format": SCHEMA}, "format"),
        ({"format": "json"}, "format"),
        ({"schema": json.dumps(SCHEMA)}, "schema"),
        ({"schema": {"a": {"type": "string"}}}, "schema"),
        ({"output_format": {"type": "json_object"}}, "output_format"),
        ({"responseFormat": {"type": "regex", "value": "a"}}, "responseFormat"),
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"regex": "a"}, "regex"),
        ({"responseFormat": JSON_FORMAT}, "responseFormat"),
        ({"extra_body": {"guided_json": SCHEMA}}, "extra_body.guided_json"),
        ({"nvext": {"guided_json": SCHEMA}}, "nvext.guided_json"),
        ({"output_config": {"format": {"schema": SCHEMA}}}, "output_config.format"),
        ({"text": {"type": "json_schema", "schema": SCHEMA}}, "text.schema"),
        ({"structured_outputs": {"json_schema": SCHEMA}}, "structured_outputs.json_schema"),
        ({"structured_outputs": SCHEMA}, "structured_outputs"),
        ({"structured_outputs": {"json": NAMED}}, "structured_outputs.json"),
        ({"guided_json": NAMED}, "guided_json"),
    ],
)
def test_a_schema_in_another_servers_field_is_refused(grammar, route, fields, param):
    with pytest.raises(ApiError) as refusal:
        grammar(route, **fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_the_format_of_responses_is_refused_on_the_other_routes(grammar, route):
    with pytest.raises(ApiError, match=r"text\.format is not supported"):
        grammar(route, text={"format": {"type": "json_schema", "schema": SCHEMA}})


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "text", "json_schema": {"name": "", "schema": None}}},
        {"json_schema": {}, "grammar": "", "format": "text", "extra_body": {"top_k": 1}},
        {"text": {"format": {"type": "text"}, "verbosity": "low"}},
        {"format": "markdown", "output_format": "markdown", "schema": "v1"},
        {"format": {"type": "markdown"}, "schema": 2, "extra_body": {"text_format": ["html"]}},
    ],
)
def test_fields_that_hold_no_schema_are_still_ignored(grammar, fields):
    assert grammar("chat", **fields) == ""


@pytest.mark.parametrize("strict", [True, False])
def test_the_empty_schema_of_responses_is_any_json(grammar, strict):
    empty = {"name": "n", "schema": {}, "strict": strict}
    expected = grammar("chat", response_format={"type": "json_schema", "json_schema": empty})
    assert grammar("responses", text={"format": {"type": "json_schema"} | empty}) == expected != ""


def test_an_empty_schema_does_not_hide_another(grammar):
    text = {"format": JSON_FORMAT | {"schema": {}}}
    assert grammar("responses", text=text) == grammar("chat", response_format=JSON_FORMAT)


def test_responses_that_make_no_valid_chat_request_are_refused(tiny):
    request = RESPONSES.request_type(input="a").model_copy(update={"top_logprobs": 21})
    with pytest.raises(ApiError) as refusal:
        RESPONSES.to_spec(request, context(served(tiny)))
    assert (refusal.value.status, refusal.value.param) == (400, "top_logprobs")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("schema", [{"n": SCHEMA}, {"n": {"type": "string"}}, {"n": {"m": SCHEMA}}])
def test_a_strict_schema_that_only_holds_another_is_refused(grammar, route, schema):
    text_format = {"type": "json_schema", "schema": schema}
    for fields in (
        in_format(route, text_format),
        {"guided_json": schema},
        {"structured_outputs": {"json": json.dumps(schema)}},
    ):
        with pytest.raises(ApiError, match="under 'n'") as refusal:
            grammar(route, **fields)
        assert refusal.value.status == 400
    assert grammar(route, **in_format(route, text_format | {"strict": False}))


@pytest.mark.parametrize("key", ["$defs", "definitions", "default"])
def test_definitions_and_annotations_may_stand_alone(grammar, key):
    assert grammar("chat", guided_json={key: {"a": SCHEMA}})


def test_a_format_without_a_schema_is_any_json(grammar):
    named = {"type": "json_schema", "json_schema": {"name": "a", "description": "b"}}
    assert grammar("chat", response_format=named) == grammar("chat", guided_json={})


@pytest.mark.parametrize("key", ["input_schema", "inputSchema", "schema"])
def test_a_tools_schema_is_enforced_under_its_other_names(grammar, key):
    def chat(**tool):
        return grammar("chat", tools=[{"type": "function"} | tool], tool_choice="required")

    expected = chat(function={"name": "f", "parameters": SCHEMA})
    assert chat(function={"name": "f", key: SCHEMA}) == expected
    assert chat(function={"name": "f"}, parameters=SCHEMA) == expected
    flat = {"type": "function", "name": "f", key: SCHEMA}
    assert grammar("responses", tools=[flat], tool_choice="required") == expected


def test_strict_beside_the_function_makes_a_tool_strict(grammar):
    function = {"name": "f", "parameters": SCHEMA}
    expected = grammar("chat", tools=[{"function": function | {"strict": True}}])
    assert grammar("chat", tools=[{"function": function, "strict": True}]) == expected != ""


@pytest.mark.parametrize("kind", [None, "dict", "OBJECT", ["object", "null"]])
def test_a_loose_tool_may_spell_its_type_otherwise(grammar, kind):
    def chat(parameters):
        tools = [{"function": {"name": "f", "parameters": parameters}}]
        return grammar("chat", tools=tools, tool_choice="required")

    assert chat(SCHEMA | {"type": kind}) == chat(SCHEMA)


def test_a_strict_tool_whose_fields_are_not_under_properties_is_refused(grammar):
    function = {"name": "f", "parameters": {"city": {"type": "string"}}}
    assert grammar("chat", tools=[{"function": function}], tool_choice="required")
    with pytest.raises(ApiError, match="the schema under 'city' would be ignored"):
        grammar("chat", tools=[{"function": function | {"strict": True}}])
