"""What a request says about the form of its reply: formats, tools and reasoning."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from kvbaton_router.api.errors import bad_request
from kvbaton_router.schema.chat import ChatRequest, Function
from kvbaton_router.schema.common import ChoicesRequest, Json
from kvbaton_router.served import ServedModel
from kvbaton_router.text import grammars
from kvbaton_router.text.sections import END_THINK, THINK, Layout

MAX_GRAMMAR_BYTES = 512 << 10


@dataclass(frozen=True)
class Constraints:
    layout: Layout
    grammar: str = ""
    param: str = ""  # the field that asked for the grammar
    only_calls: bool = False


def for_completion(request: ChoicesRequest) -> Constraints:
    param, answer = _answer(request)
    if answer is None:
        return Constraints(Layout())
    return _bounded(
        Layout(), grammars.Grammar(Layout(), {}).write(answer, {}, must_call=False), param
    )


def for_chat(request: ChatRequest, model: ServedModel, prompt: str) -> Constraints:
    param, answer = _answer(request)
    functions, must_call = _callable(request)
    ending = prompt[-64:].rstrip()
    layout = Layout("begun" if ending.endswith(THINK) else "maybe")
    if functions:
        if model.tool_format is None:
            cause = "this model's way of writing tool calls is unknown; see --tool-call-parser"
            raise bad_request("tools", cause, "unsupported_parameter")
        parallel = request.parallel_tool_calls and request.tool_choice.type != "function"
        names = frozenset(function.name for function in functions)
        layout = Layout(layout.thinking, model.tool_format, names, parallel, answer is None)
    narrowed = 0 < len(functions) < len(request.tools)
    if answer is None and not (must_call or narrowed or any(each.strict for each in functions)):
        return Constraints(layout)
    if layout.thinking == "maybe" and (ending.endswith(END_THINK) or not model.thinks):
        layout = replace(layout, thinking="never")
    arguments = {function.name: _arguments(function) for function in functions}
    grammar = grammars.Grammar(layout, model.tokenizer.added_ids)
    param = "tools" if must_call or answer is None else param
    bounded = _bounded(layout, grammar.write(answer, arguments, must_call=must_call), param)
    return replace(bounded, only_calls=must_call)


def _bounded(layout: Layout, grammar: str, param: str) -> Constraints:
    if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise bad_request(param, f"{param} is larger than {MAX_GRAMMAR_BYTES >> 10} KiB")
    return Constraints(layout, grammar, param)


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
        write = partial(grammars.json_value, lenient=not (named is None or named.strict))
        yield "response_format", named.schema_ if named else any_object, write
    yield "structured_outputs.json", outputs.json_, _schema
    yield "structured_outputs.json_object", any_object if outputs.json_object else None, _schema
    yield "structured_outputs.regex", outputs.regex, grammars.regex
    yield "structured_outputs.choice", outputs.choice, grammars.choice
    yield "guided_json", request.guided_json, _schema
    yield "guided_regex", request.guided_regex, grammars.regex
    yield "guided_choice", request.guided_choice, grammars.choice


def _schema(given: Json | str) -> str:
    schema = msgspec.json.decode(given, type=dict) if isinstance(given, str) else given
    return grammars.json_value(schema)


def _callable(request: ChatRequest) -> tuple[list[Function], bool]:
    """The functions that the reply may call, and whether it must."""
    choice, known = request.tool_choice, {t.function.name: t.function for t in request.tools}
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


def _arguments(function: Function) -> str:
    schema = function.parameters or {"properties": {}}
    if schema.get("type", "object") != "object":
        raise bad_request("tools", f"the parameters of {function.name!r} must be of type object")
    # A function has no use for arguments that it does not name.
    composed = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
    named, required = schema.get("properties"), schema.get("required", [])
    complete = isinstance(named, dict) and isinstance(required, list)
    complete = complete and all(str(name) in schema["properties"] for name in required)
    closed = {"additionalProperties": False} if complete and not composed else {}
    return grammars.json_value({"type": "object"} | closed | schema, lenient=not function.strict)
