"""The form of a reply: which sections it may have, and the grammar that enforces them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kvbaton_router.api.errors import ApiError, bad_request
from kvbaton_router.api.spec.tools import ToolDefinition, ToolUse, arguments_expression
from kvbaton_router.api.spec.types import WHEN_NOT_STRICT, FieldNames, GrammarOrigin, SchemaUse
from kvbaton_router.served import ServedModel
from kvbaton_router.text import grammars
from kvbaton_router.text.grammar_writer import GrammarWriter
from kvbaton_router.text.sections import ReplyLayout, Thinking
from kvbaton_router.text.tool_formats.interface import UnenforceableTool

_MAX_TOTAL_GRAMMAR_BYTES = 16 << 20  # over all choices, since each record holds the grammar


@dataclass(frozen=True)
class AnswerFormat:
    """The structured output that a request asks for."""

    expression: str  # from `json_value`, `regex`, `choice` or `client_grammar` in `grammars`
    param: str  # the field that asks for it
    strict: bool = True
    when_loose: str = ""  # as in SchemaUse

    def schemas(self) -> list[SchemaUse]:
        if not grammars.is_json_value(self.expression):
            return []
        return [SchemaUse(self.expression, self.param, self.strict, self.when_loose)]


@dataclass(frozen=True)
class Constraints:
    layout: ReplyLayout
    grammar: str = ""  # empty if the model writes freely
    origin: GrammarOrigin = field(default_factory=GrammarOrigin)
    must_call: bool = False  # the reply consists of tool calls


def constrain_text(answer: AnswerFormat | None) -> Constraints:
    """For a reply that continues a raw prompt, and so has no sections. Raises ApiError."""
    if answer is None:
        return Constraints(ReplyLayout())
    grammar = GrammarWriter(ReplyLayout(), {}).write(answer.expression, {}, must_call=False)
    _check_size(grammar, answer.param)
    return Constraints(ReplyLayout(), grammar, GrammarOrigin(answer.param, tuple(answer.schemas())))


def constrain_turn(
    prompt: str,
    answer: AnswerFormat | None,
    tool_use: ToolUse,
    stop: Sequence[str],
    model: ServedModel,
    names: FieldNames,
    *,
    continued: str | None = None,
) -> Constraints:
    """For the assistant's turn after a rendered conversation. Raises ApiError.

    `continued` is the start of that turn, if the prompt ends with it.
    """
    tools = tool_use.callable_tools(names)
    prompt_end = prompt[-64:].rstrip()
    reasoning = model.reasoning_format
    layout = ReplyLayout(
        thinking="begun" if prompt_end.endswith(reasoning.opening) else "maybe",
        reasoning_format=reasoning,
        # Waiting for reasoning would carry a model that has none past such a stop string.
        blanks_before_thinking=model.thinks or not any(each.isspace() for each in stop),
        drops_first_space=model.tokenizer.drops_first_space,
    )
    if continued is not None and reasoning.has_channels:
        if tools:
            cause = "this model cannot call tools in a message that it continues"
            raise bad_request(names.tools, cause, "unsupported_parameter")
        return constrain_text(answer)  # the prompt has chosen the channel
    if continued:
        turn_so_far = prompt[-len(continued) - 64 :]
        is_thinking = turn_so_far.rfind(reasoning.opening) > turn_so_far.rfind(reasoning.closing)
        thinking: Thinking = "begun" if is_thinking else "never"
        layout = replace(layout, thinking=thinking, drops_first_space=False)
    if tools:
        if model.tool_format is None:
            cause = "this model's way of writing tool calls is unknown; see --tool-call-parser"
            raise bad_request(names.tools, cause, "unsupported_parameter")
        layout = replace(
            layout,
            tool_format_name=model.tool_format.name,
            tools=tuple(tool.signature() for tool in tools),
            parallel_calls=tool_use.parallel,
            first_call_number=model.tool_format.call_ids.next_number(tool_use.earlier_call_ids),
        )
    if answer is not None and (tools or reasoning.has_channels):
        layout = replace(layout, calls_after_text=False)
    # A call in a channel cannot be left in the text, so the model must be kept from making one.
    forbids_calls = reasoning.has_channels and bool(tool_use.tools) and not tools
    if answer is None and not (forbids_calls or _calls_need_grammar(tools, tool_use)):
        return Constraints(layout)
    is_closed = prompt_end.endswith(reasoning.closing) and not reasoning.has_channels
    if layout.thinking == "maybe" and (is_closed or not model.thinks):
        layout = replace(layout, thinking="never")
    return _with_grammar(layout, answer, tools, tool_use, model, names)


def _calls_need_grammar(tools: list[ToolDefinition], tool_use: ToolUse) -> bool:
    some_are_forbidden = 0 < len(tools) < len(tool_use.tools)
    return tool_use.must_call or some_are_forbidden or any(tool.strict for tool in tools)


def _with_grammar(
    layout: ReplyLayout,
    answer: AnswerFormat | None,
    tools: list[ToolDefinition],
    tool_use: ToolUse,
    model: ServedModel,
    names: FieldNames,
) -> Constraints:
    arguments = {tool.name: arguments_expression(tool, names.tools) for tool in tools}
    schemas = [
        SchemaUse(arguments[tool.name], names.tools, tool.strict, WHEN_NOT_STRICT, tool.name)
        for tool in tools
    ]
    param = names.tools
    expression = None
    if answer and not tool_use.must_call:
        param = answer.param
        expression = answer.expression
        schemas += answer.schemas()
    _check_size("".join(arguments.values()), param)  # before any time goes into the schemas
    writer = GrammarWriter(layout, model.tokenizer.added_ids)
    try:
        grammar = writer.write(expression, arguments, must_call=tool_use.must_call)
    except grammars.GrammarTooLarge:
        raise _too_large(param) from None
    except UnenforceableTool as error:
        raise bad_request(names.tools, f"{names.tools} cannot be enforced: {error}") from None
    _check_size(grammar, param)
    return Constraints(layout, grammar, GrammarOrigin(param, tuple(schemas)), tool_use.must_call)


def _check_size(grammar: str, param: str) -> None:
    if len(grammar.encode()) > grammars.MAX_BYTES:
        raise _too_large(param)


def _too_large(param: str) -> ApiError:
    return bad_request(param, f"{param} is larger than {grammars.MAX_BYTES >> 10} KiB")


def check_total_size(
    grammar: str, num_choices: int, origin: GrammarOrigin, names: FieldNames
) -> None:
    if len(grammar.encode()) * num_choices > _MAX_TOTAL_GRAMMAR_BYTES:
        limit = f"{_MAX_TOTAL_GRAMMAR_BYTES >> 20} MiB"
        message = f"{origin.param} times the number of choices exceeds {limit}"
        raise bad_request(names.num_choices, message)
