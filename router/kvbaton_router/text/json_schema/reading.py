"""From a JSON schema of any draft to its rules."""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

from kvbaton_router.text.json_schema.misreadings import in_rust_syntax
from kvbaton_router.text.json_schema.probe import probe
from kvbaton_router.text.json_schema.references import References
from kvbaton_router.text.json_schema.rules import (
    ANYTHING,
    NOTHING,
    TYPES,
    AnyOf,
    Count,
    Enum,
    Items,
    Limit,
    Not,
    OneOf,
    Properties,
    PropertyNames,
    Reference,
    Required,
    Rule,
    UniqueItems,
    Unsupported,
    all_but,
    all_of,
    only,
    type_of,
)

_LATEST_DRAFT = 2020
# The first and the last draft of each keyword that not all drafts have.
_DRAFTS = {
    "const": (6, 2020),
    "contains": (6, 2020),
    "propertyNames": (6, 2020),
    "if": (7, 2020),
    "dependencies": (3, 7),
    "dependentRequired": (2019, 2020),
    "dependentSchemas": (2019, 2020),
    "unevaluatedItems": (2019, 2020),
    "unevaluatedProperties": (2019, 2020),
}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
KEYWORDS_BY_TYPE = {
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": (
        "items",
        "prefixItems",
        "unevaluatedItems",
        "minItems",
        "maxItems",
        "uniqueItems",
        "contains",
    ),
    "object": (
        "properties",
        "patternProperties",
        "additionalProperties",
        "unevaluatedProperties",
        "required",
        "minProperties",
        "maxProperties",
        "propertyNames",
        *_DEPENDENCIES,
    ),
}
_TYPE_OF_KEYWORD = {word: name for name, words in KEYWORDS_BY_TYPE.items() for word in words}
# Beside one of these, what is left unevaluated depends on other subschemas.
_IN_PLACE = frozenset(["$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains"])
# A bound that is too large for llguidance is tightened to one of these.
_LARGEST_NUMBER = 10**15
_LONGEST_STRING = 1 << 30


class _CannotRead(Exception):
    """The keyword's value is malformed, or beyond what can be enforced."""


class Reader:
    """Reads the subschemas of one schema, each in two ways.

    Validators disagree on some keywords: `format`, the siblings of a `$ref` in old drafts, and
    keywords of other drafts than the declared one. A value must obey them, but breaking them does
    not count as breaking the subschema. So they are left out where `negated` is true, and a reply
    is valid under either view.

    A loose reader passes over what cannot be enforced. With `keywords`, it reads only those.
    """

    def __init__(
        self, root: dict[str, Any], *, loose: bool, keywords: Collection[str] | None = None
    ) -> None:
        self._root = root
        self._loose = loose
        self._keywords = keywords
        declared = re.search(r"draft-0(\d)|draft/(2019)", str(root.get("$schema")))
        self._draft = int(declared[1] or declared[2]) if declared else _LATEST_DRAFT
        self._references = References(root, self._draft)
        self._read: dict[tuple[int, bool], Rule] = {}  # by a subschema's id(), and `negated`

    def root(self) -> Rule:
        """Returns the whole schema's rule. What cannot be read is `Unsupported` within it."""
        if self._draft < 4 and not self._loose:
            return Unsupported("$schema")
        return self._schema(self._root, negated=False)

    def _schema(self, schema: Any, negated: bool) -> Rule:
        if isinstance(schema, bool):
            return ANYTHING if schema else NOTHING
        if not isinstance(schema, dict):
            return self._unsupported("type", negated)
        key = (id(schema), negated)
        if key not in self._read:
            keywords = [each for each in schema if self._applies(each, schema, negated)]
            self._read[key] = all_of(*(self._keyword(each, schema, negated) for each in keywords))
        return self._read[key]

    def _applies(self, keyword: str, schema: dict[str, Any], negated: bool) -> bool:
        if schema[keyword] is None and keyword != "const":
            return False
        if self._keywords is not None and keyword not in self._keywords:
            return False
        first, last = _DRAFTS.get(keyword, (0, _LATEST_DRAFT))
        beside_reference = self._draft <= 7 and "$ref" in schema and keyword != "$ref"
        disputed = keyword == "format" or beside_reference or not first <= self._draft <= last
        return not (negated and disputed)

    def _unsupported(self, keyword: str, negated: bool) -> Rule:
        if self._loose and not negated:
            return ANYTHING
        return Unsupported(keyword, _TYPE_OF_KEYWORD.get(keyword))

    def _keyword(self, keyword: str, schema: dict[str, Any], negated: bool) -> Rule:
        try:
            match _TYPE_OF_KEYWORD.get(keyword):
                case "number":
                    return _number_limit(keyword, schema, negated)
                case "string":
                    return _string_limit(keyword, schema[keyword], negated)
                case "array":
                    return self._array_keyword(keyword, schema, negated)
                case "object":
                    return self._object_keyword(keyword, schema, negated)
            return self._general_keyword(keyword, schema, negated)
        except _CannotRead:
            return self._unsupported(keyword, negated)

    def _general_keyword(self, keyword: str, schema: dict[str, Any], negated: bool) -> Rule:
        value = schema[keyword]
        match keyword:
            case "type":
                return _types(value if isinstance(value, list) else [value])
            case "const":
                return _one_of_values([value])
            case "enum":
                return _one_of_values(self._options(value))
            case "allOf":
                return all_of(*self._schemas(_expect(value, list), negated))
            case "anyOf":
                return AnyOf(self._schemas(self._options(value), negated), keyword)
            case "oneOf":
                return self._one_of(self._options(value), negated)
            case "not":
                return Not(self._schema(value, not negated), keyword)
            case "if":
                return self._condition(schema, negated)
            case "$ref":
                return self._reference(schema, negated)
            case "$dynamicRef" | "$recursiveRef":
                raise _CannotRead
        return ANYTHING

    def _schemas(self, schemas: list[Any], negated: bool) -> tuple[Rule, ...]:
        return tuple(self._schema(each, negated) for each in schemas)

    def _sibling(self, keyword: str, schema: dict[str, Any], negated: bool) -> Rule:
        value = schema.get(keyword)
        return ANYTHING if value is None else self._schema(value, negated)

    def _options(self, value: Any) -> list[Any]:
        if not isinstance(value, list) or (self._loose and not value):
            raise _CannotRead
        return value

    def _one_of(self, schemas: list[Any], negated: bool) -> Rule:
        options = self._schemas(schemas, negated)
        if self._loose:
            return AnyOf(options, "oneOf")
        rivals = self._schemas(schemas, not negated)
        # A long list of titled constants is common, and comparing each pair would take too long.
        enums = [each for each in (*options, *rivals) if isinstance(each, Enum)]
        if len(enums) == len(options) + len(rivals):
            values = [value for each in enums[: len(options)] for value in each.values]
            if len(set(values)) == len(values):
                return Enum(tuple(values))
        return OneOf(options, rivals)

    def _condition(self, schema: dict[str, Any], negated: bool) -> Rule:
        then = self._sibling("then", schema, negated)
        otherwise = self._sibling("else", schema, negated)
        if then is ANYTHING and otherwise is ANYTHING:
            return ANYTHING
        holds = self._schema(schema["if"], negated)
        fails = Not(self._schema(schema["if"], not negated), "if")
        return AnyOf((all_of(holds, then), all_of(fails, otherwise)), "if")

    def _reference(self, schema: dict[str, Any], negated: bool) -> Rule:
        _expect(schema["$ref"], str)
        try:
            target = self._references.target(schema)
        except LookupError:
            raise _CannotRead from None
        return Reference(partial(self._schema, target, negated))

    def _array_keyword(self, keyword: str, schema: dict[str, Any], negated: bool) -> Rule:
        value = schema[keyword]
        prefix = schema.get("prefixItems")
        if self._draft != _LATEST_DRAFT or not isinstance(prefix, list):
            prefix = []
        match keyword:
            case "minItems":
                return Count("array", least=_count(value))
            case "maxItems":
                return Count("array", most=_count(value))
            case "uniqueItems":
                return UniqueItems() if value else ANYTHING
            case "prefixItems":
                _expect(value, list)
                return Items(self._schemas(prefix, negated))
            case "items" if isinstance(value, list):
                rest = self._sibling("additionalItems", schema, negated)
                return Items(self._schemas(value, negated), rest)
            case "contains":
                return self._contains(schema, negated)
        rest = self._schema(value, negated)
        if keyword == "unevaluatedItems" and rest is not ANYTHING:
            if isinstance(schema.get("items"), dict | bool):
                return ANYTHING
            if "items" in schema or not _IN_PLACE.isdisjoint(schema):
                raise _CannotRead
        return Items((ANYTHING,) * len(prefix), rest)

    def _contains(self, schema: dict[str, Any], negated: bool) -> Rule:
        least = schema.get("minContains", 1)
        if least not in (0, 1) or "maxContains" in schema:
            raise _CannotRead
        if least == 0 and self._draft >= 2019:
            return ANYTHING
        # An array contains a fitting item unless all of its items fail to fit.
        none_fits = Items((), Not(self._schema(schema["contains"], negated), "contains"))
        return AnyOf((all_but("array"), Not(none_fits, "contains")), "contains")

    def _object_keyword(self, keyword: str, schema: dict[str, Any], negated: bool) -> Rule:
        value = schema[keyword]
        match keyword:
            case "required":
                return Required(_names(value)) if value else ANYTHING
            case "minProperties":
                return Count("object", least=_count(value))
            case "maxProperties":
                return Count("object", most=_count(value))
            case "propertyNames":
                return PropertyNames(self._schema(value, negated))
            case "properties":
                schemas = _expect(value or {}, dict)  # PHP writes an empty object as []
                return Properties({k: self._schema(v, negated) for k, v in schemas.items()})
            case "patternProperties":
                schemas = _expect(value or {}, dict)
                rules = {k: self._schema(v, negated) for k, v in schemas.items()}
                binding = {k: rule for k, rule in rules.items() if rule is not ANYTHING}
                return Properties({}, _by_pattern(binding))
            case "additionalProperties" | "unevaluatedProperties":
                return self._other_properties(keyword, schema, negated)
        dependencies = _expect(value or {}, dict).items()
        return all_of(*(self._dependency(keyword, k, v, negated) for k, v in dependencies))

    def _other_properties(self, keyword: str, schema: dict[str, Any], negated: bool) -> Rule:
        rule = self._schema(schema[keyword], negated)
        if rule is ANYTHING:
            return ANYTHING
        if keyword == "unevaluatedProperties":
            if "additionalProperties" in schema:
                return ANYTHING
            if not _IN_PLACE.isdisjoint(schema):
                raise _CannotRead
        named = _expect(schema.get("properties") or {}, dict)
        patterns = _expect(schema.get("patternProperties") or {}, dict)
        try:
            free_patterns = _by_pattern(dict.fromkeys(patterns, ANYTHING))
        except _CannotRead:
            return self._unsupported("patternProperties", negated)
        return Properties(dict.fromkeys(named, ANYTHING), free_patterns, rule)

    def _dependency(self, keyword: str, name: str, needs: Any, negated: bool) -> Rule:
        if not needs and needs is not False:  # the schema `false` forbids the property
            return ANYTHING
        if isinstance(needs, str | list):
            rule: Rule = Required(_names([needs] if isinstance(needs, str) else needs))
        else:
            rule = self._schema(needs, negated)
        present = all_of(only("object"), Required((name,)), rule)
        return AnyOf((Properties({name: NOTHING}), present), keyword)


def _expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise _CannotRead
    return value


def _count(value: Any) -> int:
    if type_of(value) != "number" or value < 0 or value % 1:
        raise _CannotRead
    return int(value)


def _names(value: Any) -> tuple[str, ...]:
    return tuple(_expect(each, str) for each in _expect(value, list))


def _by_pattern(rules: dict[str, Rule]) -> dict[str, Rule]:
    rules = {in_rust_syntax(pattern): rule for pattern, rule in rules.items()}
    if any(probe({"patternProperties": {each: True}}) == "unsupported" for each in rules):
        raise _CannotRead
    return rules


def _types(names: list[Any]) -> Rule:
    if not names or any(name not in (*TYPES, "integer") for name in names):
        raise _CannotRead
    if "integer" in names and "number" not in names:
        return all_of(only(*names, "number"), Limit("number", "type", "integer"))
    return only(*names)


def _one_of_values(values: list[Any]) -> Rule:
    scalars = Enum(tuple(each for each in values if not isinstance(each, list | dict)))
    containers = [_container(each) for each in values if isinstance(each, list | dict)]
    return AnyOf((scalars, *containers), "enum") if containers else scalars


def _container(value: list[Any] | dict[str, Any]) -> Rule:
    if isinstance(value, list):
        items = Items(tuple(_one_of_values([each]) for each in value))
        return all_of(only("array"), items, Count("array", len(value), len(value)))
    named = {name: _one_of_values([each]) for name, each in value.items()}
    return all_of(only("object"), Properties(named, {}, NOTHING), Required(tuple(value)))


def _string_limit(keyword: str, value: Any, negated: bool) -> Rule:
    if keyword == "format":  # one that llguidance does not know is only an annotation
        known = probe({"type": "string", "format": value}) == "satisfiable"
        return Limit("string", keyword, value) if known else ANYTHING
    if keyword == "pattern":
        pattern = in_rust_syntax(_expect(value, str))
        if probe({"type": "string", "pattern": pattern}) == "unsupported":
            raise _CannotRead
        return Limit("string", keyword, pattern)
    if keyword == "maxLength" and _count(value) > _LONGEST_STRING:
        return ANYTHING if negated else Limit("string", keyword, _LONGEST_STRING)
    return Limit("string", keyword, _count(value))


def _number_limit(keyword: str, schema: dict[str, Any], negated: bool) -> Rule:
    value = schema[keyword]
    if isinstance(value, bool) and keyword.startswith("exclusive"):  # as draft 4 has it
        value = schema.get(keyword.removeprefix("exclusive").lower()) if value else None
        if value is None:
            return ANYTHING
    if type_of(value) != "number":
        raise _CannotRead
    if probe({"type": "number", keyword: value}) != "unsupported":
        return Limit("number", keyword, value)
    if keyword in ("maximum", "exclusiveMaximum") and value > _LARGEST_NUMBER:
        return ANYTHING if negated else Limit("number", keyword, _LARGEST_NUMBER)
    if keyword in ("minimum", "exclusiveMinimum") and value < -_LARGEST_NUMBER:
        return ANYTHING if negated else Limit("number", keyword, -_LARGEST_NUMBER)
    raise _CannotRead
