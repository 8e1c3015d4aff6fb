import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton_router.text.reader import ToolSignature
from kvbaton_router.text.sections import ReplyLayout, Sections
from kvbaton_router.text.tool_formats.json_calls import HERMES, LLAMA3, MISTRAL

F, G = '{"name": "f", "arguments": {"k":[1]}}', '{"name": "g", "arguments": {}}'
BOTH = [("call", "f"), ("arguments", '{"k":[1]}'), ("call", "g"), ("arguments", "{}")]
TOOLS = (ToolSignature("f"), ToolSignature("g"))
UNKNOWN = '{"name": "h", "arguments": {}}'
TRICKY = '{"s": "}\\"</tool_call>\\\\"}'


def layout(tool_format=None, **fields):
    name = tool_format and tool_format.name
    defaults = {"thinking": "maybe", "tool_format_name": name, "tools": TOOLS}
    return ReplyLayout(**defaults | fields)


def parse(form, pieces):
    sections, joined = Sections(form), []
    for number, piece in enumerate(pieces, 1):
        for kind, text in sections.feed(piece, final=number == len(pieces)):
            if joined and joined[-1][0] == kind != "call":
                text = joined.pop()[1] + text
            joined.append((kind, text))
    return joined


def hermes(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


UNCHANGED = [
    (layout(), " \n<thin air"),
    (layout(), "a <think>b</think>"),
    (layout(), hermes(F)),
    (layout(thinking="never"), "<think>a</think>"),
    (layout(HERMES), "a <tool_call> b \n"),
    (layout(HERMES), '<tool_call>\n{"nom": 1}\n</tool_call>'),
    (layout(HERMES), '<tool_call>\n{"name": "f'),
    (layout(HERMES, calls_after_text=False), f'["{hermes(F)}"]'),
    (layout(LLAMA3), '{"name": "Ada", "parameters": {}}'),
    (layout(LLAMA3), '{"name": "f"}'),
    (layout(LLAMA3), f"See {F}"),
    (layout(LLAMA3), " [1, 2]"),
]
CASES = [
    (layout(HERMES), hermes(F, G), BOTH),
    (
        layout(HERMES),
        f"Sure. \n{hermes(F, G)}\nDone",
        [("content", "Sure."), *BOTH, ("content", "Done")],
    ),
    (layout(HERMES, parallel_calls=False), hermes(F, G), BOTH[:2]),
    (layout(HERMES), hermes(F)[:-18], [("call", "f"), ("arguments", '{"k":')]),
    (
        layout(HERMES),
        hermes(f'{{"name":"f","arguments":{TRICKY}}}'),
        [("call", "f"), ("arguments", TRICKY)],
    ),
    (layout(HERMES), hermes('{"arguments": {"k": [1]}, "name": "f"}', '{"name": "g"}'), BOTH),
    (layout(HERMES), hermes('{"name": "g", "arguments": "{}"}'), BOTH[2:]),
    (layout(HERMES), hermes(F[:-1], G + "}"), BOTH),
    (layout(MISTRAL), f'[TOOL_CALLS] [{F[:-1]}, "id": "a12345678"}}, {G}]', BOTH),
    (layout(LLAMA3), f"{F}; {G}".replace("arguments", "parameters"), BOTH),
    (layout(LLAMA3), '{"type": "function", "name": "g", "parameters": {}}', BOTH[2:]),
    (layout(), "<think>\na\n\nb\n</think>\n\n c", [("reasoning", "a\n\nb"), ("content", " c")]),
    (layout(), "<think>a</think> \r\n\t\r\n c", [("reasoning", "a"), ("content", " c")]),
    (layout(), "<think>a</think> ", [("reasoning", "a"), ("content", " ")]),
    (layout(), "<think>\n\n</think>\n\nc", [("content", "c")]),
    (layout(thinking="begun"), "a</thi", [("reasoning", "a</thi")]),
    (
        layout(HERMES),
        f"<think>{hermes(F)}</think>{hermes(G)}",
        [("reasoning", hermes(F)), *BOTH[2:]],
    ),
    (layout(HERMES), f"<think>a\n{hermes(F, G)}\n", [("reasoning", "a"), *BOTH]),
    (layout(HERMES, thinking="begun"), f"a{hermes(G)} b", [("reasoning", "a b"), *BOTH[2:]]),
    (
        layout(HERMES),
        f"<think>{hermes(G)}{hermes(F)[:-18]}",
        [("reasoning", hermes(F)[:-18]), *BOTH[2:]],
    ),
    (
        layout(HERMES),
        f"<think><tool_call> a {hermes(G)}",
        [("reasoning", "<tool_call> a "), *BOTH[2:]],
    ),
    (layout(HERMES), f"<think><tool_call>{G}", BOTH[2:]),
    (
        layout(HERMES),
        "<think><tool_call>\n</think>a",
        [("reasoning", "<tool_call>"), ("content", "a")],
    ),
    (layout(HERMES), f"<think>{hermes(UNKNOWN)}\n", [("reasoning", f"{hermes(UNKNOWN)}\n")]),
    (layout(MISTRAL), f"<think>a[TOOL_CALLS] [{F}, {G}]", [("reasoning", "a"), *BOTH]),
    (layout(LLAMA3), f"<think>{UNKNOWN}\n{F}\n{G}", [("reasoning", UNKNOWN), *BOTH]),
    *((form, text, [("content", text)]) for form, text in UNCHANGED),
]


@pytest.mark.parametrize(("form", "text", "expected"), CASES, ids=range(len(CASES)))
def test_a_reply_parses_the_same_whole_and_split_at_every_character(form, text, expected):
    splits = [[text[:at], text[at:]] for at in range(len(text) + 1)]
    for pieces in ([text], list(text), *splits):
        assert parse(form, pieces) == expected


BITS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    F,
    G[:-2],
    *'\n {}[]"\\,a<',
]


@given(st.sampled_from([HERMES, LLAMA3, MISTRAL]), st.booleans(), st.lists(st.sampled_from(BITS)))
def test_no_text_depends_on_how_it_is_split(tool_format, calls_after_text, bits):
    form, text = layout(tool_format, calls_after_text=calls_after_text), "".join(bits)
    assert parse(form, [text]) == parse(form, [*text, ""]) == parse(form, [*bits, ""])


def test_text_and_arguments_go_out_as_they_come():
    sections = Sections(layout(HERMES))
    assert sections.feed("Hi <to", final=False) == [("content", "Hi")]
    deltas = sections.feed('ol_call>{"name": "f", "arguments": {"k', final=False)
    assert deltas == [("call", "f"), ("arguments", '{"k')]


def test_reasoning_that_only_mentions_a_marker_goes_out_as_it_comes():
    sections = Sections(layout(HERMES, thinking="begun"))
    assert sections.feed("a <tool_call> b", final=False) == [("reasoning", "a <tool_call> b")]
