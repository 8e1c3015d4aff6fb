"""What a schema demands of a value, in a few kinds of rule that no longer depend on its draft.

As in JSON Schema, a rule about one type holds for every value of another type. A rule that holds
other rules is compared by identity, since references make cycles.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kvbaton_router.text.json_schema.probe import matches

TYPES = ("null", "boolean", "number", "string", "array", "object")  # an integer is a number
Scalar = None | bool | int | float | str


class Unenforceable(ValueError):
    """No grammar can hold a reply to the schema. The message is for the client."""


def type_of(value: Any) -> str:
    if value is None:
        return "null"
    names = {bool: "boolean", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "number")


class Rule:
    """A condition that a JSON value obeys or breaks."""


@dataclass(frozen=True)
class Type(Rule):
    names: frozenset[str]


@dataclass(frozen=True, eq=False)
class Enum(Rule):
    values: tuple[Scalar, ...]

    def of_type(self, name: str) -> tuple[Scalar, ...]:
        return tuple(value for value in self.values if type_of(value) == name)


@dataclass(frozen=True)
class Limit(Rule):
    """A keyword about strings or numbers that llguidance enforces, or the type `integer`."""

    type: str
    keyword: str
    value: str | float


@dataclass(frozen=True)
class Count(Rule):
    """How many items an array has, or how many properties an object has."""

    type: str
    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Required(Rule):
    names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class AllOf(Rule):
    rules: tuple[Rule, ...]


ANYTHING = AllOf(())
NOTHING = Type(frozenset())


@dataclass(frozen=True, eq=False)
class Properties(Rule):
    """The keywords `properties`, `patternProperties` and `additionalProperties`."""

    named: Mapping[str, Rule]
    patterns: Mapping[str, Rule] = field(default_factory=dict)
    additional: Rule = ANYTHING

    def rules_for(self, name: str) -> list[Rule]:
        rules = [self.named[name]] if name in self.named else []
        rules += [rule for pattern, rule in self.patterns.items() if matches(pattern, name)]
        return rules or [self.additional]


@dataclass(frozen=True)
class PropertyNames(Rule):
    rule: Rule


@dataclass(frozen=True, eq=False)
class Items(Rule):
    """The keywords `prefixItems` and `items`."""

    prefix: tuple[Rule, ...]
    rest: Rule = ANYTHING

    def rule_for(self, index: int) -> Rule:
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(frozen=True)
class UniqueItems(Rule):
    pass


@dataclass(frozen=True, eq=False)
class AnyOf(Rule):
    options: tuple[Rule, ...]
    keyword: str  # in the client's schema


@dataclass(frozen=True, eq=False)
class OneOf(Rule):
    """A value obeys one of the options, and breaks the rivals at every other index.

    The rivals are the same subschemas, as they are read under a negation.
    """

    options: tuple[Rule, ...]
    rivals: tuple[Rule, ...]


@dataclass(frozen=True)
class Not(Rule):
    rule: Rule
    keyword: str  # in the client's schema


@dataclass(frozen=True, eq=False)
class Reference(Rule):
    """A `$ref`. Its target is read only when it is needed, since it may hold this rule."""

    read: Callable[[], Rule]

    @cached_property
    def target(self) -> Rule:
        return self.read()


@dataclass(frozen=True)
class Unsupported(Rule):
    """A demand that no grammar can be made to hold, on values of one type or of all."""

    keyword: str
    type: str | None = None


def all_of(*rules: Rule) -> Rule:
    binding = tuple(rule for rule in rules if rule is not ANYTHING)
    if not binding:
        return ANYTHING
    return binding[0] if len(binding) == 1 else AllOf(binding)


def only(*types: str) -> Type:
    return Type(frozenset(types))


def all_but(*types: str) -> Type:
    return Type(frozenset(TYPES).difference(types))
