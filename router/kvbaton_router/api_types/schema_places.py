"""Finds a JSON schema wherever in a request a client has put it.

A schema that was ignored would give a reply in the wrong form, so each is enforced or refused.
"""

import re
from typing import Any

# A dictionary with one of these keywords is a schema, and not a wrapper around one.
_KEYWORDS = frozenset(
    """
    $ref $dynamicRef $recursiveRef type enum const allOf anyOf oneOf not if
    properties patternProperties additionalProperties unevaluatedProperties propertyNames required
    minProperties maxProperties dependencies dependentRequired dependentSchemas
    items prefixItems unevaluatedItems contains minItems maxItems uniqueItems
    pattern format minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
    """.split()  # noqa: SIM905
)
# What OpenAI, Anthropic, MCP and Gemini call the schema of a tool.
TOOL_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "schema")
# The fields in which this and other servers take a schema or a grammar, in lower case and
# without underscores.
_CONSTRAINT_FIELDS = frozenset(
    """
    jsonschema responsejsonschema structuredoutput structuredoutputs
    guidedjson guidedregex guidedchoice guidedgrammar guideddecoding grammar ebnf regex
    """.split()  # noqa: SIM905
)
# These do too, but clients also use them for harmless values such as "markdown" or "v1".
_GENERIC_FIELDS = frozenset(
    "schema responseschema outputschema format responseformat outputformat textformat".split()  # noqa: SIM905
)
# Clients nest those fields in these.
_CONTAINERS = frozenset(
    ["extrabody", "generationconfig", "nvext", "outputconfig", "samplingparams", "text"]
)
_NO_CONSTRAINT: tuple[Any, ...] = (None, False, "", "text", {}, [], {"type": "text"})
_CONSTRAINT_NAME = re.compile(
    r"(application/)?json(.?object|.?schema)?|regex|grammar|structural_tag", re.IGNORECASE
)
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_QUOTED_KEY = re.compile(r'"([$\w]+)"\s*:')
# What is under these keys of a schema is not meant to constrain the reply.
_INERT = frozenset(["$defs", "definitions", "default", "examples"])


def is_schema(value: Any) -> bool:
    """Whether the value is a schema that constrains something."""
    return isinstance(value, dict) and not _KEYWORDS.isdisjoint(value)


def _holds_schema(value: Any) -> bool:
    """Whether it looks like a schema, as an object or as text, or has one at any depth."""
    if isinstance(value, str):
        is_object = value.lstrip().startswith("{")
        return is_object and not _KEYWORDS.isdisjoint(_QUOTED_KEY.findall(value))
    if isinstance(value, dict):
        # A type such as "markdown" or a format such as "mp3" does not make a schema.
        declared = value.get("type")
        types = declared if isinstance(declared, list) else [declared]
        if any(isinstance(each, str) and each.lower() in _TYPES for each in types):
            return True
        if _KEYWORDS.intersection(value) - {"type", "format"}:
            return True
        return any(map(_holds_schema, value.values()))
    return isinstance(value, list) and any(map(_holds_schema, value))


def refuse_buried_schema(schema: dict[str, Any]) -> None:
    """Raises ValueError for a schema that has no keyword, but holds another schema.

    `{"city": {"type": "string"}}` is one. It allows any value, which its author cannot have meant.
    """
    if is_schema(schema):
        return
    for key, value in schema.items():
        if key not in _INERT and _holds_schema(value):
            raise ValueError(
                f"the schema under {key[:64]!r} would be ignored; give that schema itself, "
                "or put the fields of an object under properties"
            )


def wrapped_schema(wrapper: dict[str, Any]) -> str | None:
    """Returns the field that holds a schema, if the dictionary is no schema itself."""
    if is_schema(wrapper):
        return None
    names = (name for name in TOOL_SCHEMA_FIELDS if is_schema(wrapper.get(name)))
    return next(names, None) or stray_constraint(wrapper)


def stray_constraint(unknown_fields: dict[str, Any]) -> str | None:
    """Returns the path of a field that would constrain the reply on another server or route."""
    for name, value in unknown_fields.items():
        if _normalized(name) in _CONSTRAINT_FIELDS and value not in _NO_CONSTRAINT:
            return name
        if _normalized(name) in _GENERIC_FIELDS and _asks_for_constraint(value):
            return name
        is_container = _normalized(name) in _CONTAINERS and isinstance(value, dict)
        if is_container and (inner := stray_constraint(value)):
            return f"{name}.{inner}"
    return None


def _asks_for_constraint(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) else value
    return bool(isinstance(kind, str) and _CONSTRAINT_NAME.fullmatch(kind)) or _holds_schema(value)


def tool_schema(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Returns a tool's schema, under whichever of its usual names these fields have it."""
    schemas = (fields.get(name) for name in TOOL_SCHEMA_FIELDS)
    return next((each for each in schemas if isinstance(each, dict) and each), None)


def with_schema_in_place(text_format: dict[str, Any]) -> dict[str, Any]:
    """Moves a response format's schema to where OpenAI has it. Raises ValueError."""
    named = text_format.get("json_schema") or {}
    if not isinstance(named, dict):
        raise ValueError("json_schema must be an object")
    options = {key: text_format[key] for key in ("name", "strict") if key in text_format}
    options |= {key: named[key] for key in ("name", "strict") if named.get(key) is not None}
    inner = named.get("schema")  # where OpenAI has it
    beside = text_format.get("schema")
    if inner is None and is_schema(named):
        inner = {key: value for key, value in named.items() if key not in ("name", "strict")}
    if inner and beside and inner != beside:
        raise ValueError("it holds two different schemas")
    schema = inner or beside
    if not schema:
        others = {k: v for k, v in text_format.items() if k not in ("type", "json_schema")}
        unknown = others | named
        misplaced = any(map(is_schema, [unknown, *unknown.values()])) or wrapped_schema(unknown)
        if misplaced or _holds_schema(unknown):
            raise ValueError("its schema must be in the field schema")
        return text_format
    if text_format.get("type") == "text":
        raise ValueError("the type text takes no schema; use the type json_schema")
    if text_format.get("type") not in ("json_object", "json_schema"):
        return text_format
    return {"type": "json_schema", "json_schema": options | {"schema": schema}}


def _normalized(name: str) -> str:
    return name.replace("_", "").lower()
