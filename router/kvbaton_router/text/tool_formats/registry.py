"""Tells a model's formats from its chat template, or from the names that vLLM has for them."""

from collections.abc import Container

from kvbaton.errors import SetupError
from kvbaton_router.text.reasoning import (
    CHANNELS,
    MISTRAL_THINK,
    THINK_TAGS,
    ReasoningFormat,
)
from kvbaton_router.text.template import ChatTemplate
from kvbaton_router.text.tool_formats.deepseek import DEEPSEEK_V3, DEEPSEEK_V31
from kvbaton_router.text.tool_formats.dsml import DSML
from kvbaton_router.text.tool_formats.glm import GLM
from kvbaton_router.text.tool_formats.harmony import HARMONY
from kvbaton_router.text.tool_formats.interface import ToolFormat
from kvbaton_router.text.tool_formats.json_calls import HERMES, LLAMA3, MISTRAL, NEMOTRON
from kvbaton_router.text.tool_formats.kimi import KIMI
from kvbaton_router.text.tool_formats.minimax import MINIMAX
from kvbaton_router.text.tool_formats.mistral import ARGUMENTS, MISTRAL_ARGS
from kvbaton_router.text.tool_formats.qwen3_coder import QWEN3_CODER

TOOL_PARSERS: dict[str, ToolFormat] = {
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "deepseek_v32": DSML,
    "glm45": GLM,
    "glm47": GLM,
    "hermes": HERMES,
    "kimi_k2": KIMI,
    "llama3_json": LLAMA3,
    "llama4_json": LLAMA3,
    "minimax_m2": MINIMAX,
    "mistral": MISTRAL,  # or MISTRAL_ARGS, by the model
    "nemotron_json": NEMOTRON,
    "openai": HARMONY,
    "qwen3_coder": QWEN3_CODER,
    "qwen3_json": HERMES,
    "qwen3_xml": QWEN3_CODER,
}
FORMATS_BY_NAME = {each.name: each for each in (*TOOL_PARSERS.values(), MISTRAL_ARGS)}
REASONING_PARSERS: dict[str, ReasoningFormat] = {
    "deepseek_r1": THINK_TAGS,
    "deepseek_v3": THINK_TAGS,
    "glm45": THINK_TAGS,
    "glm47": THINK_TAGS,
    "kimi_k2": THINK_TAGS,
    "minimax_m2": THINK_TAGS,
    "minimax_m2_append_think": THINK_TAGS,
    "mistral": MISTRAL_THINK,
    "nano_v3": THINK_TAGS,
    "nemotron_v3": THINK_TAGS,
    "openai_gptoss": CHANNELS,
    "qwen3": THINK_TAGS,
    "super_v3": THINK_TAGS,
}

# A template has the first format of which it holds all the texts. None is for the formats that
# share a marker with a later one here, but are not supported.
_SIGNS: list[tuple[ToolFormat | None, tuple[str, ...]]] = [
    (QWEN3_CODER, (QWEN3_CODER.opening, QWEN3_CODER.call_opening, QWEN3_CODER.key_opening)),
    (GLM, (GLM.opening, GLM.key_opening)),
    (MISTRAL_ARGS, (MISTRAL_ARGS.opening, ARGUMENTS)),
    (None, ("<function=",)),
    (None, ("<arg_key>",)),
    (None, (ARGUMENTS,)),
    (HERMES, (HERMES.opening,)),
    (MISTRAL, (MISTRAL.opening,)),
    (NEMOTRON, (NEMOTRON.opening, NEMOTRON.closing)),
    (LLAMA3, ("ipython", '"parameters"')),
    (MINIMAX, (MINIMAX.opening, MINIMAX.call_opening)),
    (KIMI, (KIMI.opening,)),
    (DSML, (DSML.inner_token, "function_calls>")),
    (DEEPSEEK_V3, (DEEPSEEK_V3.opening, "```json")),
    (DEEPSEEK_V31, (DEEPSEEK_V31.opening,)),
    (HARMONY, ("<|start|>", "<|channel|>", "<|call|>")),
]


def choose_tool_format(
    template: ChatTemplate | None, added_tokens: Container[str], name: str
) -> ToolFormat | None:
    """`name` is one of TOOL_PARSERS, or "auto". None means that the format is not a known one."""
    if template is None:
        return HERMES
    detected = _detect(template)
    chosen = TOOL_PARSERS.get(name, detected)
    if name == "mistral" and (detected == MISTRAL_ARGS or ARGUMENTS in added_tokens):
        chosen = MISTRAL_ARGS
    if chosen == DSML and detected == DEEPSEEK_V31:
        chosen = detected  # vLLM's recipe names DSML for V3.2-Exp too, which has V3.1's template
    if template.takes_tools or chosen == HARMONY:
        return chosen
    # The prompt must describe the tools. The models distilled from R1 have its template, but
    # neither its tokens nor its format.
    if chosen and chosen.example_call and (name != "auto" or chosen.opening in added_tokens):
        return chosen
    return HERMES


def _detect(template: ChatTemplate) -> ToolFormat | None:
    for tool_format, signs in _SIGNS:
        if all(sign in template.text for sign in signs):
            return tool_format
    return None


def choose_reasoning_format(
    template: ChatTemplate | None, tool_format: ToolFormat | None, name: str
) -> ReasoningFormat:
    """`name` is one of REASONING_PARSERS, or "auto". Raises SetupError."""
    usual = tool_format.reasoning_format if tool_format else THINK_TAGS
    named = REASONING_PARSERS.get(name)
    if named is None:
        has_mistrals = template is not None and MISTRAL_THINK.closing in template.text
        return MISTRAL_THINK if has_mistrals and not usual.has_channels else usual
    if named.has_channels != usual.has_channels:
        raise SetupError(
            f"--reasoning-parser {name} does not fit this model's tool format: "
            "openai_gptoss goes with --tool-call-parser openai, and only with that"
        )
    return usual if named.opening == usual.opening else named
