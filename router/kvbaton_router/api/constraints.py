"""What a request says about the form of its reply: formats, tools and reasoning."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from kvbaton_router.api.errors import bad_request
from kvbaton_router.schema import places
from kvbaton_router.schema.chat import ChatRequest, Function, Tool
from kvbaton_router.schema.common import ChoicesRequest, Json
from kvbaton_router.schema.places import refuse_buried_schema
from kvbaton_router.served import ServedModel
from kvbaton_router.text import grammars
from kvbaton_router.text.sections import END_THINK, THINK, Layout

_OTHER_TYPES = ("null", "boolean", "integer", "number", "string", "array")
# Beside these keywords, `properties` may not name every argument.
_COMPOSING = frozenset(["$ref", "allOf", "anyOf", "oneOf", "patternProperties"])
_CONDITIONAL = frozenset(["if", "dependencies", "dependentRequired", "dependentSchemas"])


@dataclass(frozen=True)
class SchemaUse:
    """A JSON schema within a grammar, and where the request gave it."""

    expression: str
    param: str
    strict: bool
    tool: str = ""  # the name, if the schema is a tool's


@dataclass(frozen=True)
class Constraints:
    layout: Layout
    grammar: str = ""
    param: str = ""  # the field that asked for the grammar
    only_calls: bool = False
    schemas: tuple[SchemaUse, ...] = ()


def for_completion(request: ChoicesRequest) -> Constraints:
    param, answer = _answer(request)
    if answer is None:
        return Constraints(Layout())
    grammar = grammars.Grammar(Layout(), {}).write(answer, {}, must_call=False)
    schemas = _answer_schemas(request, param, answer)
    return Constraints(Layout(), _bounded(grammar, param), param, schemas=schemas)


def for_chat(request: ChatRequest, model: ServedModel, prompt: str) -> Constraints:
    param, answer = _answer(request)
    functions, must_call = _callable(request)
    ending = prompt[-64:].rstrip()
    layout = Layout(
        "begun" if ending.endswith(THINK) else "maybe",
        # Waiting for reasoning would carry a model that has none past such a stop string.
        blanks_before_thinking=model.thinks or not any(stop.isspace() for stop in request.stop),
        drops_first_space=model.tokenizer.drops_first_space,
    )
    if functions:
        if model.tool_format is None:
            cause = "this model's way of writing tool calls is unknown; see --tool-call-parser"
            raise bad_request("tools", cause, "unsupported_parameter")
        parallel = request.parallel_tool_calls and request.tool_choice.type != "function"
        names = frozenset(function.name for function in functions)
        layout = replace(
            layout, tools=model.tool_format, names=names, parallel=parallel, mixed=answer is None
        )
    narrowed = 0 < len(functions) < len(request.tools)
    if answer is None and not (must_call or narrowed or any(each.strict for each in functions)):
        return Constraints(layout)
    if layout.thinking == "maybe" and (ending.endswith(END_THINK) or not model.thinks):
        layout = replace(layout, thinking="never")
    arguments = {function.name: _arguments(function) for function in functions}
    schemas = tuple(SchemaUse(arguments[f.name], "tools", f.strict, f.name) for f in functions)
    if not must_call:
        schemas += _answer_schemas(request, param, answer)
    writer = grammars.Grammar(layout, model.tokenizer.added_ids)
    grammar = writer.write(answer, arguments, must_call=must_call)
    param = "tools" if must_call or answer is None else param
    return Constraints(layout, _bounded(grammar, param), param, must_call, schemas)


def _bounded(grammar: str, param: str) -> str:
    if len(grammar.encode()) > grammars.MAX_BYTES:
        raise bad_request(param, f"{param} is larger than {grammars.MAX_BYTES >> 10} KiB")
    return grammar


def _answer_schemas(
    request: ChoicesRequest, param: str, answer: str | None
) -> tuple[SchemaUse, ...]:
    if answer is None or not grammars.is_json_value(answer):
        return ()
    named = request.response_format.json_schema if request.response_format else None
    loose = param == "response_format" and named is not None and not named.strict
    return (SchemaUse(answer, param, strict=not loose),)


def _answer(request: ChoicesRequest) -> tuple[str, str | None]:
    """The field that constrains the content, and its grammar."""
    given = [each for each in _formats(request) if each[1] is not None]
    if not given:
        return "", None
    param, value, write = given[-1]
    if len(given) > 1:
        raise bad_request(param, f"{given[0][0]} and {param} cannot be used together")
    try:
        return param, write(value)
    except (ValueError, RecursionError) as error:
        raise bad_request(param, f"{param}: {error}") from None


def _formats(request: ChoicesRequest) -> Iterator[tuple[str, Any, Callable[[Any], str]]]:
    any_object, outputs = {"type": "object"}, request.structured_outputs
    if (text_format := request.response_format) and text_format.type != "text":
        named = text_format.json_schema if text_format.type == "json_schema" else None
        write = partial(_schema, lenient=not (named is None or named.strict))
        yield "response_format", named.schema_ if named else any_object, write
    yield "structured_outputs.json", outputs.json_, _schema
    yield "structured_outputs.json_object", any_object if outputs.json_object else None, _schema
    yield "structured_outputs.regex", outputs.regex, grammars.regex
    yield "structured_outputs.choice", outputs.choice, grammars.choice
    yield "guided_json", request.guided_json, _schema
    yield "guided_regex", request.guided_regex, grammars.regex
    yield "guided_choice", request.guided_choice, grammars.choice


def _schema(given: Json | str, *, lenient: bool = False) -> str:
    schema = msgspec.json.decode(given, type=dict) if isinstance(given, str) else given
    if key := places.wrapped_schema(schema):
        raise ValueError(f"give the schema itself, and not an object with it under {key[:64]!r}")
    return grammars.json_value(schema, lenient=lenient)


def _callable(request: ChatRequest) -> tuple[list[Function], bool]:
    """The functions that the reply may call, and whether it must."""
    choice, known = request.tool_choice, {t.function.name: _function(t) for t in request.tools}
    if len(known) < len(request.tools):
        raise bad_request("tools", "two tools have the same name")
    names, must_call = [] if choice.type == "none" else list(known), choice.type == "required"
    if choice.type == "function" and choice.function:
        names, must_call = [choice.function.name], True
    elif choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        names, must_call = [tool.function.name for tool in allowed.tools], allowed.mode != "auto"
    if unknown := [name for name in names if name not in known]:
        raise bad_request("tool_choice", f"tool_choice names {unknown[0]!r}, which is not in tools")
    if must_call and not names:
        raise bad_request("tool_choice", "tool_choice requires a call, but there is no tool")
    return [known[name] for name in dict.fromkeys(names)], must_call


def _function(tool: Tool) -> Function:
    """With the schema and `strict` wherever in the tool the client put them."""
    given, function = tool.given, tool.function
    parameters = function.parameters
    parameters = parameters or places.tool_schema(given["function"]) or places.tool_schema(given)
    strict = function.strict or given.get("strict") is True
    return function.model_copy(update={"parameters": parameters, "strict": strict})


def _arguments(function: Function) -> str:
    schema = function.parameters or {"properties": {}}
    kind = schema.get("type") or "object"
    kinds = kind if isinstance(kind, list) else [kind]
    misspelled = not function.strict and any(each not in _OTHER_TYPES for each in kinds)
    if "object" not in kinds and not misspelled:
        raise bad_request("tools", f"the parameters of {function.name!r} must be of type object")
    if function.strict:
        try:
            refuse_buried_schema(schema)
        except ValueError as error:
            raise bad_request("tools", f"in the parameters of {function.name!r}, {error}") from None
    schema = schema | {"type": "object"}
    # A function has no use for arguments that it does not name.
    composed = schema.keys() & (_COMPOSING | _CONDITIONAL if function.strict else _COMPOSING)
    named, required = schema.get("properties"), schema.get("required") or []
    complete = isinstance(named, dict) and isinstance(required, list)
    complete = complete and all(str(name) in schema["properties"] for name in required)
    closed = {"additionalProperties": False} if complete and not composed else {}
    return grammars.json_value({"type": "object"} | closed | schema, lenient=not function.strict)
