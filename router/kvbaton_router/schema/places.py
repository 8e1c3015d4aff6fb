"""Where clients put a schema. One that is ignored gives a wrong reply, so each is found here."""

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
    schema jsonschema responseschema responsejsonschema outputschema
    format responseformat outputformat textformat structuredoutput structuredoutputs
    guidedjson guidedregex guidedchoice guidedgrammar guideddecoding grammar ebnf regex
    """.split()  # noqa: SIM905
)
# Clients nest those fields in these.
_CONTAINERS = frozenset(
    ["extrabody", "generationconfig", "nvext", "outputconfig", "samplingparams", "text"]
)
_NO_CONSTRAINT: tuple[Any, ...] = (None, False, "", "text", {}, [], {"type": "text"})


def is_schema(value: Any) -> bool:
    """Whether it is a schema that constrains something."""
    return isinstance(value, dict) and not _KEYWORDS.isdisjoint(value)


def wrapped_schema(wrapper: dict[str, Any]) -> str | None:
    """The field in which a dictionary that is no schema itself holds one."""
    if is_schema(wrapper):
        return None
    names = (name for name in TOOL_SCHEMA_FIELDS if is_schema(wrapper.get(name)))
    return next(names, None) or stray_constraint(wrapper)


def stray_constraint(unknown_fields: dict[str, Any]) -> str | None:
    """The path of a field that constrains the reply on another server or another route."""
    for name, value in unknown_fields.items():
        if _plain(name) in _CONSTRAINT_FIELDS and value not in _NO_CONSTRAINT:
            return name
        is_container = _plain(name) in _CONTAINERS and isinstance(value, dict)
        if is_container and (inner := stray_constraint(value)):
            return f"{name}.{inner}"
    return None


def tool_schema(fields: dict[str, Any]) -> dict[str, Any] | None:
    schemas = (fields.get(name) for name in TOOL_SCHEMA_FIELDS)
    return next((each for each in schemas if isinstance(each, dict) and each), None)


def with_schema_in_place(text_format: dict[str, Any]) -> dict[str, Any]:
    """A response format in OpenAI's form, wherever it holds its schema. Raises ValueError."""
    named = text_format.get("json_schema") or {}
    if not isinstance(named, dict):
        raise ValueError("json_schema must be an object")
    options = {key: text_format[key] for key in ("name", "strict") if key in text_format}
    options |= {key: named[key] for key in ("name", "strict") if named.get(key) is not None}
    inner, beside = named.get("schema"), text_format.get("schema")
    if inner is None and is_schema(named):
        inner = {key: value for key, value in named.items() if key not in ("name", "strict")}
    if inner and beside and inner != beside:
        raise ValueError("it holds two different schemas")
    if not (schema := inner or beside):
        others = {k: v for k, v in text_format.items() if k not in ("type", "json_schema")}
        unknown = others | named
        if is_schema(unknown) or any(map(is_schema, unknown.values())) or wrapped_schema(unknown):
            raise ValueError("its schema must be in the field schema")
        return text_format
    if text_format.get("type") == "text":
        raise ValueError("the type text takes no schema; use the type json_schema")
    if text_format.get("type") not in ("json_object", "json_schema"):
        return text_format
    return {"type": "json_schema", "json_schema": options | {"schema": schema}}


def _plain(name: str) -> str:
    return name.replace("_", "").lower()
