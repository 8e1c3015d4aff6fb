"""Splits the values that obey some rules into shapes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from kvbaton_router.text.json_schema.negation import Negation
from kvbaton_router.text.json_schema.probe import probe
from kvbaton_router.text.json_schema.rules import (
    NOTHING,
    TYPES,
    AllOf,
    AnyOf,
    Enum,
    Not,
    OneOf,
    Reference,
    Rule,
    Unenforceable,
)
from kvbaton_router.text.json_schema.shapes import Rules, Shape

# Counted, so that whether a schema is accepted does not depend on the machine.
_MAX_RESTRICTIONS = 100_000
_MAX_SHAPES = 1024  # of one value
_MAX_SHAPES_OF_OPTION = 16  # that are kept when one option of a oneOf is told from the others


class Solver:
    """Finds the shapes of each set of rules once.

    Every valid value lies in one of the shapes, or shares its type and branch with a shape that
    has no blocker. So no shapes means no valid value, which is how two subschemas are proved to
    exclude each other. Raises Unenforceable when the alternatives are too many.
    """

    def __init__(self) -> None:
        self._solved: dict[Rules, list[Shape] | None] = {}  # None while it is being solved
        self._names: dict[str, Enum] = {}
        self._num_restrictions = 0
        self._keyword_to_blame = "anyOf"  # if the alternatives are too many

    def shapes(self, rules: Rules) -> list[Shape]:
        shapes = self._solve(rules)
        assert shapes is not None
        return shapes

    def is_satisfiable(self, rules: Rules) -> bool:
        """Answers yes when in doubt, such as within a recursive schema."""
        return self._solve(rules) != []

    def name_rules(self, shape: Shape, name: str) -> Rules:
        """Returns rules that are satisfiable if the shape's `propertyNames` allow the name."""
        return (self._names.setdefault(name, Enum((name,))), *shape.name_rules)

    def _solve(self, rules: Rules) -> list[Shape] | None:
        if rules not in self._solved:
            self._solved[rules] = None
            found = [each for name in TYPES for each in self._restrict(Shape.of_type(name), rules)]
            shapes = [self._with_inner_blocker(each) for each in found]
            self._solved[rules] = _without_needless_blockers(shapes)
        return self._solved[rules]

    def _restrict(self, shape: Shape, rules: Iterable[Rule]) -> list[Shape]:
        """The values of the shape that also obey the rules."""
        self._num_restrictions += 1
        if self._num_restrictions > _MAX_RESTRICTIONS:
            raise self._too_many()
        choices: list[AnyOf | OneOf | Not] = []  # the rules that have alternatives
        for rule in _flatten(rules):
            if isinstance(rule, AnyOf | OneOf | Not):
                choices.append(rule)
            elif narrower := shape.obeying(rule):
                shape = narrower
            else:
                return []
        shapes = [shape] if self._may_have_values(shape) else []
        # Negations come last: the more is known of a value, the fewer ways it has to break a rule.
        for choice in sorted(choices, key=lambda each: isinstance(each, Not)):
            shapes = [narrower for each in shapes for narrower in self._choose(each, choice)]
            if len(shapes) > _MAX_SHAPES:
                raise self._too_many()
        return shapes

    def _too_many(self) -> Unenforceable:
        return Unenforceable(
            f'the keyword "{self._keyword_to_blame}" leads to too many alternatives'
        )

    def _choose(self, shape: Shape, choice: AnyOf | OneOf | Not) -> list[Shape]:
        keyword = "oneOf" if isinstance(choice, OneOf) else choice.keyword
        if keyword not in ("anyOf", "enum"):
            self._keyword_to_blame = keyword
        if isinstance(choice, Not):
            return self._exclude(shape, choice)
        shapes = []
        for index, option in enumerate(choice.options):
            for each in self._restrict(replace(shape, branch=(*shape.branch, index)), [option]):
                if isinstance(choice, OneOf):
                    rivals = choice.rivals[:index] + choice.rivals[index + 1 :]
                    shapes += self._exclude_rivals(each, rivals)
                else:
                    shapes.append(each)
        return shapes

    def _exclude(self, shape: Shape, negation: Not) -> list[Shape]:
        if not self._restrict(shape, [negation.rule]):
            return [shape]
        ways = Negation(shape, negation.keyword, self.is_satisfiable).ways_to_break(negation.rule)
        shapes = (each for way in ways for each in self._restrict(shape, [way]))
        return [replace(each, branch=shape.branch) for each in shapes]

    def _exclude_rivals(self, option: Shape, rivals: Rules) -> list[Shape]:
        """The ways to break each rival multiply, so only the most natural ones are kept."""
        shapes = [option]
        left_out = False
        known = set(option.names)
        for rival in rivals:
            found = [each for shape in shapes for each in self._exclude(shape, Not(rival, "oneOf"))]
            if len(found) > 1:
                sound = [each for each in found if not self._with_inner_blocker(each).blocker]
                natural = [each for each in sound if known.issuperset(each.required)]
                shapes = (natural or sound)[:_MAX_SHAPES_OF_OPTION]
                if len(shapes) < len(found):
                    left_out = True
            else:
                shapes = found
        if left_out:  # this shape stands for them
            shapes.append(self._with_inner_blocker(option).blocked_by("oneOf"))
        return shapes

    def _may_have_values(self, shape: Shape) -> bool:
        if shape.limits:
            return probe(shape.scalar_schema()) != "empty"
        if shape.most is not None and max(shape.least, len(shape.required)) > shape.most:
            return False
        if shape.least and shape.is_closed:
            possible = [n for n in shape.names if self.is_satisfiable(shape.property_rules(n))]
            if len(possible) < shape.least:
                return False
        return all(map(self.is_satisfiable, self._required_parts(shape)))

    def _with_inner_blocker(self, shape: Shape) -> Shape:
        """Blocks the shape if its limits, or a part that it must have, cannot be enforced."""
        if shape.limits and probe(shape.scalar_schema()) == "unsupported":
            keywords = [limit.keyword for limit in shape.limits]
            return shape.blocked_by("pattern" if "pattern" in keywords else keywords[-1])
        for rules in self._required_parts(shape):
            for inner in self._solve(rules) or []:
                if inner.blocker:
                    return shape.blocked_by(inner.blocker)
        return shape

    def _required_parts(self, shape: Shape) -> Iterator[Rules]:
        if shape.type == "array":
            yield from map(shape.item_rules, range(min(shape.least, shape.prefix_length + 1)))
        for name in shape.required:
            yield shape.property_rules(name)
            if shape.name_rules:
                yield self.name_rules(shape, name)


def _without_needless_blockers(shapes: list[Shape]) -> list[Shape]:
    """Drops a blocked shape if another one can be written for the same type and branch."""
    writable = {(each.type, each.branch) for each in shapes if not each.blocker}
    return [each for each in shapes if not each.blocker or (each.type, each.branch) not in writable]


def _flatten(rules: Iterable[Rule], within: Rules = ()) -> Iterator[Rule]:
    """Unpacks each AllOf and Reference. `within` has the references that led here."""
    for rule in rules:
        if isinstance(rule, AllOf):
            yield from _flatten(rule.rules, within)
        elif not isinstance(rule, Reference):
            yield rule
        elif rule in within:  # it is defined as itself
            yield NOTHING
        else:
            yield from _flatten([rule.target], (*within, rule))
