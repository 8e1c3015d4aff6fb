"""Writes grammars in llguidance's Lark syntax. The reply that one allows parses as its layout."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from kvbaton_router.text.sections import END_THINK, THINK, ReplyLayout
from kvbaton_router.text.tool_formats import ToolFormat

MAX_BYTES = 512 << 10  # of a whole grammar

# Given unbounded whitespace, small models use up their token limit on it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Forcing would tokenise all the text that must follow at every step, however long it is.
_OPTIONS = '%llguidance {"no_forcing": true}'
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_ANY = "/(?s:.*)/"
_TEXT_BUT_NO_OBJECT = "/[ \\t\\r\\n]*([^{ \\t\\r\\n](?s:.*))?/"
_JSON = "%json "
# Each of these ends a line of the grammar. Within a literal, the quote would be escaped.
_JSON_VALUE = re.compile(r'%json \{".*\}$', re.MULTILINE)


def json_value(schema: dict[str, Any], *, loose: bool = False) -> str:
    """Returns an expression for the JSON values that fit the schema.

    In a `loose` schema, llguidance passes over the keywords that it cannot enforce.
    """
    if loose:
        schema = _without_look_around(schema)
    return _JSON + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": loose}})


def is_json_value(expression: str) -> bool:
    return expression.startswith(_JSON)


def schema_of(expression: str) -> tuple[dict[str, Any], bool]:
    """The schema that `json_value` wrote, and whether it is loose."""
    schema = json.loads(expression.removeprefix(_JSON))
    options = schema.pop("x-guidance")
    return schema, options["lenient"]


def json_values(grammar: str) -> list[str]:
    """Returns the expressions from `json_value` that are in a whole grammar, in its order."""
    return [found[0] for found in _JSON_VALUE.finditer(grammar)]


def substitute(grammar: str, replacements: Mapping[str, str]) -> str:
    """Replaces each of the grammar's `json_values`."""
    return _JSON_VALUE.sub(lambda found: replacements[found[0]], grammar)


def _without_look_around(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_look_around, value))
    if not isinstance(value, dict):
        return value
    return {
        key: inner if key in ("const", "enum") else _without_look_around(inner)
        for key, inner in value.items()
        if not (key == "pattern" and isinstance(inner, str) and _LOOK_AROUND.search(inner))
    }


def regex(pattern: str) -> str:
    """Returns an expression for the texts that match as a whole. Raises ValueError."""
    trailing_backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if trailing_backslashes % 2:
        raise ValueError("the regex ends with a lone backslash")
    return f"/(?:{regex_to_lark(pattern, 'd')})/"  # \d means only 0 to 9


def choice(options: Sequence[str]) -> str:
    """Writes the options as one regex: the parser limits alternatives, but the lexer does not."""
    special = re.compile(r"[^\w \x80-\U0010ffff]")
    return regex("|".join(special.sub(lambda m: f"\\x{ord(m[0]):02x}", each) for each in options))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class GrammarWriter:
    """Writes one grammar from expressions, such as `json_value`, `regex` and `choice` return.

    A marker that is an added token is matched as that token, and any other as text.
    """

    def __init__(self, layout: ReplyLayout, added_tokens: Mapping[str, int]) -> None:
        self._layout = layout
        self._added = added_tokens
        self._rules: list[str] = []

    def write(self, answer: str | None, functions: Mapping[str, str], *, must_call: bool) -> str:
        """`answer` and each function's arguments are expressions. No answer means any text."""
        tool_format = self._layout.tool_format
        if tool_format is None:
            return self._reply([], answer)
        opening, rest = self._calls(tool_format, functions)
        calls = f"{opening} {rest}"
        if must_call:
            return self._reply([calls])
        if answer is not None:
            return self._reply([calls], answer)
        if tool_format.opening:
            text = self._without(tool_format.opening)
            return self._reply([text, f"{self._through(tool_format.opening)} {rest}"])
        return self._reply([calls, _TEXT_BUT_NO_OBJECT])

    def _reply(self, others: list[str], answer: str | None = None) -> str:
        """The whole grammar: any reasoning, and then the answer or one of the `others`."""
        thinking = self._layout.thinking
        thought = self._thought()
        start = f"({thought})? body" if thinking == "maybe" else f"{thought} body"
        if self._layout.drops_first_space and thinking != "begun":
            if answer is None or is_json_value(answer):
                start = f'" "? {start}'
            else:
                # A regex may begin with a space of its own, which must not be the one dropped.
                self._rules += [f"ANSWER: {answer}", f'UNSPACED: ANSWER & ~(" " {_ANY})']
                after_thought = [f"{thought} body"] if thought else []
                start = " | ".join([f'" " {start}', *after_thought, *others, "UNSPACED"])
                answer = "ANSWER"
        body = " | ".join(others if answer is None else [*others, answer])
        return "\n".join([_OPTIONS, f"start: {start}", f"body: {body}", *self._rules])

    def _thought(self) -> str:
        if self._layout.thinking == "never":
            return ""
        rest = f'{self._through(END_THINK)} "\\n\\n"'
        return rest if self._layout.thinking == "begun" else f"{self._marker(THINK)} {rest}"

    def _calls(self, tool_format: ToolFormat, functions: Mapping[str, str]) -> tuple[str, str]:
        """The opening of the first call, and all that follows it."""
        # The lexemes are those of a JSON grammar, so the lexer can follow a call and an answer.
        key = _literal(_literal(tool_format.arguments_key))
        alternatives = []
        for name, arguments in functions.items():
            head = f"{_literal(_literal(name))} /, ?/ {key} /: ?/"
            alternatives.append(self._rule(f"{head} {arguments}"))
        call = self._rule(f'"{{" "\\"name\\"" /: ?/ ({" | ".join(alternatives)}) "}}"')
        if not tool_format.opening:  # Llama's template takes one call in a turn
            tag = self._added.get("<|python_tag|>")
            return "" if tag is None else f"<[{tag}]>?", call
        opening = self._marker(tool_format.opening)
        if tool_format.closing:
            one = f'"\\n" {call} "\\n" {self._marker(tool_format.closing)}'
            others = f'("\\n" {opening} {one})*' if self._layout.parallel_calls else ""
            return opening, f"{one} {others}"
        others = f'(", " {call})*' if self._layout.parallel_calls else ""
        return opening, f'" "? "[" {call} {others} "]"'

    def _marker(self, marker: str) -> str:
        return f"<[{self._added[marker]}]>" if marker in self._added else _literal(marker)

    def _through(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        if marker in self._added:
            return f"{self._without(marker)} {self._marker(marker)}"
        return self._rule(f"{_ANY} {_literal(marker)}", "[lazy]")

    def _without(self, marker: str) -> str:
        """Any text that lacks the marker, which ordinary tokens could spell too."""
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {_ANY} & ~({_ANY} {_literal(marker)} {_ANY})")
        return name

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
