"""Gives a schema that llguidance compiles, or the reason why there is none."""

from collections.abc import Callable, Collection
from typing import Any

from kvbaton_router.text import grammars
from kvbaton_router.text.json_schema.misreadings import may_be_misread
from kvbaton_router.text.json_schema.reading import Reader
from kvbaton_router.text.json_schema.rules import Unenforceable
from kvbaton_router.text.json_schema.writing import Writer

_STRUCTURE = ("$ref", "type", "properties", "required", "items", "prefixItems")
_VALUES = ("enum", "const", "allOf", "anyOf", "oneOf", "additionalProperties")
_LIMITS = (
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "minItems",
    "maxItems",
    "patternProperties",
)
# A loose schema that cannot be enforced whole is read again with fewer and fewer keywords.
# None stands for all of them.
_OUTLINES = (_STRUCTURE, ("type",), ())
_LOOSE_READINGS = (None, _STRUCTURE + _VALUES + _LIMITS, _STRUCTURE + _VALUES, *_OUTLINES)


def is_misread(expression: str) -> bool:
    """Whether it is a strict schema that needs rewriting even if it compiles."""
    schema, loose = grammars.schema_of(expression)
    return not loose and may_be_misread(schema)


def rewrite(expression: str, fault_in: Callable[[str], str], *, outline: bool = False) -> str:
    """Takes and returns an expression of `grammars.json_value`.

    It raises Unenforceable, but never for a loose schema. With `outline`, a loose schema keeps no
    more than its structure.
    """
    schema, loose = grammars.schema_of(expression)
    if not loose:
        try:
            return _attempt(schema, fault_in, loose=False)
        except Unenforceable:
            if fault_in(f"start: {expression}") or may_be_misread(schema):
                raise
            return expression  # another schema of the request was at fault
    readings = _OUTLINES if outline else _LOOSE_READINGS
    for keywords in readings:
        try:
            return _attempt(schema, fault_in, loose=True, keywords=keywords)
        except Unenforceable:
            continue
    return grammars.json_value({})


def _attempt(
    schema: dict[str, Any],
    fault_in: Callable[[str], str],
    *,
    loose: bool,
    keywords: Collection[str] | None = None,
) -> str:
    try:
        rule = Reader(schema, loose=loose, keywords=keywords).root()
        expression = grammars.json_value(Writer(loose=loose).write(rule))
    except RecursionError:
        raise Unenforceable('the keyword "$ref" leads too deep') from None
    if len(expression) > grammars.MAX_BYTES:
        raise Unenforceable(f"its alternatives take more than {grammars.MAX_BYTES >> 10} KiB")
    if fault := fault_in(f"start: {expression}"):
        raise Unenforceable(_in_the_clients_terms(fault))
    return expression


def _in_the_clients_terms(fault: str) -> str:
    """llguidance speaks of the rewritten schema, which the client has never seen."""
    if "Unsatisfiable schema" in fault:
        return "a part of it can match nothing"
    if "circular references" in fault or "intersection stack" in fault:
        return 'the keyword "patternProperties" is not supported with a recursive "$ref"'
    return fault.partition(" while processing ")[0]
