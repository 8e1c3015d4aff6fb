"""Writes the grammar of a whole reply. Any reply that it allows parses as its layout."""

from collections.abc import Mapping

from kvbaton_router.text.grammars import ANY_TEXT, Rules, is_regular
from kvbaton_router.text.sections import ReplyLayout
from kvbaton_router.text.tool_formats import harmony
from kvbaton_router.text.tool_formats.interface import Functions, ToolFormat

# Forcing would tokenise all the text that must follow at every step, however long it is.
_OPTIONS = '%llguidance {"no_forcing": true}'
_TEXT_BUT_NO_OBJECT = "/[ \\t\\r\\n]*([^{ \\t\\r\\n](?s:.*))?/"
_LINE_BREAKS = "/\\n{1,3}/?"


class GrammarWriter:
    """Writes one grammar from expressions, such as `json_value`, `regex` and `choice` return."""

    def __init__(self, layout: ReplyLayout, added_tokens: Mapping[str, int]) -> None:
        self._layout = layout
        inner_token = layout.tool_format.inner_token if layout.tool_format else ""
        self._rules = Rules(added_tokens, inner_token)

    def write(self, answer: str | None, functions: Functions, *, must_call: bool) -> str:
        """No answer means any text.

        It raises GrammarTooLarge, and UnenforceableTool if the format cannot express a tool.
        """
        if self._layout.reasoning_format.has_channels:
            is_open = self._layout.thinking == "begun"
            body = harmony.write_messages(self._rules, answer, functions, must_call=must_call)
            return self._whole("body" if is_open else f"{harmony.start(self._rules)} body", body)
        tool_format = self._layout.tool_format
        if tool_format is None:
            return self._reply([], answer)
        opening = tool_format.write_opening(self._rules)
        rest = tool_format.write_calls(self._rules, functions, parallel=self._layout.parallel_calls)
        calls = f"{opening} {rest}"
        if must_call:
            return self._reply([calls])
        if answer is not None:
            return self._reply([calls], answer)
        if tool_format.opening:
            return self._reply(self._text_or_calls(tool_format, rest))
        return self._reply([calls, _TEXT_BUT_NO_OBJECT])

    def _text_or_calls(self, tool_format: ToolFormat, after_opening: str) -> list[str]:
        text = self._rules.without(*tool_format.openings)
        return [text, f"{self._rules.through(*tool_format.openings)} {after_opening}"]

    def _reply(self, others: list[str], answer: str | None = None) -> str:
        """The whole grammar: any reasoning, and then the answer or one of the `others`."""
        thinking = self._layout.thinking
        thought = self._thought()
        start = f"({thought})? body" if thinking == "maybe" else f"{thought} body"
        if self._layout.drops_first_space and thinking != "begun":
            if answer is None or not is_regular(answer):
                start = f'" "? {start}'
            else:
                # A regex may begin with a space of its own, which must not be the one dropped.
                answer = self._rules.terminal(answer)
                unspaced = self._rules.terminal(f'{answer} & ~(" " {ANY_TEXT})')
                after_thought = [f"{thought} body"] if thought else []
                start = " | ".join([f'" " {start}', *after_thought, *others, unspaced])
        return self._whole(start, " | ".join(others if answer is None else [*others, answer]))

    def _whole(self, start: str, body: str) -> str:
        return "\n".join([_OPTIONS, f"start: {start}", f"body: {body}", *self._rules.lines])

    def _thought(self) -> str:
        if self._layout.thinking == "never":
            return ""
        form = self._layout.reasoning_format
        before, after = ('"\\n"? ', _LINE_BREAKS) if form.free_spacing else ("", '"\\n\\n"')
        rest = f"{self._rules.through(form.closing)} {after}"
        if self._layout.thinking == "begun":
            return rest
        return f"{before}{self._rules.marker(form.opening)} {rest}"
