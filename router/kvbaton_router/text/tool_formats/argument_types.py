"""What a tool's schema says about each argument, for formats that write them one by one."""

import json
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any

from kvbaton_router.text.json_schema.reading import KEYWORDS_BY_TYPE
from kvbaton_router.text.json_schema.references import References, subschemas
from kvbaton_router.text.json_schema.rules import Unenforceable

Json = dict[str, Any]

ALL_TYPES = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])
# Tools that were written for one model or another spell types in these ways too.
_SPELLINGS = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_SPELLINGS |= {"list": "array", "dict": "object"}
_PYTHON_TYPES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_OF_ANY_TYPE = ("not", "if", "$dynamicRef", "$recursiveRef")
_KEPT = {*_OF_ANY_TYPE, *(word for words in KEYWORDS_BY_TYPE.values() for word in words)}
_UNRESOLVED = ("type", "$ref", "allOf", "anyOf", "oneOf")  # these mark a case that is too wide
_OF_ARGUMENTS = ("properties", "required", "additionalProperties")
_DISPUTED = "disputed"  # marks a case that validators read differently
_WORK_PER_CHARACTER = 8  # of a schema; the unit is one comparison of two cases or values
_MAX_WORK = 100_000
_MAX_DEPTH = 32


def type_name(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return _PYTHON_TYPES[type(value)]
    return "integer" if isinstance(value, int) or value.is_integer() else "number"


def _key(value: Any) -> Hashable:
    """Equal only for values that are equal in JSON, where true is not 1."""
    is_scalar = not isinstance(value, list | dict)
    return type_name(value), value if is_scalar else json.dumps(value, sort_keys=True)


@dataclass(frozen=True)
class Case:
    """One alternative of a schema, with no `$ref`, `allOf`, `anyOf` or `oneOf` left in it."""

    types: frozenset[str] = ALL_TYPES  # "number" stands for the numbers that are not whole
    values: tuple[Any, ...] | None = None  # those of an `enum` or a `const`
    keywords: Json = field(default_factory=dict)

    def has(self, value: Any) -> bool:
        """Whether the types and the values allow it, whatever the keywords say."""
        kind = type_name(value)
        return kind in self.types if self.values is None else _key(value) in self._keys

    @cached_property
    def _keys(self) -> set[Hashable]:
        return set(map(_key, self.values or ()))

    def keywords_for(self, kind: str) -> list[str]:
        own = KEYWORDS_BY_TYPE.get("number" if kind == "integer" else kind, ())
        return [
            keyword for keyword in (*own, *_OF_ANY_TYPE, *_UNRESOLVED) if keyword in self.keywords
        ]

    def and_also(self, other: "Case") -> "Case":
        keywords = self.keywords | other.keywords
        for keyword in self.keywords.keys() & other.keywords.keys():
            ours, theirs = self.keywords[keyword], other.keywords[keyword]
            if ours != theirs:
                keywords["allOf"] = True
                if isinstance(ours, dict) and isinstance(theirs, dict):
                    keywords[keyword] = ours | theirs
        if self.values is None and other.values is None:
            return Case(self.types & other.types, None, keywords)
        listing, checking = (other, self) if self.values is None else (self, other)
        values = tuple(filter(checking.has, listing.values or ()))
        return Case(frozenset(map(type_name, values)), values, keywords)


class ArgumentType:
    """The values that one argument may have: those that fit any of its cases."""

    def __init__(self, cases: list[Case]) -> None:
        self.cases = [case for case in cases if case.types]
        self.types = {kind for case in self.cases for kind in case.types}
        self.is_anything = Case() in self.cases

    @property
    def brackets(self) -> list[str]:
        """A value that begins with one of these is JSON, and not a string."""
        by_type = {} if self.is_anything else {"object": "{", "array": "["}
        return [bracket for kind, bracket in by_type.items() if kind in self.types]


class Parameters:
    """A tool's schema, which may be any JSON object. It takes the schema over, and changes it."""

    def __init__(self, schema: Json) -> None:
        self._draft = {"$schema": schema["$schema"]} if "$schema" in schema else {}
        self._work_left = min(_WORK_PER_CHARACTER * len(json.dumps(schema)), _MAX_WORK)
        self._targets: dict[str, Any] = {}
        self._number_references(schema)
        self._known: dict[int, list[Case]] = {}  # by the id() of a subschema
        self._roots = [case for case in self.cases_of(schema).cases if "object" in case.types]
        self.named: Json = {}
        for root in self._roots:
            properties = root.keywords.get("properties")
            self.named |= properties if isinstance(properties, dict) else {}
        first = self._roots[0].keywords if self._roots else {}
        self.unnamed = first.get("additionalProperties", True)
        lists = [root.keywords.get("required") for root in self._roots] or [[]]
        names = [set(map(str, each)) if isinstance(each, list) else set() for each in lists]
        self.required = set.intersection(*names)
        for name in sorted(self.required):
            self.named.setdefault(name, self.unnamed)

    def type_of(self, key: str) -> ArgumentType:
        return self.cases_of(self.named.get(key, True if self.unnamed is False else self.unnamed))

    def check_enforceable(self) -> None:
        """Raises Unenforceable if the schema says more than which arguments there are."""
        if len(self._roots) != 1 or self._roots[0].values is not None:
            raise Unenforceable("this model's format cannot choose among sets of arguments")
        for keyword in self._roots[0].keywords_for("object"):
            if keyword not in _OF_ARGUMENTS:
                raise not_supported(keyword, "the arguments as a whole")

    def cases_of(self, schema: Any) -> ArgumentType:
        return ArgumentType(self._cases(schema, 0))

    def standalone(self, schema: Json) -> Json:
        """Returns a part of the schema, with the definitions that it refers to."""
        definitions: Json = {}
        pending = [schema]
        while pending:
            for node in _walk(pending.pop()):
                reference = str(node.get("$ref"))
                name = reference.rpartition("/")[2]
                if reference in self._targets and name not in definitions:
                    definitions[name] = self._targets[reference]
                    pending.append(definitions[name])
        return self._draft | schema | ({"$defs": definitions} if definitions else {})

    def _number_references(self, root: Json) -> None:
        """Makes each `$ref` point to `#/$defs/<number>`, which `standalone` can then provide."""
        references = References(root, 2020)
        nodes = list(_walk(root))
        by_target: dict[int, str] = {}
        resolved = []
        for node in nodes:
            try:
                if isinstance(node.get("$ref"), str):
                    resolved.append((node, references.target(node)))
            except LookupError:
                continue
        for node, target in resolved:
            node["$ref"] = by_target.setdefault(id(target), f"#/$defs/{len(by_target)}")
            self._targets[node["$ref"]] = target
        for node in nodes:
            for keyword in ("$id", "$anchor", "$defs", "definitions", "$schema"):
                node.pop(keyword, None)

    def _cases(self, schema: Any, depth: int) -> list[Case]:
        if not isinstance(schema, dict):
            return [] if schema is False else [Case()]
        if id(schema) not in self._known:
            self._known[id(schema)] = [_unresolved("$ref")]  # for a cycle of references
            if depth < _MAX_DEPTH:
                self._known[id(schema)] = self._find_cases(schema, depth + 1)
        return self._known[id(schema)]

    def _find_cases(self, schema: Json, depth: int) -> list[Case]:
        cases = [_own_case(schema)]
        if self._is_disputed(schema):
            cases = [_marked(case, _DISPUTED) for case in cases]
        for keyword, options in self._choices(schema, depth):
            if cases == [Case()]:
                cases = options
            elif self._can_afford(len(cases) * len(options) + _num_values(cases, options)):
                cases = [case.and_also(option) for case in cases for option in options]
            else:
                return [_unresolved(keyword)]
        return cases

    def _choices(self, schema: Json, depth: int) -> Iterator[tuple[str, list[Case]]]:
        """A value must fit one case from each of these lists."""
        if "$ref" in schema:
            target = self._targets.get(str(schema["$ref"]))
            yield "$ref", [_unresolved("$ref")] if target is None else self._cases(target, depth)
        for member in _members(schema, "allOf"):
            yield "allOf", self._cases(member, depth)
        for keyword in ("anyOf", "oneOf"):
            lists = [self._cases(member, depth) for member in _members(schema, keyword)]
            if not self._can_afford(sum(map(len, lists))):
                yield keyword, [_unresolved(keyword)]
            elif lists:
                options = [case for cases in lists for case in cases]
                yield keyword, self._exclusive(options) if keyword == "oneOf" else options

    def _exclusive(self, options: list[Case]) -> list[Case]:
        """Where no two options share a value, `oneOf` means the same as `anyOf`."""
        is_disputed = any(_DISPUTED in option.keywords for option in options)
        if is_disputed or not self._can_afford(len(options) ** 2 + _num_values(options, options)):
            return [_marked(option, "oneOf") for option in options]
        marked = list(options)
        for (i, one), (j, other) in combinations(enumerate(options), 2):
            if one.and_also(other).types:
                marked[i], marked[j] = _marked(one, "oneOf"), _marked(other, "oneOf")
        return marked

    def _can_afford(self, work: int) -> bool:
        self._work_left -= work
        return self._work_left >= 0

    def _is_disputed(self, schema: Json) -> bool:
        """Whether a validator of the declared draft may allow more than the cases do."""
        draft = str(self._draft.get("$schema"))
        if "const" in schema and "draft-04" in draft:
            return True
        return "$ref" in schema and len(schema) > 1 and "draft-0" in draft


def not_supported(keyword: str, subject: str) -> Unenforceable:
    return Unenforceable(f'this model\'s format cannot enforce "{keyword}" on {subject}')


def _walk(schema: Any) -> Iterator[Json]:
    pending = [schema] if isinstance(schema, dict) else []
    while pending:
        node = pending.pop()
        yield node
        pending += subschemas(node)


def _members(schema: Json, keyword: str) -> list[Any]:
    members = schema.get(keyword)
    return members if isinstance(members, list) else []


def _own_case(schema: Json) -> Case:
    keywords = {keyword: value for keyword, value in schema.items() if keyword in _KEPT}
    declared = schema.get("type", list(ALL_TYPES))
    names = list(map(str, declared if isinstance(declared, list) else [declared]))
    types = frozenset(_SPELLINGS.get(name.lower(), name.lower()) for name in names)
    if not ALL_TYPES.issuperset(names):
        keywords["type"] = declared
    if not types <= ALL_TYPES:
        types = ALL_TYPES
    case = Case(types | {"integer"} if "number" in types else types, None, keywords)
    if isinstance(schema.get("enum"), list):
        case = case.and_also(Case(values=tuple(schema["enum"])))
    if "const" in schema:
        case = case.and_also(Case(values=(schema["const"],)))
    return case


def _marked(case: Case, keyword: str) -> Case:
    return replace(case, keywords=case.keywords | {keyword: True})


def _unresolved(keyword: str) -> Case:
    return _marked(Case(), keyword)


def _num_values(ours: list[Case], theirs: list[Case]) -> int:
    """How many listed values it takes to compare each of ours with each of theirs."""
    num_ours = sum(len(case.values or ()) for case in ours)
    num_theirs = sum(len(case.values or ()) for case in theirs)
    return num_ours * len(theirs) + num_theirs * len(ours)
