"""The format of GLM-4.5 to GLM-5. Up to 4.6, a line break follows the name, each key and value.

<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>
"""

from kvbaton_router.text.tool_formats.tagged import Tagged


class Glm(Tagged):
    name = "glm45"
    opening = "<tool_call>"
    closing = "</tool_call>"
    key_opening = "<arg_key>"
    key_closing = "</arg_key>"
    value_opening = "<arg_value>"
    value_closing = "</arg_value>"
    gap = '"\\n"?'
    markers = (opening, closing, key_opening, key_closing, value_opening, value_closing)


GLM = Glm()
