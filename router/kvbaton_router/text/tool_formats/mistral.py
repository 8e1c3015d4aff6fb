"""`[TOOL_CALLS]weather[ARGS]{}`, as Mistral's models write calls since Small 3.2."""

from typing import Any

from kvbaton_router.text.grammars import Rules
from kvbaton_router.text.reader import Reading, ReplyReader
from kvbaton_router.text.template import ChatTemplate
from kvbaton_router.text.tool_formats.call_ids import ShortIds
from kvbaton_router.text.tool_formats.interface import Functions, Turn, as_given, repeated
from kvbaton_router.text.tool_formats.named_calls import NamedCalls, read_name, write_name

ARGUMENTS = "[ARGS]"
_CALL_ID = "[CALL_ID]"  # Small 3.2 may write an id of its own after the name
_EFFORTS = ["none", "high"]


def _with_thinking_part(turn: Turn) -> Turn:
    """Some templates read the reasoning only from a part of the content."""
    reasoning = turn.get("reasoning_content")
    if not (turn["role"] == "assistant" and reasoning and isinstance(reasoning, str)):
        return turn
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": turn["content"]}]
    others = {k: v for k, v in turn.items() if k not in ("reasoning", "reasoning_content")}
    return others | {"content": parts}


class MistralArgs(NamedCalls):
    name = "mistral_args"
    opening = "[TOOL_CALLS]"
    markers = (opening, _CALL_ID, ARGUMENTS)
    call_ids = ShortIds()
    turn_styles = (as_given, _with_thinking_part)

    def _read_head(self, reader: ReplyReader) -> Reading[str]:
        name = yield from read_name(reader)
        if (yield from reader.opens(_CALL_ID)):
            yield from read_name(reader)
        has_arguments = (yield from reader.opens(ARGUMENTS)) or (yield from reader.sees("{"))
        return name if has_arguments else ""

    def write_calls(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        before_arguments = rules.marker(ARGUMENTS)
        if rules.is_token(_CALL_ID):
            before_arguments = f"({rules.marker(_CALL_ID)} /[a-zA-Z0-9]{{9}}/)? {before_arguments}"
        call = rules.one_of(
            f"{write_name(name)} {before_arguments} {arguments}"
            for name, arguments in functions.items()
        )
        return repeated(call, f"{self.write_opening(rules)} {call}", parallel=parallel)

    def template_variables(self, given: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
        """Small 4's template takes only two efforts, and does not read `enable_thinking`."""
        has_other_effort = given.get("reasoning_effort") not in _EFFORTS
        if has_other_effort and "enable_thinking" in given and str(_EFFORTS) in template.text:
            return given | {"reasoning_effort": "high" if given["enable_thinking"] else "none"}
        return given


MISTRAL_ARGS = MistralArgs()
