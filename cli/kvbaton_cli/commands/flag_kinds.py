"""How a flag is declared, and how the values of its less plain kinds are read."""

import json
import re
from collections.abc import Iterable
from typing import Any

import typer

from kvbaton_cli.commands.list_flags import read_first_value, read_values
from kvbaton_cli.commands.vllm.spelling import json_or_text, parse_count

_CHECKPOINT_FORMATS = (
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "fp8",
    "gptq",
    "gptq_marlin",
    "modelopt",
    "modelopt_fp4",
    "moe_wna16",
    "mxfp4",
)


def flag(
    name: str, description: str, *, switch: bool = False, vllm_name: str = "", **options: Any
) -> Any:
    """Declares --NAME, and for a switch --no-NAME too. `options` are those of `typer.Option`."""
    spellings = [f"--{name}/--no-{name}" if switch else f"--{name}"]
    if vllm_name:
        spellings.append(f"--{vllm_name}")
    return typer.Option(*spellings, envvar=variable_of(name), help=description, **options)


def tokens_flag(name: str, description: str, *, minimum: int, **options: Any) -> Any:
    """A number of tokens, which may be written as 32k. As in vLLM, auto and -1 mean the default."""

    def parse(text: str) -> int | None:
        if text.strip().lower() in ("auto", "-1"):
            return None
        try:
            count = parse_count(text)
        except ValueError:
            raise typer.BadParameter(f"{text!r} is not a number such as 8192, 8k or 8K") from None
        if count < minimum:
            raise typer.BadParameter(f"{count} is less than {minimum}")
        return count

    return flag(name, description, parser=parse, metavar="TOKENS", **options)


def json_flag(name: str, description: str) -> Any:
    """Its value stays a text, which is known to hold a JSON object."""

    def check(text: str | None) -> str | None:
        if not text:
            return None
        value = json_or_text(text)
        if not isinstance(value, dict):
            raise typer.BadParameter("""it needs a JSON object, as in '{"key": 1}'""")
        return json.dumps(value)

    return flag(name, description, callback=check, metavar="JSON")


def client_flag(name: str, description: str, **options: Any) -> Any:
    """A client's flag, whose variable may hold the server's several values. It takes the first."""
    return flag(name, description, callback=read_first_value, **options)


def parser_flag(name: str, what_the_model_does: str, parsers: Iterable[str]) -> Any:
    choices = ", ".join(parsers)

    def check(value: str) -> str:
        if value not in ("auto", *parsers):
            raise typer.BadParameter(f"{value!r} is not one of auto, {choices}")
        return value

    description = (
        f"How the model {what_the_model_does}: {choices}. With auto, its template decides."
    )
    return flag(name, description, callback=check, metavar="NAME")


def variable_of(flag_name: str) -> str:
    return "KVBATON_" + flag_name.upper().replace("-", "_")


def check_quantization(name: str) -> str:
    """vLLM's users also name the format of a quantised checkpoint, which changes nothing here."""
    if name not in ("none", "int8", *_CHECKPOINT_FORMATS):
        advice = "use int8 for 16-bit weights, or a checkpoint of docs/quantization.md and no flag"
        raise typer.BadParameter(f"{name!r} is not supported; {advice}")
    return name


def read_origins(
    ctx: typer.Context, param: typer.CallbackParam, value: list[str] | None
) -> list[str]:
    """Puts origins in the form that browsers send, since they are compared as text."""
    origins = [line.lower().removesuffix("/") for line in read_values(ctx, param, value)]
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*,\s]+", origin):
            raise typer.BadParameter(f"{origin!r} is neither * nor like https://example.com:8443")
    return origins
