"""Qwen3-Coder's format, in which each tag and each value has a line of its own.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from kvbaton_router.text.reader import Reading, ReplyReader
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
    markers = (opening, closing)

    @property
    def openings(self) -> tuple[str, ...]:
        """The model is known to leave `<tool_call>` out at times."""
        return self.opening, self.call_opening

    def read_calls(self, reader: ReplyReader, lead: str) -> Reading[str]:
        if lead.endswith(self.opening):
            return (yield from super().read_calls(reader, lead))
        reader.put_back(lead)
        rejected = yield from super().read_calls(reader, lead)
        return reader.take(len(rejected))


QWEN3_CODER = Qwen3Coder()
