"""What llguidance accepts in a schema, but enforces otherwise than JSON Schema means it."""

import re
from typing import Any

from kvbaton_router.text.json_schema.references import subschemas

_ESCAPE_OR_CLASS = re.compile(r"\\.|(\[\^?\]?)((?:\\.|\[:\w+:\]|[^\]\\])*)\]", re.DOTALL)
_WITHIN_CLASS = re.compile(r"\\.|\[:\w+:\]|(\[|(?<=&)&|(?<=~)~|(?<=[^\\]-)-)", re.DOTALL)
# llguidance reads the keywords before one of these apart from those after it.
_SEPARATING = frozenset(["$ref", "allOf", "anyOf", "oneOf", "const", "enum"])


def in_rust_syntax(pattern: str) -> str:
    """Within a class, Rust takes `[`, `&&`, `~~` and `--` for operations on sets."""

    def as_literal(found: re.Match[str]) -> str:
        return f"\\{found[1]}" if found[1] else found[0]

    def translate(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        return f"{found[1]}{_WITHIN_CLASS.sub(as_literal, found[2])}]"

    return _ESCAPE_OR_CLASS.sub(translate, pattern)


def may_be_misread(schema: dict[str, Any]) -> bool:
    """Whether llguidance could allow an invalid value, if it got the schema as it is."""
    return _is_misread(schema) or any(map(may_be_misread, subschemas(schema)))


def _is_misread(schema: dict[str, Any]) -> bool:
    patterns = [schema.get("pattern")]
    if isinstance(schema.get("patternProperties"), dict):
        patterns += schema["patternProperties"]
    if any(isinstance(each, str) and in_rust_syntax(each) != each for each in patterns):
        return True
    # It would count a property that is written twice as two.
    least = schema.get("minProperties")
    required = schema.get("required")
    num_required = len(required) if isinstance(required, list) else 0
    if isinstance(least, int) and least > num_required + 1:
        return True
    if "additionalItems" in schema and "prefixItems" in schema:
        return True
    # These keywords of old drafts change the meaning of a sibling, which must be read with them.
    extends_items = "additionalItems" in schema and isinstance(schema.get("items"), list)
    excludes_bound = any(
        schema.get(each) is True for each in ("exclusiveMinimum", "exclusiveMaximum")
    )
    return (extends_items or excludes_bound) and not _SEPARATING.isdisjoint(schema)
