"""The chat template, rendered as transformers renders it, in Jinja's sandbox."""

import io
import json
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvbaton.checkpoint.files import TOOL_TEMPLATE, Checkpoint
from kvbaton.errors import SetupError
from kvbaton.text_files import read_text

MAX_CHARACTERS = 8 << 20
# By `model_type`, for the families that are published without a template.
BUILT_IN_TEMPLATES = {"deepseek_v32": Path(__file__).with_name("deepseek_v32.jinja")}


class PromptTooLong(Exception):
    """The rendered prompt would have more than MAX_CHARACTERS."""


def special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Returns `bos_token`, `eos_token` and the like, which a template gets as variables."""
    entries = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")
    named = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in entries.items()
        if name.endswith("_token")
    }
    return {name: value for name, value in named.items() if isinstance(value, str)}


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own filter, which escapes for HTML."""
    return _join(json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value))


def _join(pieces: Iterable[str]) -> str:
    """Joins up to a limit: indentation can make a text hundreds of times its request's size."""
    text = io.StringIO(newline="")
    for piece in pieces:
        if text.tell() + len(piece) > MAX_CHARACTERS:
            raise PromptTooLong
        text.write(piece)
    return text.getvalue()


def _read_override(override: str | Path) -> str:
    if isinstance(override, str) and ("{{" in override or "{%" in override):
        return override
    text = read_text(Path(override))
    if not text.strip():
        raise SetupError(f"the chat template {override} is empty")
    return text


def _read_own(checkpoint: Checkpoint) -> tuple[str | None, str | None]:
    """The model's template, and the one for requests with tools if it has a second."""
    path = checkpoint.folder / "chat_template.jinja"
    if path.exists():
        second = checkpoint.folder / TOOL_TEMPLATE
        return read_text(path), read_text(second) if second.exists() else None
    name = "tokenizer_config.json"
    if checkpoint.json(name).get("chat_template") is None:
        name = "chat_template.json"  # a multimodal model's processor has it
    text = checkpoint.json(name).get("chat_template")
    for_tools = None
    if isinstance(text, list) and all(isinstance(entry, dict) for entry in text):
        named = {str(entry.get("name")): entry.get("template") for entry in text}
        text = named.get("default")
        for_tools = named.get("tool_use")
    if not all(isinstance(each, str | None) for each in (text, for_tools)):
        raise SetupError(f"chat_template in {name} must be a text")
    return text, for_tools


class _GenerationTag(jinja2.ext.Extension):
    """Marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """A compiled template, and the second one for requests with tools if the model has that.

    Making one raises SetupError if it is not valid Jinja. Any thread may render it.
    """

    def __init__(self, text: str, tokens: dict[str, str], for_tools: str | None = None) -> None:
        self.text = for_tools or text  # searched for the markers of calls and reasoning
        self.takes_tools = bool(re.search(r"\{[{%][^}]*\btools\b", self.text))
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _tojson
        environment.globals["raise_exception"] = _raise_exception
        try:
            self._template = environment.from_string(text)
            self._for_tools = environment.from_string(for_tools) if for_tools else self._template
        except jinja2.TemplateSyntaxError as error:
            cause = f"line {error.lineno}: {error.message}"
            raise SetupError(f"the chat template is not valid Jinja, at {cause}") from error
        self.variables = jinja2.meta.find_undeclared_variables(environment.parse(self.text))
        self._defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **tokens}

    @classmethod
    def load(cls, checkpoint: Checkpoint, override: str | Path | None) -> "ChatTemplate | None":
        """`override` is a template, or a file that holds one, and replaces the model's own."""
        if override:
            return cls(_read_override(override), special_tokens(checkpoint))
        text, for_tools = _read_own(checkpoint)
        built_in = BUILT_IN_TEMPLATES.get(str(checkpoint.text_setting("model_type")))
        if built_in and not text:
            text = read_text(built_in)
        return cls(text, special_tokens(checkpoint), for_tools) if text else None

    def render(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], now: float | None = None
    ) -> str:
        """Raises PromptTooLong, or whatever the template itself raises.

        `now` is the time that the template's `strftime_now` tells, in seconds since 1970.
        """
        moment = datetime.now() if now is None else datetime.fromtimestamp(now)
        variables = {"strftime_now": lambda pattern: moment.strftime(pattern)} | variables
        template = self._for_tools if variables.get("tools") else self._template
        return _join(template.generate(self._defaults | variables | {"messages": messages}))
