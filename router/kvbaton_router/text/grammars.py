"""The expressions and rules that grammars are made of, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from kvbaton_router.text.gbnf import as_lark

MAX_BYTES = 512 << 10  # of a whole grammar
ANY_TEXT = "/(?s:.*)/"

# Given unbounded whitespace, small models use up their token limit on it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_JSON = "%json "
# Each of these ends a line of the grammar. Within a literal, the quote would be escaped.
_JSON_VALUE = re.compile(r'%json \{".*\}$', re.MULTILINE)
# This stands for a client's own grammar until `with_client_grammar_converted` has replaced it.
_CLIENT = "%client "
_CLIENT_GRAMMAR = re.compile(r'%client (\{"text": ".*"\})$', re.MULTILINE)


def json_value(schema: dict[str, Any], *, loose: bool = False) -> str:
    """Returns an expression for the JSON values that fit the schema.

    In a `loose` schema, llguidance passes over the keywords that it cannot enforce.
    """
    if loose:
        schema = _without_look_around(schema)
    return _JSON + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": loose}})


def is_json_value(expression: str) -> bool:
    return expression.startswith(_JSON)


def client_grammar(text: str) -> str:
    """Returns an expression for a grammar in GBNF, which vLLM calls EBNF, or in Lark.

    It is converted only later, in a process whose time is bounded. Raises ValueError.
    """
    if not text.strip():
        raise ValueError("the grammar is empty")
    # With no percent sign, no part of it can be taken for a `json_value`.
    return _CLIENT + json.dumps({"text": text}).replace("%", "\\u0025")


def has_client_grammar(grammar: str) -> bool:
    return bool(_CLIENT_GRAMMAR.search(grammar))


def with_client_grammar_converted(grammar: str) -> str:
    """Returns a grammar that llguidance can read. Raises ValueError."""

    def nested(found: re.Match[str]) -> str:
        lark = as_lark(json.loads(found[1])["text"])
        return f"%lark {{\n{lark}\n}}"

    return _CLIENT_GRAMMAR.sub(nested, grammar)


def is_regular(expression: str) -> bool:
    """Whether the expression is one that a terminal may hold."""
    return not expression.startswith((_JSON, _CLIENT))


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


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class GrammarTooLarge(Exception):
    """The grammar would have more than MAX_BYTES."""


class Rules:
    """The named rules of one grammar. Each method returns an expression, and adds what that needs.

    A marker that is an added token is matched as that token, and any other as text, but for the
    `inner_token` in its middle. The methods raise GrammarTooLarge.
    """

    def __init__(self, added_tokens: Mapping[str, int], inner_token: str = "") -> None:
        self.lines: list[str] = []
        self._added = added_tokens
        self._inner_token = inner_token
        self._size = 0

    def is_token(self, marker: str) -> bool:
        return marker in self._added

    def marker(self, marker: str) -> str:
        """An empty marker gives an empty expression."""
        if self.is_token(marker):
            return f"<[{self._added[marker]}]>"
        if self._holds_token(marker):
            before, token, after = marker.partition(self._inner_token)
            return f"{literal(before)} {self.marker(token)} {literal(after)}"
        return literal(marker) if marker else ""

    def _holds_token(self, marker: str) -> bool:
        return self.is_token(self._inner_token) and self._inner_token in marker

    def without(self, *markers: str) -> str:
        """Any text that lacks the markers, which ordinary tokens could spell too."""
        # With a negation for each marker, the lexer would run out of fuel in mid-reply.
        any_marker = literal(markers[0]) if len(markers) == 1 else choice(markers)
        return self.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {any_marker} {ANY_TEXT})")

    def through(self, marker: str, *others: str) -> str:
        """Any text that lacks the `others`, up to and with the first `marker`."""
        if others or self.is_token(marker) or self._holds_token(marker):
            return self.ending_in(self.without(marker, *others), marker)
        return self.rule(f"{ANY_TEXT} {literal(marker)}", "[lazy]")

    def ending_in(self, terminal: str, marker: str) -> str:
        """The lexer never goes back, so a marker that is text must be part of the same terminal."""
        if self.is_token(marker):
            return f"{terminal} {self.marker(marker)}"
        if self._holds_token(marker):
            before, token, after = marker.partition(self._inner_token)
            return f"{self.ending_in(terminal, before)} {self.marker(token)} {literal(after)}"
        return self.terminal(f"{terminal} {literal(marker)}")

    def terminal(self, body: str) -> str:
        """A terminal is one regex to the lexer. Its body may use `&` and `~`, but no rule."""
        return self._add(f"TEXT{len(self.lines)}", "", body)

    def rule(self, body: str, options: str = "") -> str:
        """An expression that is not regular may stand only at the end of the body."""
        return self._add(f"rule{len(self.lines)}", options, body)

    def one_of(self, bodies: Iterable[str]) -> str:
        return f"({' | '.join(self.rule(body) for body in bodies)})"

    def _add(self, name: str, options: str, body: str) -> str:
        self._size += len(body)
        if self._size > MAX_BYTES:
            raise GrammarTooLarge
        self.lines.append(f"{name}{options}: {body}")
        return name
