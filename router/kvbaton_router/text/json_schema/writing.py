"""From shapes to a schema with only the keywords that llguidance enforces in every combination."""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from kvbaton_router.text.json_schema.probe import matches, probe
from kvbaton_router.text.json_schema.rules import NOTHING, Rule, Scalar, Unenforceable, only
from kvbaton_router.text.json_schema.shapes import Rules, Shape, distinct
from kvbaton_router.text.json_schema.solving import Solver

Json = dict[str, Any]
Schema = Json | bool

_MAX_ARRAYS = 1024  # that are listed to keep items unique
_MAX_SUBSETS = 128  # of optional properties that are listed to hold their number
_MAX_INLINE_VALUES = 4


@dataclass(frozen=True)
class _Unnamed:
    """The rules for the properties that an object does not name. No name matches two patterns."""

    additional: Rules = ()
    by_pattern: dict[str, Rules] = field(default_factory=dict)


_CLOSED = _Unnamed((NOTHING,))


class Writer:
    """Writes one schema, which allows no value that breaks its rule.

    What cannot be enforced raises Unenforceable, so that no property and no alternative goes
    missing in silence. A loose writer passes over it instead.
    """

    def __init__(self, *, loose: bool) -> None:
        self._loose = loose
        self._solver = Solver()
        self._defined: dict[Rules, int] = {}  # the number of each entry in `$defs`
        self._unwritten: list[Rules] = []

    def write(self, rule: Rule) -> Json:
        root = self._schema(distinct([rule]))
        if root is False:
            raise Unenforceable("nothing can match it")
        definitions = {}
        while self._unwritten:
            rules = self._unwritten.pop()
            definitions[str(self._defined[rules])] = self._union(self._solver.shapes(rules))
        return ({} if root is True else root) | {"$defs": definitions}

    def _cannot_enforce(self, keyword: str) -> None:
        """Returns only in a loose writer, which then goes on without the keyword."""
        if not self._loose:
            raise Unenforceable(f'the keyword "{keyword}" is not supported as it is used here')

    def _schema(self, rules: Rules) -> Schema:
        if not rules:
            return True
        shapes = self._solver.shapes(rules)
        if all(map(_is_small, shapes)):
            return self._union(shapes)
        if rules not in self._defined:
            self._defined[rules] = len(self._defined)
            self._unwritten.append(rules)
        return {"$ref": f"#/$defs/{self._defined[rules]}"}

    def _union(self, shapes: list[Shape]) -> Schema:
        by_text = {json.dumps(each): each for shape in shapes for each in self._options(shape)}
        options = list(by_text.values())
        if not options:
            return False
        return options[0] if len(options) == 1 else {"anyOf": options}

    def _options(self, shape: Shape) -> list[Json]:
        if shape.blocker:
            self._cannot_enforce(shape.blocker)
        if shape.type == "array":
            return self._arrays(shape)
        if shape.type == "object":
            return self._objects(shape)
        while shape.limits and probe(shape.scalar_schema()) == "unsupported":  # only when loose
            shape = replace(shape, limits=shape.limits[:-1])
        return [shape.scalar_schema()]

    def _arrays(self, shape: Shape) -> list[Json]:
        length = shape.prefix_length
        prefix = [self._schema(shape.item_rules(index)) for index in range(length)]
        rest = self._schema(shape.item_rules(length))
        most = length if rest is False and shape.most is None else shape.most
        if shape.unique and (most is None or most > 1):
            arrays = self._unique_arrays(shape)
            if arrays is not None:
                return [{"enum": arrays}] if arrays else []
            self._cannot_enforce("uniqueItems")
        schema = {"type": "array", "prefixItems": prefix, "items": rest, "minItems": shape.least}
        if shape.most is not None:
            schema["maxItems"] = shape.most
        return [schema]

    def _unique_arrays(self, shape: Shape) -> list[tuple[Scalar, ...]] | None:
        """Lists all such arrays, or else those with their items in the schema's order.

        Returns None if even those are too many.
        """
        values = None if shape.prefix_length else self._all_values(shape.item_rules(0))
        if values is None:
            return None
        longest = len(values) if shape.most is None else min(shape.most, len(values))
        lengths = range(shape.least, longest + 1)
        for pick in (itertools.permutations, itertools.combinations):
            arrays = (each for length in lengths for each in pick(values, length))
            listed = list(itertools.islice(arrays, _MAX_ARRAYS + 1))
            if len(listed) <= _MAX_ARRAYS:
                return listed
        return None

    def _all_values(self, rules: Rules) -> list[Scalar] | None:
        """Lists the values that obey the rules. Returns None unless they are a few scalars."""
        found: dict[tuple[str, Scalar], Scalar] = {}  # 1 equals 1.0, but not true
        for shape in self._solver.shapes(rules):
            values = _integers_between_bounds(shape) if shape.values is None else shape.values
            if values is None or shape.blocker:
                return None
            for value in values:
                one = replace(shape, values=(value,))
                if not shape.limits or probe(one.scalar_schema()) == "satisfiable":
                    found.setdefault((shape.type, value), value)
        return list(found.values())

    def _objects(self, shape: Shape) -> list[Json]:
        names = shape.names
        unnamed = self._unnamed(shape)
        if shape.name_rules and unnamed != _CLOSED:
            listed = self._all_values((only("string"), *shape.name_rules))
            if listed is None:
                unnamed = self._with_name_rules(shape, unnamed)
            else:
                names = list(dict.fromkeys([*names, *map(str, listed)]))
                unnamed = _CLOSED
        properties = {name: self._property(shape, name) for name in names}
        # llguidance applies a pattern's rules to the named properties that match it too.
        for name, (pattern, rules) in itertools.product(names, unnamed.by_pattern.items()):
            adds_rules = not set(shape.property_rules(name)).issuperset(rules)
            if adds_rules and properties[name] is not False and matches(pattern, name):
                self._cannot_enforce("patternProperties" if shape.patterns else "propertyNames")
                unnamed = _Unnamed()
        schema: Json = {"type": "object", "properties": properties, "required": [*shape.required]}
        schema["additionalProperties"] = self._schema(unnamed.additional)
        schema["patternProperties"] = {k: self._schema(v) for k, v in unnamed.by_pattern.items()}
        return list(self._with_counts(shape, schema))

    def _property(self, shape: Shape, name: str) -> Schema:
        if shape.name_rules:
            spellings = self._solver.shapes(self._solver.name_rules(shape, name))
            if not spellings:
                return False
            if any(each.blocker for each in spellings):
                self._cannot_enforce("propertyNames")
        return self._schema(shape.property_rules(name))

    def _unnamed(self, shape: Shape) -> _Unnamed:
        if shape.is_closed:
            return _CLOSED
        if probe({"patternProperties": dict.fromkeys(shape.patterns, True)}) == "unsupported":
            self._cannot_enforce("patternProperties")  # a name can match two of them
            return _Unnamed()
        by_pattern = {}
        for pattern in shape.patterns:
            rules = distinct(
                rule.patterns.get(pattern, rule.additional) for rule in shape.properties
            )
            if _matches_every_name(pattern):
                return _Unnamed(rules)
            by_pattern[pattern] = rules
        return _Unnamed(distinct(rule.additional for rule in shape.properties), by_pattern)

    def _with_name_rules(self, shape: Shape, unnamed: _Unnamed) -> _Unnamed:
        """Turns `propertyNames` into `patternProperties`."""
        names = self._solver.shapes((only("string"), *shape.name_rules))
        if any(not (each.limits or each.blocker) and each.values is None for each in names):
            return unnamed
        patterns = [_name_pattern(each) for each in names]
        if None in patterns or unnamed.by_pattern:
            self._cannot_enforce("propertyNames")
            return unnamed
        pattern = "|".join(f"(?:{each})" for each in patterns)
        return replace(_CLOSED, by_pattern={pattern: unnamed.additional})

    def _with_counts(self, shape: Shape, schema: Json) -> Iterator[Json]:
        """llguidance counts only unnamed properties, so the optional ones are chosen here."""
        properties = schema["properties"]
        required = schema["required"]
        optional = [k for k, v in properties.items() if v is not False and k not in required]
        unnamed = [schema["additionalProperties"], *schema["patternProperties"].values()]
        is_open = any(each is not False for each in unnamed)
        # Beyond the required properties, at least `missing` must be there, and at most `room`.
        missing = max(shape.least - len(required), 0)
        room = None if shape.most is None else shape.most - len(required)
        if room is not None and room >= len(optional) and not is_open:
            room = None
        if not missing and room is None:
            yield schema
            return

        def keeping(kept: tuple[str, ...]) -> Json:
            absent = {name: False for name in optional if name not in kept}
            return schema | {"properties": properties | absent}

        sizes = [missing] if room is None else range(missing, min(room, len(optional)) + 1)
        too_many = sum(math.comb(len(optional), size) for size in sizes) > _MAX_SUBSETS
        # A grammar cannot keep two unnamed properties from having the same name.
        if too_many or (is_open and missing > max(len(optional), 1)):
            self._cannot_enforce("minProperties" if missing else "maxProperties")
            yield schema
            return
        for size in sizes:
            for chosen in itertools.combinations(optional, size):
                present = {"required": [*required, *chosen]}
                if room is None:
                    yield schema | present
                else:
                    yield keeping(chosen) | present | {"maxProperties": shape.most}
        if is_open and missing == 1:
            bound = {} if shape.most is None else {"maxProperties": shape.most}
            yield keeping(()) | {"minProperties": shape.least} | bound


def _is_small(shape: Shape) -> bool:
    return shape.type not in ("array", "object") and len(shape.values or ()) <= _MAX_INLINE_VALUES


def _integers_between_bounds(shape: Shape) -> tuple[int, ...] | None:
    limits = {limit.keyword: limit.value for limit in shape.limits}
    low = limits.get("minimum", limits.get("exclusiveMinimum"))
    high = limits.get("maximum", limits.get("exclusiveMaximum"))
    if "type" not in limits or low is None or high is None or int(high) - int(low) > _MAX_SUBSETS:
        return None
    return tuple(range(int(low), int(high) + 1))


def _matches_every_name(pattern: str) -> bool:
    """Such a pattern matches the empty start of any name, and is not tied to its end."""
    return matches(pattern, "") and "$" not in pattern and "\\z" not in pattern


def _name_pattern(names: Shape) -> str | None:
    limits = {limit.keyword: limit.value for limit in names.limits}
    if names.blocker or names.values is not None or len(limits) < len(names.limits):
        return None
    if "pattern" in limits and limits.keys() <= {"pattern", "format"}:  # format only annotates
        return str(limits["pattern"])
    if limits.keys() <= {"minLength", "maxLength"}:
        return f"^(?s:.{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}})$"
    return None
