"""The tools that a reply may call, and the grammar of each one's arguments."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from kvbaton_router.api.errors import bad_request
from kvbaton_router.api.spec.types import FieldNames
from kvbaton_router.api_types.fields import Json
from kvbaton_router.api_types.schema_places import refuse_buried_schema
from kvbaton_router.text import grammars
from kvbaton_router.text.reader import ToolSignature

_OTHER_TYPES = ("null", "boolean", "integer", "number", "string", "array")
# Beside these keywords, `properties` may not name every argument.
_COMPOSING = frozenset(["$ref", "allOf", "anyOf", "oneOf", "patternProperties"])
_CONDITIONAL = frozenset(["if", "dependencies", "dependentRequired", "dependentSchemas"])


@dataclass(frozen=True)
class ToolDefinition:
    name: str
    parameters: Json | None = None  # a JSON schema
    strict: bool = False

    def signature(self) -> ToolSignature:
        return ToolSignature(self.name, msgspec.json.encode(self.parameters or {}))


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    """A request's tools, and what it says about calling them."""

    tools: Sequence[ToolDefinition] = ()
    allowed: Sequence[str] | None = None  # the names that the reply may call; None for all
    must_call: bool = False
    parallel: bool = True  # the reply may make several calls
    earlier_call_ids: Sequence[str] = ()  # in the conversation's order

    def callable_tools(self, names: FieldNames) -> list[ToolDefinition]:
        """Raises ApiError if the tools and the choice among them do not fit together."""
        by_name = {tool.name: tool for tool in self.tools}
        if len(by_name) < len(self.tools):
            raise bad_request(names.tools, "two tools have the same name")
        allowed = list(by_name if self.allowed is None else dict.fromkeys(self.allowed))
        for name in allowed:
            if name not in by_name:
                message = f"{names.tool_choice} names {name!r}, which is not in {names.tools}"
                raise bad_request(names.tool_choice, message)
        if self.must_call and not allowed:
            message = f"{names.tool_choice} requires a call, but there is no tool"
            raise bad_request(names.tool_choice, message)
        return [by_name[name] for name in allowed]


def arguments_expression(tool: ToolDefinition, param: str) -> str:
    """Returns the part of a grammar that matches the tool's arguments. Raises ApiError."""
    schema = tool.parameters or {"properties": {}}
    if not _describes_object(schema, strict=tool.strict):
        raise bad_request(param, f"the parameters of {tool.name!r} must be of type object")
    if tool.strict:
        try:
            refuse_buried_schema(schema)
        except ValueError as error:
            raise bad_request(param, f"in the parameters of {tool.name!r}, {error}") from None
    defaults: Json = {"type": "object"}
    if _names_every_argument(schema, strict=tool.strict):
        defaults["additionalProperties"] = False  # a function has no use for any other
    return grammars.json_value(defaults | schema | {"type": "object"}, loose=not tool.strict)


def _describes_object(schema: Json, *, strict: bool) -> bool:
    """A loose tool may also misspell the type, as "dict" or "OBJECT"."""
    declared = schema.get("type") or "object"
    types = declared if isinstance(declared, list) else [declared]
    if strict:
        return "object" in types
    return any(each not in _OTHER_TYPES for each in types)


def _names_every_argument(schema: Json, *, strict: bool) -> bool:
    adding_arguments = _COMPOSING | _CONDITIONAL if strict else _COMPOSING
    if not adding_arguments.isdisjoint(schema):
        return False
    properties = schema.get("properties")
    required = schema.get("required") or []
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    return all(str(name) in properties for name in required)
