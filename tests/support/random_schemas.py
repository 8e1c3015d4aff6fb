"""Small random JSON schemas over a few names and values, so that their parts often overlap."""

NAMES = ["a", "b", "type"]
SCALARS = [None, True, False, 0, 1, 2, 1.5, -3, "", "a", "ab", "b", "type"]
_TYPES = ["null", "boolean", "integer", "number", "string", "array", "object", "object"]
_PATTERNS = ["^a", "b$", "^[a-z]+$", "^(?!a)", "^[[a]+$", ".*"]
_DRAFTS = [
    "http://json-schema.org/draft-04/schema#",
    "http://json-schema.org/draft-07/schema#",
    *["https://json-schema.org/draft/2020-12/schema"] * 2,
]


def random_value(choose, depth=2):
    kind = choose.random() if depth else 0
    if kind < 0.4:
        return choose.choice(SCALARS)
    if kind < 0.6:
        return [random_value(choose, depth - 1) for _ in range(choose.randrange(4))]
    names = choose.sample([*NAMES, "z"], choose.randrange(4))
    return {name: random_value(choose, depth - 1) for name in names}


def random_schema(choose):
    """Its definition refers to the root only from within a property, so validation ends."""
    draft = choose.choice(_DRAFTS)
    definition = _subschema(choose, draft, 1, refers=False)
    definition["properties"] = {"b": {"$ref": "#"}}
    return {"$schema": draft, "definitions": {"d": definition}} | _subschema(choose, draft, 3)


def _subschema(choose, draft, depth, refers=True):
    def inner():
        return _subschema(choose, draft, depth - 1, refers)

    def several():
        return [inner() for _ in range(choose.randint(1, 3))]

    def names():
        return choose.sample(NAMES, choose.randint(1, 2))

    def counted(*keywords):
        return lambda: {choose.choice(keywords): choose.randrange(3)}

    flat = [
        lambda: {"type": choose.choice(_TYPES)},
        lambda: {"type": choose.sample(_TYPES[:-1], 2)},
        lambda: {"enum": choose.sample(SCALARS, 3)},
        lambda: {"const": random_value(choose, 1)},
        lambda: {"required": names()},
        lambda: {"pattern": choose.choice(_PATTERNS)},
        lambda: {"format": choose.choice(["date", "int32"])},
        lambda: {"uniqueItems": True, "items": {"enum": choose.sample(SCALARS, 3)}},
        lambda: {"additionalProperties": False},
        lambda: {"multipleOf": 2},
        lambda: {choose.choice(["dependencies", "dependentRequired"]): {"a": names()}},
        counted("minimum", "maximum", "minLength", "maxLength"),
        counted("minItems", "maxItems", "minProperties", "maxProperties"),
        *([lambda: {"$ref": "#/definitions/d"}] if refers else []),
    ]
    nested = [
        *[lambda: {"properties": {name: inner() for name in names()}}] * 3,
        *[lambda: {choose.choice(["oneOf", "oneOf", "anyOf", "allOf"]): several()}] * 4,
        lambda: {"not": inner()},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
        lambda: {choose.choice(["items", "contains", "propertyNames"]): inner()},
        lambda: {choose.choice(["additionalProperties", "unevaluatedProperties"]): inner()},
        lambda: {"patternProperties": {choose.choice(_PATTERNS): inner()}},
        lambda: {choose.choice(["dependencies", "dependentSchemas"]): {"b": inner()}},
        lambda: {"prefixItems" if "2020" in draft else "allOf": several()},
    ]
    schema = {}
    for _ in range(choose.randint(1, 3)):
        schema |= choose.choice(nested if depth and choose.random() < 0.55 else flat)()
    return schema
