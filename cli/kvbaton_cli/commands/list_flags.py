"""Reads the values of flags that take several, as vLLM's do: `--api-key a b`.

In the flag's variable, the values are on separate lines.
"""

import os

import typer


def read_values(
    ctx: typer.Context, param: typer.CallbackParam, value: list[str] | None
) -> list[str]:
    """Typer's callback for a list flag. Each line is one value, as in a Secret made from a file."""
    given = value or []
    origin = ctx.get_parameter_source(str(param.name))
    if origin and origin.name == "ENVIRONMENT":  # Typer has split it at spaces too
        given = [os.environ[str(param.envvar)]]
        values = _split_lines(given[0])
    else:
        values = [each for text in given for each in _split_unless_json(text)]
    if any(given) and not values:  # a blank key must not open the API to everyone
        raise typer.BadParameter("it holds only white space")
    return list(dict.fromkeys(values))


def read_first_value(value: str | None) -> str | None:
    """Typer's callback for a flag with one value, whose variable may hold a list."""
    if not value:
        return value
    lines = _split_lines(value)
    return lines[0] if lines else ""


def _split_unless_json(text: str) -> list[str]:
    return [text] if text.startswith("{") and text.endswith("}") else _split_lines(text)


def _split_lines(text: str) -> list[str]:
    """Drops white space, and the byte order mark that some editors put in a file."""
    lines = (line.removeprefix("\ufeff").strip() for line in text.split("\n"))
    return [line for line in lines if line]
