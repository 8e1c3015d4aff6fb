"""MiniMax M2's format, in which one block holds all calls.

<minimax:tool_call>
<invoke name="weather">
<parameter name="city">Oslo</parameter>
</invoke>
</minimax:tool_call>
"""

from kvbaton_router.text.tool_formats.tagged import Tagged


class MiniMax(Tagged):
    name = "minimax_m2"
    opening = "<minimax:tool_call>"
    closing = "</minimax:tool_call>"
    call_opening = '<invoke name="'
    name_closing = '">'
    call_closing = "</invoke>"
    key_opening = '<parameter name="'
    key_closing = '">'
    value_closing = "</parameter>"
    one_call_to_a_block = False
    markers = (opening, closing)


MINIMAX = MiniMax()
