"""An argument's value in the tagged formats: a string as it is, and anything else as JSON."""

import json
import re
from typing import Any, NoReturn

from llguidance import regex_to_lark

from kvbaton_router.text.grammars import ANY_TEXT, Rules, choice, json_value, literal
from kvbaton_router.text.json_schema.misreadings import in_rust_syntax
from kvbaton_router.text.reader import BLANKS
from kvbaton_router.text.tool_formats.argument_types import (
    ArgumentType,
    Case,
    Parameters,
    not_supported,
    type_name,
)

# Qwen3-Coder's template writes these in Python's spelling, and so does the model.
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}
_SCALARS = {
    "null": '"null"',
    "boolean": "/true|false/",
    "integer": "/-?(0|[1-9][0-9]{0,15})/",
    "number": "/-?(0|[1-9][0-9]{0,15})\\.[0-9]{1,16}/",
}
_FIRST_CHARACTERS = {"integer": "0-9\\-", "number": "0-9\\-", "array": "\\[", "object": "\\{"}

# Each allows only strings of its format, though not all of them.
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"[1-9][0-9]{{3}}-({_DAY})|[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_MINUTE}:[0-5][0-9](\\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_LABEL = "[a-zA-Z0-9]{1,20}(-[a-zA-Z0-9]{1,12}){0,2}"
_HOST = f"{_LABEL}(\\.{_LABEL}){{0,4}}"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUPS = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?"
_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_URI_PART = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P([0-9]+W|{_CLOCK}|([0-9]+Y)?([0-9]+M)|[0-9]+Y|[0-9]+D({_CLOCK})?)",
    "email": f"[a-zA-Z0-9_+-]+(\\.[a-zA-Z0-9_+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": f"{_BYTE}(\\.{_BYTE}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-z][a-z0-9+.-]*:(//({_HOST}(:[0-9]{{1,5}})?)?([/?]{_URI_PART})?"
    f"|[a-zA-Z0-9]{_URI_PART})(#{_URI_PART})?",
}
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_LONGEST_STRING = 1 << 30
_LONGEST_LOOSE_MINIMUM = 1000  # llguidance cannot compile one of 100,000
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\]|.", re.DOTALL)


def as_json(text: str, expected: ArgumentType) -> str:
    """Returns the JSON text of the value. What fits no other type of the argument is a string."""
    quoted = json.dumps(text, ensure_ascii=False)
    if any(case.values is not None and case.has(text) for case in expected.cases):
        return quoted
    written = text.strip(BLANKS)
    written = _FROM_PYTHON.get(written, written)
    try:
        value = json.loads(written, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return quoted
    if "string" not in expected.types:
        return written
    is_other_type = not isinstance(value, str) and any(case.has(value) for case in expected.cases)
    return written if is_other_type else quoted


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def write_value(
    rules: Rules, parameters: Parameters, schema: Any, padding: str, closing: str, *, loose: bool
) -> str:
    """Returns an expression for the value with its end, or "" if the schema allows none.

    It raises Unenforceable, but never for a loose schema.
    """
    expected = _expected(parameters, schema, loose=loose)
    if not expected.cases:
        return ""
    end = f"{rules.marker(padding)} {rules.marker(closing)}"
    if "string" not in expected.types:
        return f"{rules.rule(json_value(parameters.standalone(schema), loose=loose))} {end}"
    texts, json_types = _texts_and_json_types(expected, loose=loose)
    allowed = f"({' | '.join(texts)}) & {_lacking(closing)}"
    options = []
    if json_types:
        typed = {"allOf": [schema], "type": sorted(json_types)}
        options.append(f"{rules.rule(json_value(parameters.standalone(typed), loose=loose))} {end}")
        # The lexer never goes back, so the first character must tell JSON from a string.
        first = "".join(sorted({_FIRST_CHARACTERS[kind] for kind in json_types}))
        allowed += f" & /[ \\t\\r\\n]*([^ \\t\\r\\n{first}](?s:.*))?/"
    text = rules.terminal(allowed)
    if padding:
        text = rules.terminal(f"{text} {literal(padding)}")
    return rules.one_of([rules.ending_in(text, closing), *options])


def write_string_and_json(
    rules: Rules, parameters: Parameters, schema: Any, closing: str, *, loose: bool
) -> tuple[str, str]:
    """Like `write_value`, for a format that says which of the two kinds of value follows.

    It returns one expression for the strings and one for all other values. Either may be "".
    """
    expected = _expected(parameters, schema, loose=loose)
    cases = [Case()] if expected.is_anything else expected.cases
    texts = [_write_string(case, loose=loose) for case in cases if "string" in case.types]
    strings = others = ""
    if texts:
        text = rules.terminal(f"({' | '.join(texts)}) & {_lacking(closing)}")
        strings = rules.ending_in(text, closing)
    if other_types := sorted(expected.types - {"string"}):
        if expected.is_anything:
            schema = {"type": other_types}
        elif texts:
            schema = {"allOf": [schema], "type": other_types}
        value = rules.rule(json_value(parameters.standalone(schema), loose=loose))
        others = f"{value} {rules.marker(closing)}"
    return strings, others


def _expected(parameters: Parameters, schema: Any, *, loose: bool) -> ArgumentType:
    """A loose schema that no value fits allows any."""
    expected = parameters.cases_of(schema)
    return parameters.cases_of(True) if loose and not expected.cases else expected


def _lacking(tag: str) -> str:
    """A regex for the texts without the tag, whose only `<` is its first character.

    It has no negation, since llguidance runs out of fuel on one beside a `maxLength` of thousands.
    """
    middle, last = tag[1:-1], tag[-1]
    after_bracket = f"([^<{last}][^<]*)?"
    for char in reversed(middle):
        after_bracket = f"([^<{char}][^<]*|{char}{after_bracket})?"
    return _regex(f"[^<]*(<{after_bracket})*")


def _texts_and_json_types(expected: ArgumentType, *, loose: bool) -> tuple[list[str], set[str]]:
    """Regexes for the values that one can express, and the types of all other values."""
    if expected.is_anything:
        return [ANY_TEXT], set()
    texts = []
    json_types = set()
    for case in expected.cases:
        for kind in sorted(case.types):
            keywords = case.keywords_for(kind)
            if kind == "string":
                texts.append(_write_string(case, loose=loose))
            elif kind not in _SCALARS or (keywords and kind in _FIRST_CHARACTERS):
                json_types.add(kind)
            elif keywords and not loose:
                raise not_supported(keywords[0], "an argument that may be a string")
            elif case.values is None:
                texts.append(_SCALARS[kind])
            else:
                texts.append(choice([json.dumps(v) for v in case.values if type_name(v) == kind]))
    return texts, json_types


def _write_string(case: Case, *, loose: bool) -> str:
    """A loose string keeps only one of its constraints, since several may leave no value."""
    constraints = []
    if case.values is not None:
        constraints.append(choice([each for each in case.values if isinstance(each, str)]))
    if known_format := _FORMATS.get(str(case.keywords.get("format"))):
        constraints.append(_regex(known_format))
    shortest = case.keywords.get("minLength", 0)
    longest = case.keywords.get("maxLength", _LONGEST_STRING)
    has_lengths = _is_count(shortest) and _is_count(longest) and shortest <= longest
    if loose and has_lengths:
        shortest = min(shortest, _LONGEST_LOOSE_MINIMUM)
    if has_lengths and (shortest or longest < _LONGEST_STRING):
        most = int(longest) if longest < _LONGEST_STRING else ""
        constraints.append(f"/(?s:.){{{int(shortest)},{most}}}/")
    if loose:
        return constraints[0] if constraints else ANY_TEXT
    for keyword in case.keywords_for("string"):
        if keyword not in _STRING_KEYWORDS or (keyword.endswith("Length") and not has_lengths):
            raise not_supported(keyword, "an argument that may be a string")
    if "pattern" in case.keywords:
        constraints.append(_write_pattern(case.keywords["pattern"]))
    return f"({' & '.join(constraints or [ANY_TEXT])})"


def _is_count(value: Any) -> bool:
    return type_name(value) == "integer" and value >= 0


def _write_pattern(pattern: Any) -> str:
    """A pattern may match anywhere in the string, except where an alternative of it is anchored."""
    if not isinstance(pattern, str):
        raise not_supported("pattern", "a string")
    alternatives: list[list[str]] = [[]]
    depth = 0
    for part in _PATTERN_PART.findall(in_rust_syntax(pattern)):
        depth += {"(": 1, ")": -1}.get(part, 0)
        if depth < 0 or part == "\\":
            raise not_supported("pattern", "a string, as it is malformed")
        if part == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(part)
    return _regex("|".join(map(_matching_anywhere, alternatives)))


def _matching_anywhere(parts: list[str]) -> str:
    parts = parts[1:] if parts[:1] == ["^"] else ["(?s:.*)", *parts]
    parts = parts[:-1] if parts[-1:] == ["$"] else [*parts, "(?s:.*)"]
    return "".join(parts)


def _regex(pattern: str) -> str:
    return f"/(?:{regex_to_lark(pattern, 'dw')})/"  # \d and \w are ASCII, as in JavaScript
