"""A custom tool's text within a function's arguments, and the grammars of agents' tools."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton_router.api.dialects.responses.built_ins import BUILT_INS
from kvbaton_router.api.dialects.responses.custom import InputReader
from tests.router.rig import RESPONSES, spec_of
from tests.support.agent_tools import with_regex
from tests.support.replies import allows, random_replies
from tests.support.templates import served, with_template
from tests.support.tool_formats import DSML, FAMILIES


def read(pieces):
    reader = InputReader()
    return "".join(map(reader.add, pieces)) + reader.finish()


@given(st.text(), st.booleans())
def test_any_text_is_read_back(text, is_ascii):
    arguments = json.dumps({"input": text, "other": "x"}, ensure_ascii=is_ascii)
    assert read([arguments]) == read(arguments) == text


def test_arguments_that_are_cut_anywhere_give_a_start_of_the_text():
    text = 'a "b"\n🙂\\'
    arguments = json.dumps({"input": text, "why": "c"})
    texts = [read(arguments[:length]) for length in range(len(arguments) + 1)]
    assert [each for each in texts if not text.startswith(each)] == []
    assert texts[-1] == text


@given(st.lists(st.sampled_from(["\\", "u", "d83d", "de42", "\\u", '"', "n", "0", "}", "é"])))
def test_no_text_depends_on_how_the_arguments_are_cut(bits):
    bits = ['{"input": "', *bits]
    text = read(["".join(bits)])
    assert read(bits) == read("".join(bits)) == text
    text.encode()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{\n  "input" : "a\nb"}', "a\nb"),
        ('{"input": "\\d\\u12 \\ud83d!"}', "\\d\\u12 \ufffd!"),
        ('{"input": "a\\u00', "a"),
        ('{"patch": "a"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ("{}", ""),
        ('{"input": {"a": 1}}', '{"a": 1}'),
        ('{"input": 1.50}', "1.50"),
        ('{"input": "print("a\\tb")\\n"}', 'print("a\tb")\n'),
        ('{"input": "print(", ".join(a))" }', 'print(", ".join(a))'),
        ('{"input": "a 5" disk"}}\n</tool_call>', 'a 5" disk'),
        ('{"input": "print("a', 'print("a'),
        ('{"input": "a" , "why": "b\nc"}', "a"),
        ('{"input": "a",\n}', "a"),
        ('{"a": "b", "c": "d"}', '{"a": "b", "c": "d"}'),
        ("*** Begin Patch", "*** Begin Patch"),
    ],
)
def test_what_models_write_beside_the_usual_form(arguments, text):
    assert read([arguments]) == read(arguments) == text


@pytest.fixture(scope="module", params=["hermes", "llama3", *FAMILIES])
def model(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("custom")
    if request.param in FAMILIES:
        return FAMILIES[request.param].served(tiny, folder)
    return served(with_template(tiny, folder / "model", request.param))


def random_arguments(model, tool, count):
    fields = {
        "input": "a",
        "tools": [tool],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    ends = ["</think>", "[/THINK]", "<|end|>", '"', "]", "}", "\n</parameter>", "</arg_value>"]
    if DSML in model.tokenizer.added_ids:
        ends.append(f"</{DSML}parameter>")
    for reply in random_replies(model, spec_of(RESPONSES, model, **fields), ends, count):
        ((_, arguments),) = reply.calls
        yield arguments


@pytest.mark.parametrize(
    "regex", [r'^(?P<key>[a-c]{1,3})="\d\\\n$', r"\Ayes$|^no|maybe[$^]\$", r"(?i)^select \w{1,4}$"]
)
def test_a_regex_is_enforced_in_every_format(model, regex):
    texts = [read(arguments) for arguments in random_arguments(model, with_regex(regex), 6)]
    assert [text for text in texts if not re.fullmatch(regex, text)] == []
    assert len(set(texts)) > 1


@pytest.mark.parametrize("tool_type", BUILT_INS)
def test_the_arguments_of_a_built_in_tool_make_an_item_in_every_format(model, tool_type):
    for arguments in random_arguments(model, {"type": tool_type, "execution": "client"}, 3):
        assert BUILT_INS[tool_type].item_fields(arguments)


def test_a_regex_binds_a_call_that_the_model_chooses_to_make(tiny, tmp_path):
    model = served(with_template(tiny, tmp_path / "model", "hermes"))
    spec = spec_of(RESPONSES, model, input="a", tools=[with_regex("b+")])
    call = '<tool_call>\n{"name": "write", "arguments": {"input": "%s"}}\n</tool_call>'
    assert allows(model, spec, "Any text.")
    assert [allows(model, spec, call % each) for each in ("bb", "ab", "ba")] == [True, False, False]
