"""What a JSON schema's grammar allows once the trial process has had its way with it."""

import json
import random

import jsonschema
import numpy as np
import pytest

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.grammar.compiler import Compiler
from kvbaton_router.text import grammars
from kvbaton_router.text.trial import Job, Verdict, judge
from tests.support.hard_schemas import ENDLESS, TOO_DEEP
from tests.support.random_schemas import random_schema, random_value

pytestmark = pytest.mark.filterwarnings("ignore:Possible (nested )?set:FutureWarning")

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
TEXT, NUMBER, OBJECT = ({"type": name} for name in ("string", "integer", "object"))
THREE = OBJECT | {"properties": {"a": NUMBER, "b": NUMBER, "c": NUMBER}}


@pytest.fixture(scope="module")
def compiler(tiny):
    return Compiler(Checkpoint(tiny))


def verdict_on(compiler, schema, *, loose=False):
    grammar = f"start: {grammars.json_value(schema, loose=loose)}"
    if not judge(compiler, Job(grammar, "none")).fault:
        return Verdict(rewritten=grammar)
    return judge(compiler, Job(grammar, "rewrite"))


def allowed(compiler, verdict, values):
    assert verdict.fault == ""
    start, found = compiler.compile(verdict.rewritten), []
    for value in values:
        matcher, tokens = start.deep_copy(), compiler.tokenizer.tokenize_str(json.dumps(value))
        if matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting():
            found.append(value)
    return found


def walk(compiler, verdict, choose):
    """A list of the value that a random walk writes, or an empty one if it goes on too long."""
    matcher, tokenizer, output = compiler.matcher(verdict.rewritten), compiler.tokenizer, []
    closing = tokenizer.tokenize_str('"') + tokenizer.tokenize_str("}")
    for _ in range(100):
        if matcher.is_accepting() and (matcher.is_stopped() or choose.random() < 0.5):
            return [json.loads(tokenizer.decode_bytes(output))]
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        mask[tokenizer.eos_token] = 0
        if not (options := np.flatnonzero(mask).tolist()):
            break
        output.append(choose.choice(options + [each for each in closing if mask[each]] * 30))
        matcher.consume_token(output[-1])
    return []


def test_random_schemas_allow_only_valid_values_and_loose_ones_are_never_refused(compiler):
    accepted = checked = 0
    for seed in range(100):
        choose = random.Random(seed)
        schema = random_schema(choose)
        assert verdict_on(compiler, schema, loose=True).fault == "", schema
        if (verdict := verdict_on(compiler, schema)).fault:
            continue
        values = allowed(compiler, verdict, [random_value(choose) for _ in range(40)])
        values += walk(compiler, verdict, choose) + walk(compiler, verdict, choose)
        validator = jsonschema.validators.validator_for(schema)(schema)
        assert [each for each in values if not validator.is_valid(each)] == [], schema
        accepted, checked = accepted + 1, checked + len(values)
    assert accepted > 60
    assert checked > 600


def tagged(tag):
    return OBJECT | {"properties": {"kind": {"const": tag}}, "required": ["kind"]}


# Each schema, values that it must allow, and values that it must not.
CASES = {
    "a record of zod": (
        OBJECT | {"propertyNames": TEXT, "additionalProperties": NUMBER},
        [{}, {"x": 1, "y": 2}],
        [{"x": "1"}],
    ),
    "names from an enum": (
        OBJECT | {"propertyNames": {"enum": ["x", "y"]}, "additionalProperties": NUMBER},
        [{"y": 1}, {"x": 1, "y": 2}],
        [{"z": 1}, {"x": "1"}],
    ),
    "names by a pattern": (
        OBJECT | {"propertyNames": {"pattern": "^x"}, "properties": {"xa": NUMBER, "b": {}}},
        [{"xa": 1, "xb": "1"}],
        [{"b": 1}, {"y": 1}, {"xa": "1"}],
    ),
    "names by length": (OBJECT | {"propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    "keywords that constrain nothing": (
        {"type": "array", "uniqueItems": False, "not": False, "if": {"minItems": 1}}
        | {"dependencies": {}, "minContains": 2, "unevaluatedItems": True, "maxItems": None},
        [[], [1, 1]],
        [1],
    ),
    "keywords of other types": (
        TEXT | {"uniqueItems": True, "contains": False, "propertyNames": False, "required": True},
        ["a"],
        [[]],
    ),
    "an unknown format": (TEXT | {"format": "path", "maxLength": 2}, ["a"], ["abc"]),
    "a known format beside an unknown one": (
        {"prefixItems": [TEXT | {"format": "date"}, TEXT | {"format": "path"}]},
        [["2026-01-31", "a"]],
        [["a"]],
    ),
    "a union with a discriminator": (
        {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}]}
        | {"$defs": {"a": tagged("a"), "b": tagged("b")}},
        [{"kind": "a"}, {"kind": "b", "more": 1}],
        [{}, {"kind": "c"}],
    ),
    "a union that overlaps": (
        THREE | {"oneOf": [{"required": ["a"]}, {"required": ["b", "c"]}]},
        [{"a": 1}, {"a": 1, "b": 1}, {"a": 1, "c": 1}, {"b": 1, "c": 1}],
        [{}, {"b": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
    "ranges that overlap": (
        {"oneOf": [NUMBER | {"maximum": 5}, NUMBER | {"minimum": 3}]},
        [2, 6],
        [3, 5],
    ),
    "two kinds of list": (
        {"type": "array", "oneOf": [{"items": TEXT}, {"items": NUMBER}]},
        [["a", "b"], [1, 2]],
        [[], [1, "a"]],
    ),
    "many titled constants": (
        {"oneOf": [{"const": i, "title": str(i)} for i in range(500)], "not": {"const": 7}},
        [0, 499],
        [7, 500],
    ),
    "dependencies": (
        DRAFT_7 | THREE | {"dependencies": {"a": ["b"], "c": {"required": ["a"]}}},
        [{}, {"b": 1}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "c": 1}],
        [{"a": 1}, {"b": 1, "c": 1}],
    ),
    "a chain of conditions": (
        OBJECT
        | {"properties": {"kind": {"enum": list(range(30))}}, "required": ["kind"]}
        | {"allOf": [{"if": tagged(i), "then": {"required": [f"p{i}"]}} for i in range(29)]},
        [{"kind": 3, "p3": 1}, {"kind": 28, "p28": 1}, {"kind": 29}],
        [{"kind": 3}, {"kind": 3, "p4": 1}],
    ),
    "any text but some": (
        TEXT | {"not": {"enum": ["ab", "a.c", ""]}},
        ["a", "abc", "a.", "axc", "\n"],
        ["ab", "a.c", ""],
    ),
    "unique items from an enum": (
        {"type": "array", "items": {"enum": ["x", 1, True]}, "uniqueItems": True, "minItems": 1},
        [["x"], [True, 1, "x"]],
        [[], ["x", "x"], [1, "x", 1]],
    ),
    "unique items from a range": (
        {"type": "array", "items": NUMBER | {"minimum": 1, "maximum": 9}, "uniqueItems": True},
        [[], [1, 5, 9], list(range(1, 10))],
        [[1, 1], [0]],
    ),
    "one item is unique": ({"uniqueItems": True, "maxItems": 1}, [["a"]], [["a", "b"]]),
    "contains": ({"type": "array", "contains": NUMBER}, [[1], [1, "a"]], [[], ["a"]]),
    "a count of optional properties": (
        THREE | {"minProperties": 1, "maxProperties": 2},
        [{"c": 1}, {"a": 1, "c": 1}, {"z": 1}, {"a": 1, "z": 1}],
        [{}, {"a": 1, "b": 1, "c": 1}, {"a": 1, "y": 1, "z": 1}],
    ),
    "a recursive reference with siblings": (
        OBJECT | {"properties": {"n": NUMBER, "next": {"$ref": "#", "required": ["n"]}}},
        [{}, {"next": {"n": 1, "next": {"n": 2}}}],
        [{"next": {}}, {"next": {"n": 1, "next": {}}}],
    ),
    "references by id, anchor and escaped pointer": (
        {"$id": "https://example.com/root", "not": False}
        | {"prefixItems": [{"$ref": "inner"}, {"$ref": "#x"}, {"$ref": "#/$defs/a~1b%20c"}]}
        | {
            "$defs": {
                "inner": {"$id": "inner", "$ref": "#/$defs/one", "$defs": {"one": {"const": 1}}},
                "one": {"$anchor": "x", "const": 2},
                "a/b c": {"const": 3},
            }
        },
        [[1, 2, 3]],
        [[2], [1, 1], [1, 2, 2]],
    ),
    "names and values that look like keywords": (
        OBJECT
        | {"properties": {"not": TEXT, "format": {"const": {"oneOf": [], "$ref": "x"}}}}
        | {"required": ["not", "format"], "default": {"not": {}}, "propertyNames": TEXT},
        [{"not": "a", "format": {"oneOf": [], "$ref": "x"}}],
        [{"not": 1, "format": {"oneOf": [], "$ref": "x"}}, {"not": "a", "format": {}}],
    ),
    "a huge bound": ({"type": "number", "minimum": 0, "maximum": 1.7e308}, [0, 10**12], [-1]),
    "a bracket within a class": (TEXT | {"pattern": "^[[a]+$"}, ["[a"], ["b"]),
    "signs that Rust takes for set operations": (
        TEXT | {"pattern": "^[^a&&b]$"},
        ["c"],
        ["a", "&"],
    ),
    "an exclusive bound apart from its number": (
        DRAFT_4 | {"minimum": 1, "enum": [1, 2], "exclusiveMinimum": True},
        [2],
        [1],
    ),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES.values(), ids=CASES)
def test_a_rewritten_schema_keeps_its_valid_values(compiler, schema, valid, invalid):
    assert allowed(compiler, verdict_on(compiler, schema), valid + invalid) == valid


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "items": TEXT, "uniqueItems": True}),
        ("pattern", TEXT | {"pattern": r"\bcat\b"}),
        ("oneOf", {"oneOf": [TEXT | {"pattern": "a"}, TEXT | {"pattern": "b"}, NUMBER]}),
        ("not", TEXT | {"not": {"pattern": "a"}}),
        ("minProperties", OBJECT | {"minProperties": 2}),
        ("patternProperties", {"patternProperties": {"a": TEXT, "b": NUMBER}}),
        ("$ref", {"$ref": "other.json"}),
        ("type", {"type": "text"}),
        ("dependencies", {"dependencies": {f"a{i}": [f"b{i}"] for i in range(40)}}),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named_even_where_it_is_optional(
    compiler, keyword, schema
):
    around = OBJECT | {"properties": {"n": NUMBER, "odd": schema}, "required": ["n"]}
    assert f'"{keyword}"' in verdict_on(compiler, around).fault
    loose = verdict_on(compiler, around, loose=True)
    assert allowed(compiler, loose, [{"n": 1}, {"n": "1"}, {}]) == [{"n": 1}]


@pytest.mark.parametrize(
    ("odd", "valid", "invalid"),
    [
        (TEXT | {"pattern": r"\bcat\b", "maxLength": 3}, "cat", "a cat"),
        (TEXT | {"pattern": r"(a)\1"}, "aa", 1),
        (OBJECT | {"properties": {"const": TEXT | {"pattern": "(?!a)"}}}, {"const": "b"}, []),
        (OBJECT | {"properties": {"a": NUMBER}, "required": None}, {}, {"a": "1"}),
        (OBJECT | {"properties": {"a": "string"}, "required": "a"}, {"a": "1"}, 1),
        (TEXT | {"enum": []}, "a", 1),
        (NUMBER | {"minimum": "1", "maximum": 3}, 3, 4),
        (NUMBER | {"minimum": 5, "maximum": 1}, 3, "a"),
    ],
)
def test_a_loose_schema_loses_only_what_cannot_be_enforced(compiler, odd, valid, invalid):
    schema = OBJECT | {"properties": {"odd": odd}, "required": ["odd"]}
    verdict = verdict_on(compiler, schema, loose=True)
    assert allowed(compiler, verdict, [{"odd": valid}, {"odd": invalid}, {}]) == [{"odd": valid}]


def test_no_value_of_any_keyword_gets_a_loose_schema_refused(compiler):
    odd_values = [None, True, -1, 1.5, 10**30, "(", [], [[None]], {"(": [1]}, {"a": None}]
    keywords = """$schema $id $ref $defs type enum const allOf oneOf not if properties required
        patternProperties additionalProperties propertyNames dependencies minProperties items
        prefixItems contains minItems uniqueItems pattern format maxLength maximum multipleOf"""
    for keyword in keywords.split():
        for value in odd_values:
            schema = {keyword: value, "then": False}
            assert verdict_on(compiler, schema, loose=True).fault == "", schema


@pytest.mark.parametrize("schema", [ENDLESS, TOO_DEEP], ids=["endless", "too deep"])
def test_a_loose_schema_that_is_too_complex_keeps_its_outline(compiler, schema):
    grammar = f"start: {grammars.json_value(OBJECT | schema, loose=True)}"
    assert allowed(compiler, judge(compiler, Job(grammar, "outline")), [{}, []]) == [{}]
