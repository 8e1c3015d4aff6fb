"""In each format of FAMILIES, whatever a grammar allows parses as what the client asked for."""

import json
import random

import jsonschema
import pytest

from kvbaton_router.api.errors import ApiError
from tests.router.rig import CHAT, spec_of
from tests.support.random_schemas import random_schema
from tests.support.replies import allows, checked_grammar, encode, parse_tokens, random_replies
from tests.support.templates import HELLO, JSON_FORMAT, SCHEMA, TOOLS
from tests.support.tool_formats import DSML, FAMILIES

CHECKER = jsonschema.Draft202012Validator.FORMAT_CHECKER
ONE_CALL = {"parallel_tool_calls": False}
SEEDS = 80
TAGGED = ["qwen3_coder", "glm47", "minimax_m2", "deepseek_v32"]
ENDS = ["\n</parameter>", "</parameter>", "</arg_value>", "<function=", '"', "}", "]", "\n"]
HOPES = [*ENDS, "null", "5", "true", "{", "[", " ", "b/", "@"]
DSML_TAGS = [f"</{DSML}parameter>", f"<{DSML}function_calls>"]


pytestmark = pytest.mark.filterwarnings("ignore:Possible (nested )?set:FutureWarning")


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    return {
        (name, markers): family.served(tiny, tmp_path_factory.mktemp("family"), markers)
        for name, family in FAMILIES.items()
        for markers in ("special", "added")
    } | {
        (name, "text"): FAMILIES[name].served(tiny, tmp_path_factory.mktemp("family"), "text")
        for name in ("glm47", "kimi_k2", "nemotron_json")
    }


def own_tags(model):
    """Those that are not tokens, and that a walk would therefore never write by chance."""
    return DSML_TAGS if DSML in model.tokenizer.added_ids else []


@pytest.fixture(
    params=[
        *((name, "special") for name in FAMILIES if name != "nemotron_json"),
        ("mistral", "added"),
        ("glm47", "text"),
        ("kimi_k2", "text"),
        ("nemotron_json", "text"),
        ("deepseek_v32", "added"),
    ],
    ids="-".join,
)
def walk(request, models):
    model = models[request.param]
    hopes = [*FAMILIES[request.param[0]].tokens, *ENDS, *own_tags(model)]

    def replies(count=12, **fields):
        spec = spec_of(CHAT, model, messages=HELLO, **fields)
        found = list(random_replies(model, spec, hopes, count))
        for name, arguments in (call for reply in found for call in reply.decoded_calls()):
            jsonschema.validate(arguments, {"weather": SCHEMA, "now": {"const": {}}}[name])
        return found

    replies.family = request.param[0]
    return replies


def strict(parameters, is_strict=True):
    function = {"name": "f", "parameters": parameters, "strict": is_strict}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


def names(replies):
    return {tuple(name for name, _ in reply.calls) for reply in replies}


STRICT_TOOLS = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]


def test_a_required_call_is_always_made(walk):
    replies = walk(20, tools=STRICT_TOOLS, tool_choice="required")
    assert {reply.content for reply in replies} == {""}
    assert {name for each in names(replies) for name in each} == {"weather", "now"}
    assert () not in names(replies)
    assert (max(map(len, names(replies))) > 1) == (walk.family != "openai")
    assert any(reply.reasoning for reply in replies)


def test_a_named_tool_is_called_once(walk):
    assert names(walk(tools=TOOLS, tool_choice=TOOLS[0])) == {("weather",)}


def test_a_strict_tool_may_be_called_but_only_rightly(walk):
    replies = walk(40, tools=STRICT_TOOLS[:1], parallel_tool_calls=False)
    assert names(replies) == {(), ("weather",)}
    assert any(reply.content for reply in replies)


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["alone", "or calls"])
def test_a_structured_answer_follows_the_reasoning(walk, tools):
    replies = walk(30, tools=tools, response_format=JSON_FORMAT)
    assert {bool(reply.calls) for reply in replies} == {False, bool(tools)}
    assert any(reply.reasoning and reply.content for reply in replies)
    for reply in replies:
        assert bool(reply.calls) != bool(reply.content)
        if reply.content:
            jsonschema.validate(json.loads(reply.content), SCHEMA)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_structured_answer_may_spell_any_marker(models, name):
    model, text = models[name, "special"], "a" + "".join(FAMILIES[name].tokens)
    spec = spec_of(CHAT, model, messages=HELLO, tools=TOOLS, guided_choice=[text])
    replies = random_replies(model, spec, FAMILIES[name].tokens, 12)
    assert {reply.content for reply in replies} == {"", text}


FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"]
# Each schema, with values that its grammar must allow.
ARGUMENTS = [
    ({"type": "string"}, ["", "5", "null", '"a"', "\na\n", "<b></function>"]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["éé", "a\nb"]),
    ({"type": "string", "pattern": r"^\d+$|^x[|]", "maxLength": 4}, ["12", "x|y"]),
    ({"type": "string", "maxLength": 5000}, ["<a></b></paramete</arg_valu" * 9]),
    ({"type": "string", "pattern": "b/"}, ["ab/c"]),
    ({"type": ["string", "null"]}, [None, "nullable", "{"]),
    ({"type": ["string", "number", "boolean"]}, [1.5, 2, False, "5 apples"]),
    ({"enum": ["None", "1", 2, None, "north"]}, ["None", "1", 2, None, "north"]),
    ({"anyOf": [{"type": "string"}, {"const": True}]}, [True, "false"]),
    ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}, [10, "a"]),
    ({"oneOf": [{"type": "string"}, {"$ref": "#/$defs/list"}]}, [["</parameter>"], "a"]),
    ({"allOf": [{"$ref": "#/$defs/text"}, {"maxLength": 1}]}, ["1"]),
    ({"$ref": "#/$defs/list"}, [[], ["</arg_value>"]]),
    ({"type": "array", "items": {"$ref": "#"}, "maxItems": 1}, [[{"x": []}]]),
    ({"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}, [[2, 1]]),
    ({"type": "integer", "maximum": 3}, [-3]),
    ({}, [1, "a", {"b": None}, "{a"]),
    ({"type": "string", "format": "date-time"}, ["2024-02-29T23:59:01.5+01:00"]),
    ({"type": "string", "format": "uri"}, ["https://example.com:8080/a/b?c=%20#d", "urn:a:b"]),
    *(({"type": "string", "format": each}, []) for each in FORMATS),
]
DEFINITIONS = {"text": {"type": "string"}, "list": {"type": "array", "items": {"type": "string"}}}


def written(name, key, value):
    text = value if isinstance(value, str) else json.dumps(value)
    family = FAMILIES[name]
    call = family.call.replace("weather", "f").replace("city", key).replace("Oslo", text)
    if not isinstance(value, str):
        call = call.replace('string="true"', 'string="false"')
    return family.thought % "Hm" + call


@pytest.mark.parametrize("name", TAGGED)
def test_a_tagged_argument_fits_its_schema_and_can_have_its_values(models, name):
    model = models[name, "special"]
    for schema, values in ARGUMENTS:
        parameters = {"properties": {"x": schema}, "required": ["x"], "$defs": DEFINITIONS}
        spec = spec_of(CHAT, model, messages=HELLO, **strict(parameters), **ONE_CALL)
        for reply in random_replies(model, spec, ["</think>", *HOPES, *own_tags(model)], 6):
            ((_, arguments),) = reply.decoded_calls()
            jsonschema.validate(arguments, parameters, format_checker=CHECKER)
        for value in values:
            if name != "glm47" or "</arg_value>" not in str(value):  # which would be the token
                assert allows(model, spec, written(name, "x", value)), (schema, value)


@pytest.mark.parametrize("markers", ["special", "added", "text"])
def test_dsml_can_have_a_string_that_looks_like_json_and_a_call_without_arguments(
    tiny, tmp_path, markers
):
    family = FAMILIES["deepseek_v32"]
    model = family.served(tiny, tmp_path, markers)
    parameters = {"properties": {"x": {"type": ["string", "array"]}}}
    fields = strict(parameters) | {"messages": HELLO, "enable_thinking": False}
    lines = written("deepseek_v32", "x", "[1] </").split("\n")[2:]
    for choice in ("required", "auto"):
        spec = spec_of(CHAT, model, **fields | {"tool_choice": choice})
        for middle, arguments in ((lines[2], {"x": "[1] </"}), ("", {})):
            text = "\n".join(["\n", *lines[:2], middle, *lines[3:]])
            assert allows(model, spec, text)
            reply = parse_tokens(model, spec, encode(model, text))
            assert (reply.content, reply.decoded_calls()) == ("", [("f", arguments)])
        assert not allows(model, spec, "\n".join(lines).replace('"x"', '"y"'))


def test_arguments_beyond_the_named_ones_need_the_schemas_leave(models):
    model = models["qwen3_coder", "special"]

    def allowed(key, value, **parameters):
        parameters |= {"properties": {"x": {"type": "boolean"}}}
        spec = spec_of(CHAT, model, messages=HELLO, **strict(parameters))
        return allows(model, spec, written("qwen3_coder", key, value))

    numbers = {"additionalProperties": {"type": "integer"}}
    assert allowed("x", True)
    assert allowed("xy", 1, **numbers)
    assert not allowed("xy", 1)
    assert not allowed("xy", "a", **numbers)
    assert not allowed("x", 1, **numbers)
    assert not allowed("x", True, required=["y"], **numbers)


def _text(**keywords):
    return {"properties": {"x": {"type": "string", **keywords}}}


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        (_text(**{"not": {"const": "a"}}), '"not"'),
        (_text(oneOf=[{"minLength": 1}, {"maxLength": 2}]), '"oneOf"'),
        (_text(allOf=[{"pattern": "a"}, {"pattern": "b"}]), '"allOf"'),
        (_text(pattern="a)|(b"), '"pattern"'),
        (_text(minLength=3, maxLength=2), '"minLength"'),
        (_text(**{"$ref": "#/nowhere"}), r'"\$ref"'),
        (_text(**{"$ref": "#/properties/x"}), r'"\$ref"|"allOf"'),
        (_text() | {"minProperties": 1}, '"minProperties"'),
        ({"anyOf": [_text(), {"required": ["y"]}]}, "sets of arguments"),
        ({"properties": {"x": False}, "required": ["x"]}, "no value"),
    ],
)
def test_what_tags_cannot_enforce_is_refused_only_in_a_strict_tool(models, parameters, cause):
    model = models["minimax_m2", "special"]
    with pytest.raises(ApiError, match=f"in the parameters of 'f', .*({cause})"):
        spec_of(CHAT, model, messages=HELLO, **strict(parameters))
    spec = spec_of(CHAT, model, messages=HELLO, **strict(parameters, False))
    assert all(
        reply.decoded_calls() for reply in random_replies(model, spec, ["</think>", *ENDS], 2)
    )


def test_random_schemas_allow_only_valid_arguments_and_loose_ones_are_never_refused(models):
    accepted = 0
    for seed in range(SEEDS):
        model = models[TAGGED[seed % len(TAGGED)], "special"]
        inner = random_schema(random.Random(seed))
        outer = {keyword: inner.pop(keyword) for keyword in ("$schema", "definitions")}
        parameters = outer | {"properties": {"x": inner}, "required": ["x"]}
        validator = jsonschema.validators.validator_for(parameters)(parameters)
        checked_grammar(model, spec_of(CHAT, model, messages=HELLO, **strict(parameters, False)))
        try:
            spec = spec_of(CHAT, model, messages=HELLO, **strict(parameters), **ONE_CALL)
            checked_grammar(model, spec)
        except (ApiError, ValueError):
            continue
        accepted += 1
        for reply in random_replies(
            model, spec, ["</think>", "a", "b", *HOPES, *own_tags(model)], 3
        ):
            for _, arguments in reply.decoded_calls():
                assert validator.is_valid(arguments), (arguments, parameters)
    assert accepted > SEEDS / 2


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "nemotron_json"])
def test_a_name_that_could_not_be_read_back_is_refused(models, name):
    fields = {"tools": [{"function": {"name": "a b"}}], "tool_choice": "required"}
    with pytest.raises(ApiError, match="cannot write the ' ' in the name"):
        spec_of(CHAT, models[name, "special"], messages=HELLO, **fields)


def test_definitions_that_many_arguments_share_cannot_grow_without_bound(models):
    properties = {f"p{i}": {"$ref": "#/$defs/large"} for i in range(300)}
    large = {"type": "integer", "description": "a" * 3000}
    fields = strict({"properties": properties, "$defs": {"large": large}})
    with pytest.raises(ApiError, match="larger than 512 KiB"):
        spec_of(CHAT, models["glm47", "special"], messages=HELLO, **fields)


def test_gpt_oss_must_answer_if_it_may_not_call(models):
    model, family = models["openai", "special"], FAMILIES["openai"]
    spec = spec_of(CHAT, model, messages=HELLO, tools=TOOLS, tool_choice="none")
    assert allows(model, spec, family.thought % "Hm" + family.before_answer + "Dry")
    assert not allows(model, spec, family.thought % "Hm" + family.call)
