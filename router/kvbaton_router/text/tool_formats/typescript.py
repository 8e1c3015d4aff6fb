"""Declares tools in TypeScript, as Kimi K2.5 and later were trained to see them."""

import json
from typing import Any

Json = dict[str, Any]

_INDENT = "  "
_ROOT = "parameters"  # the name of the arguments' own type, if they refer to it
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_IN_A_UNION = {"integer": "number", "object": "{}", "array": "Array<any>"}


def declare(tools: list[Json]) -> str:
    """Returns "" if a schema has no such form. The template then shows the tools as JSON."""
    try:
        functions = [_Function(tool["function"]).declaration() for tool in tools]
    except (ValueError, TypeError, LookupError, AttributeError):  # a schema is any JSON
        return ""
    return "\n".join(["# Tools\n", "## functions", "namespace functions {", *functions, "}\n"])


def _comment(text: str, indent: str) -> list[str]:
    return [line and f"{indent}// {line}" for line in text.split("\n")] if text else []


def _notes(schema: Json | bool, indent: str) -> list[str]:
    """The comment lines with a schema's description and bounds."""
    if isinstance(schema, bool):
        return []
    notes = _comment(schema.get("description", ""), indent)
    if isinstance(schema.get("type"), str) and schema.keys().isdisjoint(["$ref", "anyOf", "enum"]):
        keywords = [each for each in _BOUNDS.get(schema["type"], ()) if each in schema]
        if keywords:
            notes.append(f"{indent}// " + ", ".join(f"{k}: {schema[k]}" for k in keywords))
    return notes


def _braced(members: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"


class _Function:
    def __init__(self, function: Json) -> None:
        self._function = function
        self._definitions: Json = {}
        self._is_recursive = False

    def declaration(self) -> str:
        parameters = self._function.get("parameters") or {}
        argument_type = self._object(parameters, "")
        lines = []
        if self._is_recursive:
            names = list(parameters.get("properties", {}))
            lines.append(f"interface {_ROOT} {_braced(self._fields(parameters, names, ''), '')}")
            argument_type = _ROOT
        for name, schema in list(self._definitions.items()):
            lines += _comment(schema.get("description", ""), "")
            lines.append(f"interface {name} {self._type(schema, '')}")
        lines += _comment(self._function.get("description", ""), "")
        lines.append(f"type {self._function['name']} = (_: {argument_type}) => any;")
        return "\n".join(lines)

    def _type(self, schema: Json | bool, indent: str) -> str:
        if isinstance(schema, bool):
            return "any" if schema else "null"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(each, indent) for each in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{v}"' if isinstance(v, str) else str(v) for v in schema["enum"])
        declared = schema["type"] if schema else "any"
        if isinstance(declared, list):
            return " | ".join(_IN_A_UNION.get(each, each) for each in map(str, declared))
        if declared == "object":
            return self._object(schema, indent)
        if declared == "array":
            return self._array(schema.get("items") or {}, indent)
        return "number" if declared == "integer" else str(declared)

    def _reference(self, target: str) -> str:
        if target == "#":
            self._is_recursive = True
            return _ROOT
        name = target.rpartition("/")[2]
        if not (target.startswith("#/$defs/") and name in self._definitions):
            raise LookupError(target)
        return name

    def _array(self, item: Json | bool, indent: str) -> str:
        inner = indent + _INDENT
        if notes := _notes(item, inner):
            return "\n".join(["Array<", *notes, inner + self._type(item, inner), f"{indent}>"])
        return f"Array<{self._type(item, indent)}>"

    def _object(self, schema: Json, indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        required = set(schema.get("required", []))
        names = sorted(schema.get("properties", {}), key=lambda name: (name not in required, name))
        members = self._fields(schema, names, indent)
        others = schema.get("additionalProperties")
        if others is not None:
            inner = indent + _INDENT
            other_type = "never" if others is False else self._type(others, inner)
            members.append(f"{inner}[k: string]: {other_type}")
        return _braced(members, indent)

    def _fields(self, schema: Json, names: list[str], indent: str) -> list[str]:
        inner = indent + _INDENT
        required = set(schema.get("required", []))
        fields = []
        for name in names:
            member = schema["properties"][name]
            lines = _notes(member, inner)
            default = member.get("default") if isinstance(member, dict) else None
            if isinstance(default, bool):
                lines.append(f"{inner}// Default: {default}")  # in Python's spelling
            elif default is not None:
                lines.append(f"{inner}// Default: {json.dumps(default, ensure_ascii=False)}")
            label = name if name in required else f"{name}?"
            fields.append("\n".join([*lines, f"{inner}{label}: {self._type(member, inner)}"]))
        return fields
