"""DeepSeek V3.2's format, DSML. One block holds all calls, and an attribute marks the strings.

<|DSML|function_calls>
<|DSML|invoke name="weather">
<|DSML|parameter name="city" string="true">Oslo</|DSML|parameter>
<|DSML|parameter name="days" string="false">[1, 2]</|DSML|parameter>
</|DSML|invoke>
</|DSML|function_calls>

The bars are full-width ones. `|DSML|` is a token, and the rest of each tag is text.
"""

from typing import Any

from kvbaton_router.text.grammars import Rules, literal
from kvbaton_router.text.reader import Reading, ReplyReader
from kvbaton_router.text.tool_formats.argument_types import (
    ALL_TYPES,
    ArgumentType,
    Case,
    Parameters,
)
from kvbaton_router.text.tool_formats.bare_values import write_string_and_json
from kvbaton_router.text.tool_formats.tagged import Tagged

_TOKEN = "\uff5cDSML\uff5c"
_IS_STRING, _IS_JSON = ' string="true"', ' string="false"'
_STRING = ArgumentType([Case(frozenset(["string"]))])
_JSON = ArgumentType([Case(ALL_TYPES - {"string"})])


class Dsml(Tagged):
    name = "deepseek_v32"
    opening = f"<{_TOKEN}function_calls>"
    closing = f"</{_TOKEN}function_calls>"
    call_opening = f'<{_TOKEN}invoke name="'
    name_closing = '">'
    call_closing = f"</{_TOKEN}invoke>"
    key_opening = f'<{_TOKEN}parameter name="'
    key_closing = '"'
    value_closing = f"</{_TOKEN}parameter>"
    gap = "/\\n\\n?/"  # a call without arguments has a blank line
    one_call_to_a_block = False
    may_omit_opening = True
    inner_token = _TOKEN
    markers = (_TOKEN,)

    def _read_value(self, reader: ReplyReader, expected: ArgumentType) -> Reading[bool]:
        """The attribute tells a string from JSON, unless the schema allows no string."""
        pieces: list[str] = []
        if not (yield from reader.copy_until(pieces.append, [">"])):
            return False
        attribute = "".join(pieces)
        if attribute == _IS_JSON:
            expected = _JSON
        elif attribute == _IS_STRING and "string" in expected.types:
            expected = _STRING
        return (yield from super()._read_value(reader, expected))

    def write_opening(self, rules: Rules) -> str:
        """The model writes a blank line before its calls, even with no text before that."""
        return f'"\\n\\n"? {rules.marker(self.opening)}'

    def _write_value(
        self, rules: Rules, parameters: Parameters, schema: Any, *, loose: bool
    ) -> str:
        values = write_string_and_json(rules, parameters, schema, self.value_closing, loose=loose)
        options = [
            f"{literal(attribute + '>')} {value}"
            for attribute, value in zip((_IS_STRING, _IS_JSON), values, strict=True)
            if value
        ]
        return rules.one_of(options) if options else ""


DSML = Dsml()
