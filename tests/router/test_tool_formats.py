"""How the tool format of each family in FAMILIES is parsed."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton_router.text.reader import ToolSignature
from kvbaton_router.text.sections import ReplyLayout, Sections
from kvbaton_router.text.tool_formats.kimi import KIMI
from kvbaton_router.text.tool_formats.mistral import MISTRAL_ARGS
from kvbaton_router.text.tool_formats.registry import TOOL_PARSERS
from tests.router.test_sections import parse
from tests.support.reciting import pieces_of
from tests.support.tool_formats import CALL, DSML, END_CALL, END_CALLS, FAMILIES

FORMATS = TOOL_PARSERS | {"mistral": MISTRAL_ARGS}
TAGGED = ["qwen3_coder", "glm47", "minimax_m2"]
OSLO = [("call", "weather"), ("arguments", '{"city": "Oslo"}')]


def layout(name, city=None, **fields):
    schema = {"properties": {"city": {"type": "string"} if city is None else city}}
    tools = (ToolSignature("weather", json.dumps(schema).encode()),)
    formats = {
        "tool_format_name": FORMATS[name].name,
        "reasoning_format": FORMATS[name].reasoning_format,
    }
    return ReplyLayout(**{"thinking": "maybe", "tools": tools} | formats | fields)


def parsed(form, text):
    """It must be the same whole, by characters, and cut in two anywhere."""
    whole = parse(form, [text])
    for pieces in (list(text), *([text[:at], text[at:]] for at in range(len(text)))):
        assert parse(form, pieces) == whole
    return whole


def two_calls(name):
    call = FAMILIES[name].call
    if name in ("minimax_m2", "deepseek_v32"):
        form = FORMATS[name]
        return call.replace(form.closing, call.removeprefix(form.opening + "\n"))
    if name == "nemotron_json":
        return call.replace("]</TOOLCALL>", ", " + call.removeprefix("<TOOLCALL>["))
    if name.startswith("deepseek"):
        return call.replace(END_CALLS, "\n" + call[call.index(CALL) :])
    if name == "kimi_k2":
        return call.replace(KIMI.closing, call.removeprefix(KIMI.opening))
    return call + ("<|call|><|start|>assistant" if name == "openai" else "\n") + call


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_are_found_after_text_and_after_each_other(name):
    preamble = "Sure."
    if name == "openai":
        preamble = "<|channel|>commentary<|message|>Sure.<|end|><|start|>assistant"
    text = preamble + two_calls(name)
    assert parsed(layout(name), text) == [("content", "Sure."), *OSLO, *OSLO]
    assert parsed(layout(name, parallel_calls=False), text) == [("content", "Sure."), *OSLO]


@pytest.mark.parametrize("name", FAMILIES)
def test_an_argument_goes_out_as_it_comes_and_one_that_is_cut_short_stays_open(name):
    text = FAMILIES[name].call.partition("lo")[0]
    expected = [("call", "weather"), ("arguments", '{"city": "Os')]
    assert Sections(layout(name)).feed(text, final=False) == expected
    assert parsed(layout(name), text) == expected


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "openai"])
def test_a_call_in_the_reasoning_counts_only_if_the_reasoning_is_never_closed(name):
    form, call = layout(name, thinking="begun"), FAMILIES[name].call
    closed = f"Hm{call}{form.reasoning_format.closing}No"
    assert parsed(form, closed) == [("reasoning", f"Hm{call}"), ("content", "No")]
    assert parsed(form, f"Hm{call}") == [("reasoning", "Hm"), *OSLO]
    mention = f"Write {form.tool_format.opening} < first."
    assert parsed(layout(name), mention) == [("content", mention)]


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, ' "a" <b>\\\n é', ' "a" <b>\\\n é'),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "array"}, '["</parameter>", "</arg_value>"]', ["</parameter>", "</arg_value>"]),
        ({"anyOf": [{"type": "object"}, {"type": "null"}]}, '{"a": [1]}', {"a": [1]}),
        ({}, "[1]", [1]),
        ({}, "[1", "[1"),
    ],
)
def test_a_tagged_value_gets_its_type_from_the_schema(name, schema, written, value):
    _, (_, arguments) = parsed(layout(name, schema), FAMILIES[name].call.replace("Oslo", written))
    assert json.loads(arguments) == {"city": value}


@pytest.mark.parametrize(
    ("schema", "attribute", "written", "value"),
    [
        ({}, ' string="true"', "[1]", "[1]"),
        ({}, ' string="false"', "[1]", [1]),
        ({"type": ["string", "null"]}, ' string="true"', "null", "null"),
        ({"type": "string"}, ' string="true"', '\n"a" </b>\n', '\n"a" </b>\n'),
        ({"type": "string"}, ' string="false"', "null", None),
        ({}, ' string="false"', f'["</{DSML}parameter>"]', [f"</{DSML}parameter>"]),
        ({}, ' string="false"', "Oslo", "Oslo"),
        ({"type": "integer"}, ' string="true"', "7", 7),
        ({"type": "string"}, "", "7", "7"),
        ({"type": "integer"}, "", "7", 7),
    ],
)
def test_a_dsml_value_gets_its_type_from_its_attribute(schema, attribute, written, value):
    call = FAMILIES["deepseek_v32"].call.replace(' string="true">Oslo', f"{attribute}>{written}")
    _, (_, arguments) = parsed(layout("deepseek_v32", schema), call)
    assert json.loads(arguments) == {"city": value}


HM = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3_coder", FAMILIES["qwen3_coder"].call.removeprefix("<tool_call>\n"), OSLO),
        ("deepseek_v32", FAMILIES["deepseek_v32"].call.partition("\n")[2], OSLO),
        (
            "glm45",
            "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>",
            OSLO,
        ),
        ("glm47", "<tool_call>weather</tool_call>", [OSLO[0], ("arguments", "{}")]),
        ("mistral", '[TOOL_CALLS]weather[CALL_ID]a12345678[ARGS]{"city": "Oslo"}', OSLO),
        ("deepseek_v31", FAMILIES["deepseek_v31"].call.replace(END_CALL, ""), OSLO),
        ("kimi_k2", FAMILIES["kimi_k2"].call.replace("functions.", ""), OSLO),
        (
            "openai",
            HM + ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}',
            [("reasoning", "Hm"), *OSLO],
        ),
        (
            "openai",
            HM + HM + "<|channel|>final<|message|>Dry",
            [("reasoning", "Hm\nHm"), ("content", "Dry")],
        ),
        ("openai", "<|channel|>analysis to=python<|message|>1 + 1", [("reasoning", "1 + 1")]),
        ("openai", HM + "<|channel|>fin", [("reasoning", "Hm")]),
        ("openai", "No header", [("content", "No header")]),
    ],
)
def test_what_models_write_beside_the_usual_form(name, text, expected):
    assert parsed(layout(name), text) == expected


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=100)
@given(data=st.data(), thinking=st.sampled_from(["maybe", "begun"]), is_free=st.booleans())
def test_no_text_depends_on_how_it_is_split(name, data, thinking, is_free):
    family = FAMILIES[name]
    bits = pieces_of(family.thought % "Hm" + family.call, [*family.tokens, "\n"])
    others = st.lists(st.sampled_from([*bits, family.call, *'\n {}["\\<']), max_size=2)
    kept = [bit for bit in bits if data.draw(st.integers(0, 9))]
    bits = [each for bit in kept for each in [*data.draw(st.just([]) | others), bit]]
    form, text = layout(name, {}, thinking=thinking, calls_after_text=is_free), "".join(bits)
    assert parse(form, [text]) == parse(form, [*text, ""]) == parse(form, [*bits, ""])


def test_kimi_sees_its_own_kind_of_id_whatever_a_client_sends_back():
    def turns(*ids):
        calls = [{"id": each, "function": {"name": "f"}} for each in ids]
        return [{"tool_calls": calls}, *({"tool_call_id": each} for each in ids)]

    sent = [*turns("functions.f:4", "call_a"), *turns("call_a")]
    expected = [*turns("functions.f:4", "functions.f:5"), *turns("functions.f:6")]
    assert KIMI.call_ids.for_template(sent) == expected
    assert KIMI.call_ids.next_number(["functions.f:4", "call_a", "call_a"]) == 7
