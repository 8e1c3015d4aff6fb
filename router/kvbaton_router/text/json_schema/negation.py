"""The ways in which a value can break a rule, each as a rule that it then obeys."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from kvbaton_router.text.json_schema.probe import probe
from kvbaton_router.text.json_schema.rules import (
    ANYTHING,
    NOTHING,
    AllOf,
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
    Type,
    UniqueItems,
    Unsupported,
    all_of,
)
from kvbaton_router.text.json_schema.shapes import Rules, Shape, distinct

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}


class Negation:
    """Lists the ways in which the values of one shape can break a rule.

    Together they cover every value that breaks it. A way that cannot be put as a rule is listed as
    `Unsupported`.
    """

    def __init__(self, shape: Shape, keyword: str, is_satisfiable: Callable[[Rules], bool]) -> None:
        self._shape = shape
        self._keyword = keyword
        self._is_satisfiable = is_satisfiable
        self._unsupported = Unsupported(keyword)

    def ways_to_break(self, rule: Rule) -> Iterator[Rule]:
        own_type = self._shape.type
        match rule:
            case Reference():
                yield from self.ways_to_break(rule.target)
            case AllOf(rules):
                for each in rules:
                    yield from self.ways_to_break(each)
            case AnyOf(options):
                yield all_of(*map(self._not, options))
            case OneOf(options, rivals):
                yield all_of(*map(self._not, options))
                yield from itertools.starmap(all_of, itertools.combinations(rivals, 2))
            case Not(inner):
                yield inner
            case Type(names) if own_type not in names:
                yield ANYTHING
            case Enum():
                yield from self._other_values(rule)
            case Limit() if rule.type == own_type:
                yield from self._beyond_limit(rule)
            case Count(_, least, most) if rule.type == own_type:
                if least:
                    yield Count(own_type, most=least - 1)
                if most is not None:
                    yield Count(own_type, least=most + 1)
            case Required(names) if own_type == "object":
                yield from (Properties({name: NOTHING}) for name in names)
            case Properties() if own_type == "object":
                yield from self._bad_property(rule)
            case Items() if own_type == "array":
                yield from self._bad_item(rule)
            case PropertyNames() if own_type == "object":
                yield self._unsupported
            case UniqueItems() if own_type == "array":
                yield all_of(Count("array", least=2), self._unsupported)
            case Unsupported() if rule.type in (None, own_type):
                yield rule

    def _not(self, rule: Rule) -> Rule:
        return Not(rule, self._keyword)

    def _other_values(self, rule: Enum) -> Iterator[Rule]:
        shape = self._shape
        listed = set(rule.of_type(shape.type))
        if not listed:
            yield ANYTHING
        elif shape.values is not None:
            yield Enum(tuple(each for each in shape.values if each not in listed))
        elif shape.type == "string":
            yield Limit("string", "pattern", _any_text_but(sorted(map(str, listed))))
        else:
            numbers = sorted(each for each in listed if isinstance(each, int | float))
            above = [Limit("number", "exclusiveMinimum", each) for each in numbers]
            below = [Limit("number", "exclusiveMaximum", each) for each in numbers]
            # The gaps below the first number, between each two, and above the last.
            yield from map(all_of, [ANYTHING, *above], [*below, ANYTHING])

    def _beyond_limit(self, limit: Limit) -> Iterator[Rule]:
        if limit.keyword in _OPPOSITE_BOUNDS:
            yield Limit("number", _OPPOSITE_BOUNDS[limit.keyword], limit.value)
        elif limit.keyword == "maxLength":
            yield Limit("string", "minLength", int(limit.value) + 1)
        elif limit.keyword == "minLength":
            if limit.value:
                yield Limit("string", "maxLength", int(limit.value) - 1)
        elif (values := self._shape.values) is not None:
            schema = {limit.keyword: limit.value}
            breaking = [each for each in values if probe(schema | {"const": each}) == "empty"]
            yield Enum(tuple(breaking))
        elif limit not in self._shape.limits:
            yield self._unsupported

    def _bad_property(self, rule: Properties) -> Iterator[Rule]:
        shape = self._shape
        binds_others = rule.patterns or rule.additional is not ANYTHING
        names = [*shape.names, *rule.named] if binds_others else list(rule.named)
        for name in dict.fromkeys(names):
            for inner in distinct(rule.rules_for(name)):
                yield all_of(Required((name,)), Properties({name: self._not(inner)}))
        if binds_others and not shape.is_closed:
            others = distinct([each.additional for each in shape.properties if not each.patterns])
            inners = distinct([*rule.patterns.values(), rule.additional])
            if any(self._is_satisfiable((*others, self._not(inner))) for inner in inners):
                yield self._unsupported

    def _bad_item(self, rule: Items) -> Iterator[Rule]:
        # From this index on, all items have the same rules.
        tail = max(len(rule.prefix), self._shape.prefix_length)
        for index in range(tail + 1):
            if (inner := rule.rule_for(index)) is not ANYTHING:
                prefix = (*[ANYTHING] * index, self._not(inner))
                yield all_of(Count("array", least=index + 1), Items(prefix))
        if self._is_satisfiable((*self._shape.item_rules(tail), self._not(rule.rest))):
            yield all_of(Count("array", least=tail + 2), self._unsupported)


def _any_text_but(words: Sequence[str]) -> str:
    """Returns a regex for the texts that end within a word, or leave all words at a character."""
    following: dict[str, set[str]] = {}
    for word in words:
        for length in range(len(word) + 1):
            following.setdefault(word[:length], set()).update(word[length : length + 1])
    excluded = set(words)
    options = []
    for prefix, characters in following.items():
        other = f"[^{_escaped(''.join(sorted(characters)))}]" if characters else "."
        optional = "" if prefix in excluded else "?"
        options.append(f"{_escaped(prefix)}(?:{other}.*){optional}")
    return f"^(?s:{'|'.join(options)})$"


def _escaped(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)
