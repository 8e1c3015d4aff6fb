"""The formats in which each argument has tags of its own, and a string has no quotes.

Only the tool's schema tells whether `5` is a number or a string. The parser turns the arguments
into one JSON object, and streams those that can only be strings.
"""

import json
from typing import Any, ClassVar

from kvbaton_router.text.efforts import with_known_effort
from kvbaton_router.text.grammars import Rules, choice, literal, schema_of
from kvbaton_router.text.json_schema.rules import Unenforceable
from kvbaton_router.text.reader import BLANKS, Reading, ReplyReader
from kvbaton_router.text.template import ChatTemplate
from kvbaton_router.text.tool_formats.argument_types import ArgumentType, Parameters
from kvbaton_router.text.tool_formats.bare_values import as_json, write_value
from kvbaton_router.text.tool_formats.interface import (
    Functions,
    UnenforceableTool,
    joined,
    repeated,
)
from kvbaton_router.text.tool_formats.named_calls import NamedCalls, read_name, write_name

_UNNAMED_KEY = "/[A-Za-z0-9_.-]{1,64}/"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Tagged(NamedCalls):
    """A call is its `call_opening`, name and `name_closing`, its arguments, and `call_closing`.

    An argument is its key between two tags, and then its value between two. Any tag that is not
    needed to tell where something ends may be empty.
    """

    call_opening: ClassVar[str] = ""
    name_closing: ClassVar[str] = ""
    key_opening: ClassVar[str]
    key_closing: ClassVar[str]
    value_opening: ClassVar[str] = ""
    value_closing: ClassVar[str]
    padding: ClassVar[str] = ""  # stands on both sides of a value, and is not part of it
    gap: ClassVar[str] = '"\\n"'  # an expression for what stands between two tags
    one_call_to_a_block: ClassVar[bool] = True
    may_omit_opening: ClassVar[bool] = False  # the model is known to begin with `call_opening`

    def template_variables(self, given: dict[str, Any], template: ChatTemplate) -> dict[str, Any]:
        return with_known_effort(given, template)

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.opening, self.call_opening) if self.may_omit_opening else (self.opening,)

    def read_calls(self, reader: ReplyReader, lead: str) -> Reading[str]:
        if lead.endswith(self.opening):
            return (yield from super().read_calls(reader, lead))
        reader.put_back(lead)
        rejected = yield from super().read_calls(reader, lead)
        return reader.take(len(rejected))

    def sees_call(self, reader: ReplyReader) -> Reading[bool]:
        return not self.call_opening or (yield from reader.sees_after(BLANKS, self.call_opening))

    def _read_head(self, reader: ReplyReader) -> Reading[str]:
        if self.call_opening and not (yield from reader.opens(self.call_opening)):
            return ""
        name = yield from read_name(reader)
        if self.name_closing:
            return name if (yield from reader.opens(self.name_closing)) else ""
        is_call = yield from reader.sees_after(BLANKS, self.key_opening, self.closing)
        return name if is_call else ""

    def _read_arguments(self, reader: ReplyReader, name: str) -> Reading[None]:
        """Arguments that the end of the reply cuts short stay without their closing brace."""
        parameters = Parameters(json.loads(reader.schemas.get(name, b"{}")))
        reader.add_arguments("{")
        separator = ""
        while (yield from reader.opens(self.key_opening)):
            pieces: list[str] = []
            if not (yield from reader.copy_until(pieces.append, [self.key_closing])):
                return
            key = "".join(pieces)
            reader.add_arguments(f"{separator}{_quoted(key)}: ")
            separator = ", "
            if not (yield from self._read_value(reader, parameters.type_of(key))):
                return
        if (yield from self._skip_to_end_of_call(reader)):
            reader.add_arguments("}")

    def _skip_to_end_of_call(self, reader: ReplyReader) -> Reading[bool]:
        ends = [marker for marker in (self.call_closing, self.closing) if marker]
        end = yield from reader.copy_until(lambda _: None, ends)
        reader.put_back(end)
        return bool(end)

    def _read_value(self, reader: ReplyReader, expected: ArgumentType) -> Reading[bool]:
        """Returns whether the value was closed."""
        if self.value_opening:
            yield from reader.opens(self.value_opening)
        if (yield from reader.sees(self.padding)):
            reader.take(len(self.padding))
        ends = [self.padding + self.value_closing, self.value_closing]
        if expected.types == {"string"}:
            reader.add_arguments('"')
            end = yield from reader.copy_until(
                lambda text: reader.add_arguments(_quoted(text)[1:-1]), ends
            )
            reader.add_arguments('"' if end else "")
            return bool(end)
        pieces: list[str] = []
        if (yield from reader.sees(*expected.brackets)):  # a string in it may spell the closing
            yield from reader.copy_json(pieces.append, *ends)
        end = yield from reader.copy_until(pieces.append, ends)
        reader.add_arguments(as_json("".join(pieces), expected) if end else "")
        return bool(end)

    def write_calls(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        named = rules.one_of(
            self._write_call(rules, name, arguments) for name, arguments in functions.items()
        )
        call = rules.rule(joined([rules.marker(self.call_opening), named]))
        if self.call_opening:
            call = f"{self.gap} {call} {rules.marker(self.call_closing)} {self.gap}"
        closing = rules.marker(self.closing)
        if not self.one_call_to_a_block:
            later = call.removeprefix(self.gap)
            return f"{repeated(call, later, parallel=parallel)} {closing}"
        block = f"{call} {closing}"
        return repeated(block, f"{self.gap} {self.write_opening(rules)} {block}", parallel=parallel)

    def _write_call(self, rules: Rules, name: str, arguments: str) -> str:
        schema, loose = schema_of(arguments)
        try:
            written = self._write_arguments(rules, Parameters(schema), loose=loose)
        except Unenforceable as error:
            raise UnenforceableTool(f"in the parameters of {name!r}, {error}") from None
        return joined([write_name(name), rules.marker(self.name_closing), self.gap, *written])

    def _write_arguments(self, rules: Rules, parameters: Parameters, *, loose: bool) -> list[str]:
        """They come in the schema's order, as in JSON, and then any that it does not name."""
        if not loose:
            parameters.check_enforceable()

        def argument(key: str, schema: Any, count: str) -> str:
            value = self._write_value(rules, parameters, schema, loose=loose)
            if not value and not count:
                raise Unenforceable("a required argument can have no value")
            parts = [rules.marker(self.key_opening), key, rules.marker(self.key_closing)]
            if self.value_opening:
                parts += [self.gap, rules.marker(self.value_opening)]
            parts += [rules.marker(self.padding), value, self.gap]
            return rules.rule(joined(parts)) + count if value else ""

        written = []
        for key, schema in parameters.named.items():
            if not key or self.key_closing in key + self.key_closing[:-1]:
                raise Unenforceable(f"this model cannot write the key {key!r}")
            count = "" if key in parameters.required else "?"
            written.append(argument(literal(key), schema, count))
        if parameters.unnamed is not False:
            taken = f" & ~{choice(list(parameters.named))}" if parameters.named else ""
            written.append(argument(rules.terminal(_UNNAMED_KEY + taken), parameters.unnamed, "*"))
        return written

    def _write_value(
        self, rules: Rules, parameters: Parameters, schema: Any, *, loose: bool
    ) -> str:
        return write_value(rules, parameters, schema, self.padding, self.value_closing, loose=loose)
