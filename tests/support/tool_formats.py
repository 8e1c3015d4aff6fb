"""For each tool format but the first JSON ones: a template like its family's, and a call."""

from dataclasses import dataclass, replace

from kvbaton_router.text.template import BUILT_IN_TEMPLATES
from tests.support.templates import served
from tests.support.tiny_model import save_tokenizer

CALLS, END_CALLS, CALL, END_CALL, SEP = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
DSML = "\uff5cDSML\uff5c"
THINK = ("<think>", "</think>")


@dataclass(frozen=True)
class Family:
    template: str
    tokens: tuple[str, ...]  # those of its markers that are tokens
    call: str  # of `weather` with {"city": "Oslo"}, as the model writes it after its reasoning
    thought: str = "<think>%s</think>"  # what follows the prompt
    before_answer: str = ""
    end_of_call: str = "</s>"

    def save_tokenizer(self, folder, markers="special"):
        """The markers are "special" tokens, "added" ones, or "text"."""
        tokens = {} if markers == "text" else {markers: self.tokens}
        save_tokenizer(folder, self.template, **tokens)

    def served(self, tiny, folder, markers="special", **settings):
        """The router's view of the tiny model, with this family's template and tokens."""
        folder.mkdir(exist_ok=True)
        for name in ("config.json", "model.safetensors"):
            (folder / name).symlink_to(tiny / name)
        self.save_tokenizer(folder, markers)
        return served(folder, **settings)


def _template(calls, *, tools="{{ tools | tojson if tools }}", prompt="", result=""):
    return (
        tools + "{% for m in messages %}({{ m.role }})" + result + "{% if m.reasoning_content %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}{% endfor %}(assistant)" + prompt
    )


def _each_call(text):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + text + "{% endfor %}"


def _each_argument(text):
    text = text.replace("VALUE", "{{ v if v is string else v | tojson }}")
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


_QWEN_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n"
    + _each_argument("<parameter={{ k }}>\nVALUE\n</parameter>\n")
    + "</function>\n</tool_call>"
)
_GLM_CALL = (
    "<tool_call>{{ f.name }}"
    + _each_argument("<arg_key>{{ k }}</arg_key><arg_value>VALUE</arg_value>")
    + "</tool_call>"
)
_MINIMAX_CALL = (
    '<invoke name="{{ f.name }}">\n'
    + _each_argument('<parameter name="{{ k }}">VALUE</parameter>\n')
    + "</invoke>\n"
)
_KIMI = (
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)
_KIMI_CALL = _KIMI[1] + "{{ c.id }}" + _KIMI[2] + "{{ f.arguments | tojson }}" + _KIMI[3]
_ARGUMENTS_AS_TEXT = '{{ "" + f.arguments }}'
_V3_CALL = f"{CALL}function{SEP}{{{{ f.name }}}}\n```json\n{_ARGUMENTS_AS_TEXT}\n```{END_CALL}"
_V31_CALL = f"{CALL}{{{{ f.name }}}}{SEP}{_ARGUMENTS_AS_TEXT}{END_CALL}"
_MISTRAL = (
    "{{ tools | tojson if tools }}{% for m in messages %}({{ m.role }})"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    '{{ "[THINK]" + part.thinking + "[/THINK]" if part.thinking else part.text }}'
    "{% endfor %}{% endif %}"
    + _each_call(
        '{{ raise_exception("bad id") if c.id | length != 9 }}'
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
    )
    + "{% endfor %}(assistant)"
)
_HARMONY = (
    '{{ reasoning_effort }}{% for t in tools or [] %}{{ "" + t.function.description }}{% endfor %}'
    "{% for m in messages %}"
    '{{ raise_exception("a header") if "<|channel|>" in m.content }}'
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    '{{ raise_exception("both") if m.content and m.thinking }}'
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "<|start|>assistant<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json"
    "<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}<|start|>assistant"
)
_NEMOTRON_CALL = """{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}"""
_OSLO = '{"city": "Oslo"}'

_DEEPSEEK_V3 = Family(
    # As the first V3 template does, it shows the calls only of a turn whose content is null.
    _template(
        "{% if m.content is none %}" + CALLS + _each_call(_V3_CALL) + END_CALLS + "{% endif %}",
        tools="",
    ).replace("{{ m.content }}", '{{ m.content or "" }}'),
    (*THINK, CALLS, END_CALLS, CALL, END_CALL, SEP),
    f"{CALLS}{CALL}function{SEP}weather\n```json\n{_OSLO}\n```{END_CALL}{END_CALLS}",
)
FAMILIES = {
    "qwen3_coder": Family(
        _template(_each_call(_QWEN_CALL)),
        (*THINK, "<tool_call>", "</tool_call>"),
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
        "</tool_call>",
    ),
    "glm47": Family(
        _template(_each_call(_GLM_CALL), prompt="<think>"),
        (
            *THINK,
            *(
                f"<{end}{tag}>"
                for tag in ("tool_call", "arg_key", "arg_value")
                for end in ("", "/")
            ),
        ),
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
        thought="%s</think>",
    ),
    "minimax_m2": Family(
        _template(
            "<minimax:tool_call>\n" + _each_call(_MINIMAX_CALL) + "</minimax:tool_call>",
            prompt="<think>",
        ),
        (*THINK, "<minimax:tool_call>", "</minimax:tool_call>"),
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
        "</invoke>\n</minimax:tool_call>",
        thought="%s\n</think>\n\n",
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v31": replace(
        _DEEPSEEK_V3,
        template=_template(
            CALLS + _each_call(_V31_CALL) + END_CALLS,
            tools="",
            prompt='{{ "</think>" if thinking is false else "<think>" }}',
        ),
        call=f"{CALLS}{CALL}weather{SEP}{_OSLO}{END_CALL}{END_CALLS}",
        thought="%s</think>",
    ),
    "deepseek_v32": Family(
        "{% set thinking = thinking is not false %}"
        + BUILT_IN_TEMPLATES["deepseek_v32"].read_text(),
        (*THINK, DSML),
        f'<{DSML}function_calls>\n<{DSML}invoke name="weather">\n'
        f'<{DSML}parameter name="city" string="true">Oslo</{DSML}parameter>\n'
        f"</{DSML}invoke>\n</{DSML}function_calls>",
        thought="%s</think>\n\n",
    ),
    "nemotron_json": Family(
        _template(
            "<TOOLCALL>["
            + _each_call(_NEMOTRON_CALL + '{{ "" if loop.last else ", " }}')
            + "]</TOOLCALL>",
            prompt='<think>{{ "</think>" if "/no_think" in messages[0].content }}',
        ),
        (*THINK, "<TOOLCALL>", "</TOOLCALL>"),
        f'<TOOLCALL>[{{"name": "weather", "arguments": {_OSLO}}}]</TOOLCALL>',
        thought="%s\n</think>\n\n",
        end_of_call="\n</s>",
    ),
    "kimi_k2": Family(
        _template(
            _KIMI[0] + _each_call(_KIMI_CALL) + _KIMI[4],
            tools="{{ tools_ts_str or (tools | tojson if tools) }}",
            result="{{ m.tool_call_id }}",
        ),
        (*THINK, *_KIMI),
        f"{_KIMI[0]}{_KIMI[1]}functions.weather:0{_KIMI[2]}{_OSLO}{_KIMI[3]}{_KIMI[4]}",
    ),
    "mistral": Family(
        _MISTRAL,
        ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        f"[TOOL_CALLS]weather[ARGS]{_OSLO}",
        thought="[THINK]%s[/THINK]",
    ),
    "openai": Family(
        _HARMONY,
        tuple(
            f"<|{word}|>"
            for word in ("start", "end", "channel", "constrain", "message", "call", "return")
        ),
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_OSLO}",
        thought="<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        before_answer="<|channel|>final<|message|>",
        end_of_call="<|call|>",
    ),
}
