"""Finds the target of a `$ref` within one schema. Nothing is ever fetched."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_ROOT = "https://schema.invalid/"  # urljoin resolves only against the schemes that it knows
_DATA = ("const", "default", "enum", "examples")
# The keys of these are names that the client chose, which may look like keywords.
_MAPS = (
    "$defs",
    "definitions",
    "dependencies",
    "dependentSchemas",
    "patternProperties",
    "properties",
)


def subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the subschemas directly within it, also under unknown keywords."""
    for keyword, value in schema.items():
        if keyword in _DATA:
            continue
        if keyword in _MAPS and isinstance(value, dict):
            members = list(value.values())
        else:
            members = value if isinstance(value, list) else [value]
        yield from (each for each in members if isinstance(each, dict))


class References:
    """Indexes the ids and anchors of a schema, also under unknown keywords."""

    def __init__(self, root: dict[str, Any], draft: int) -> None:
        self._draft = draft
        self._by_uri: dict[str, Any] = {_ROOT: root}
        self._bases: dict[int, str] = {}  # by the id() of each subschema
        self._index(root, _ROOT)

    def target(self, schema: dict[str, Any]) -> Any:
        """What the schema's `$ref` points to. Raises LookupError."""
        try:
            uri, fragment = _resolve(self._bases.get(id(schema), _ROOT), schema["$ref"])
            if fragment and not fragment.startswith("/"):
                return self._by_uri[f"{uri}#{fragment}"]
            found = self._by_uri[uri]
            for segment in unquote(fragment).split("/")[1:]:
                name = segment.replace("~1", "/").replace("~0", "~")
                found = found[int(name) if isinstance(found, list) else name]
        except (TypeError, ValueError):
            raise LookupError from None
        return found

    def _index(self, schema: dict[str, Any], base: str) -> None:
        base = self._bases[id(schema)] = self._register(schema, base)
        for each in subschemas(schema):
            self._index(each, base)

    def _register(self, schema: dict[str, Any], base: str) -> str:
        """Notes the names that the schema gives itself, and returns its base URI."""
        own_id = schema.get("id" if self._draft <= 4 else "$id")
        if isinstance(own_id, str) and (self._draft > 7 or "$ref" not in schema):
            try:
                base, fragment = _resolve(base, own_id)
            except ValueError:
                return base
            self._by_uri.setdefault(base, schema)
            self._by_uri.setdefault(f"{base}#{fragment}", schema)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(anchor := schema.get(keyword), str):
                self._by_uri.setdefault(f"{base}#{anchor}", schema)
        return base


def _resolve(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):  # also against a base such as urn:example
        return base, reference[1:]
    uri, fragment = urldefrag(urljoin(base, reference))
    return uri, fragment
