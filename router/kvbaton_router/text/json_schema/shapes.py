"""A set of JSON values of one type, with no alternatives left in it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from kvbaton_router.text.json_schema.rules import (
    ANYTHING,
    NOTHING,
    Count,
    Enum,
    Items,
    Limit,
    Properties,
    PropertyNames,
    Required,
    Rule,
    Scalar,
    Type,
    UniqueItems,
    Unsupported,
)

Rules = tuple[Rule, ...]  # all of them apply to one value


def distinct(rules: Iterable[Rule]) -> Rules:
    return tuple(dict.fromkeys(rule for rule in rules if rule is not ANYTHING))


@dataclass(frozen=True)
class Shape:
    """The values of one type that obey all the rules gathered here.

    A shape with a `blocker` also holds values that are not valid, because no grammar can tell them
    from the valid ones. It must not be written into a strict schema.
    """

    type: str
    values: tuple[Scalar, ...] | None = None  # None for any value of the type
    limits: tuple[Limit, ...] = ()
    least: int = 0  # items or properties
    most: int | None = None
    items: tuple[Items, ...] = ()
    unique: bool = False
    properties: tuple[Properties, ...] = ()
    required: tuple[str, ...] = ()
    name_rules: Rules = ()
    branch: tuple[int, ...] = ()  # the option that was taken at each anyOf or oneOf
    blocker: str = ""  # the keyword that could not be enforced

    @classmethod
    def of_type(cls, name: str) -> "Shape":
        finite: dict[str, tuple[Scalar, ...]] = {"null": (None,), "boolean": (True, False)}
        return cls(name, finite.get(name))

    def obeying(self, rule: Rule) -> "Shape | None":
        """Adds a rule that has no alternatives. Returns None if plainly no value is left."""
        match rule:
            case Type(names):
                return self if self.type in names else None
            case Enum():
                values = rule.of_type(self.type)
                if self.values is not None:
                    allowed = set(values)
                    values = tuple(each for each in self.values if each in allowed)
                return replace(self, values=values) if values else None
            case Limit(self.type) if rule not in self.limits:
                return replace(self, limits=(*self.limits, rule))
            case Count(self.type, least, most):
                bounds = [each for each in (self.most, most) if each is not None]
                return replace(self, least=max(self.least, least), most=min(bounds, default=None))
            case Items() if self.type == "array":
                return replace(self, items=(*self.items, rule))
            case UniqueItems() if self.type == "array":
                return replace(self, unique=True)
            case Properties() if self.type == "object":
                return replace(self, properties=(*self.properties, rule))
            case Required(names) if self.type == "object":
                return replace(self, required=tuple(dict.fromkeys([*self.required, *names])))
            case PropertyNames(inner) if self.type == "object":
                return replace(self, name_rules=distinct([*self.name_rules, inner]))
            case Unsupported(keyword, None | self.type):
                return self.blocked_by(keyword)
        return self

    def blocked_by(self, keyword: str) -> "Shape":
        return replace(self, blocker=self.blocker or keyword)

    @property
    def names(self) -> list[str]:
        """The names of the properties that it mentions, in the order in which they are written."""
        named = [name for each in self.properties for name in each.named]
        return list(dict.fromkeys([*named, *self.required]))

    @property
    def patterns(self) -> list[str]:
        return list(dict.fromkeys(pattern for each in self.properties for pattern in each.patterns))

    @property
    def is_closed(self) -> bool:
        """Whether it has no properties but those that it names."""
        return any(each.additional == NOTHING and not each.patterns for each in self.properties)

    @property
    def prefix_length(self) -> int:
        return max((len(each.prefix) for each in self.items), default=0)

    def item_rules(self, index: int) -> Rules:
        return distinct(each.rule_for(index) for each in self.items)

    def property_rules(self, name: str) -> Rules:
        return distinct(rule for each in self.properties for rule in each.rules_for(name))

    def scalar_schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": self.type}
        if self.values is not None:
            schema["enum"] = list(self.values)
        for limit in self.limits:
            if limit.keyword in schema and limit.keyword != "type":
                schema.setdefault("allOf", []).append({limit.keyword: limit.value})
            else:
                schema[limit.keyword] = limit.value
        return schema
