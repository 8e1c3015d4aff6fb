"""The format of Qwen3-Coder, Qwen3.5 and Nemotron 3. Each tag and each value has its own line.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from kvbaton_router.text.grammars import Rules
from kvbaton_router.text.tool_formats.interface import Functions
from kvbaton_router.text.tool_formats.tagged import Tagged


class Qwen3Coder(Tagged):
    name = "qwen3_coder"
    opening = "<tool_call>"
    closing = "</tool_call>"
    call_opening = "<function="
    name_closing = ">"
    call_closing = "</function>"
    key_opening = "<parameter="
    key_closing = ">"
    value_closing = "</parameter>"
    padding = "\n"
    may_omit_opening = True
    markers = (opening, closing)

    def write_calls(self, rules: Rules, functions: Functions, *, parallel: bool) -> str:
        """Nemotron 3 ends its last call with a line break, which must not force another call."""
        return f"{super().write_calls(rules, functions, parallel=parallel)} {self.gap}?"


QWEN3_CODER = Qwen3Coder()
