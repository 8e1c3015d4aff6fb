"""Lays out `--help` as plain text, which reads the same on a terminal and through a pipe.

Typer's own layouts do not do: the plain one has no groups and breaks a flag's name at a hyphen, and
the one with tables cuts long names short. Typer's commands and parameters have no public types.
"""

import inspect
import shutil
import textwrap
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from kvbaton_cli.commands.help.pages import PAGES, ROOT_PAGE, Groups, Page

_MIN_WIDTH = 60
_MAX_WIDTH = 120
_FLAG_COLUMN_WIDTH = 32
_COMMAND_COLUMN_WIDTH = 14
_PLACEHOLDERS = {int: "N", float: "NUMBER", Path: "FILE"}
_SWITCHES_NOTE = "Each switch has a form with --no- that turns it off."


def root_help(root: Any) -> str:
    rows = {
        name: _row(name, _paragraphs(command.help)[0], _COMMAND_COLUMN_WIDTH)
        for name, command in root.commands.items()
        if not command.hidden
    }
    return _join(
        "Usage: kvbaton COMMAND [FLAGS]",
        *map(_fill, _paragraphs(root.help)),
        _examples(ROOT_PAGE),
        *_sections(rows, ROOT_PAGE.groups, "Other commands"),
        _fill("`kvbaton COMMAND --help` lists a command's flags. --version shows the release."),
    )


def command_help(command: Any) -> str:
    page = PAGES[command.name]
    types = get_type_hints(command.callback)
    flags = [each for each in command.params if each.param_type_name == "option"]
    flag_rows = {
        flag.opts[0].removeprefix("--"): _row(_spelling(flag, types[flag.name]), _explanation(flag))
        for flag in flags
    }
    argument_rows = [_row(each.metavar, each.help) for each in _arguments(command)]
    return _join(
        f"Usage: kvbaton {command.name} {' '.join(usage_pieces(command))}",
        *map(_fill, _paragraphs(command.help)),
        _examples(page),
        _section("Arguments", argument_rows),
        *_sections(flag_rows, page.groups, "Other flags" if page.groups else "Flags"),
        _fill(_closing_note(flags)),
    )


def usage_pieces(command: Any) -> list[str]:
    """The words that follow the command's name in its usage line."""
    names = [each.metavar if each.required else f"[{each.metavar}]" for each in _arguments(command)]
    return [*names, "[FLAGS]"]


def _arguments(command: Any) -> list[Any]:
    return [each for each in command.params if each.param_type_name == "argument"]


def _spelling(flag: Any, value_type: Any) -> str:
    """The flag as a user writes it. Only a switch that is on by default shows its --no- form."""
    if flag.is_flag:
        return ", ".join([*flag.opts, *flag.secondary_opts] if flag.default else flag.opts)
    spelling = f"{', '.join(flag.opts)} {flag.metavar or _placeholder(value_type)}"
    return f"{spelling}..." if flag.multiple else spelling


def _placeholder(value_type: Any) -> str:
    if get_origin(value_type) is Literal:
        return "{" + ",".join(get_args(value_type)) + "}"
    if isinstance(value_type, type) and issubclass(value_type, Enum):
        return "{" + ",".join(choice.value for choice in value_type) + "}"
    if inner_types := get_args(value_type):  # as in `int | None`
        return _placeholder(inner_types[0])
    return _PLACEHOLDERS.get(value_type, "TEXT")


def _explanation(flag: Any) -> str:
    if flag.required:
        return f"{flag.help} Required."
    default = _default(flag)
    return f"{flag.help} Default: {default}." if default else str(flag.help)


def _default(flag: Any) -> str:
    if isinstance(flag.show_default, str):
        return flag.show_default
    match flag.default:
        case None:
            return ""
        case bool(is_on):
            return "on" if is_on else "off"
        case float(number):
            return f"{number:g}"
        case Enum(value=value) | value:
            return str(value)


def _closing_note(flags: list[Any]) -> str:
    example = flags[0]
    note = f"Each flag also has a variable, such as {example.envvar} for {example.opts[0]}."
    return f"{note} {_SWITCHES_NOTE}" if any(flag.is_flag for flag in flags) else note


def _examples(page: Page) -> str:
    title = "Examples" if len(page.examples) > 1 else "Example"
    return _section(title, [f"  {example}" for example in page.examples])


def _sections(rows: Mapping[str, str], groups: Groups, title_of_rest: str) -> list[str]:
    """Sorts the rows into the groups by their names. Those that no group names come last."""
    rest = dict(rows)
    sections = []
    for title, names in groups.items():
        sections.append(_section(title, [rest.pop(name) for name in names.split() if name in rest]))
    return [*sections, _section(title_of_rest, list(rest.values()))]


def _section(title: str, rows: list[str]) -> str:
    return "\n".join([f"{title}:", *rows]) if rows else ""


def _row(name: str, text: str, column_width: int = _FLAG_COLUMN_WIDTH) -> str:
    """A name with its text beside it, or below it if the name is too long for its column."""
    label = f"  {name}  "
    indented = _fill(text, indent=" " * column_width)
    if len(label) > column_width:
        return f"{label.rstrip()}\n{indented}"
    return label + indented[len(label) :]


def _fill(text: str, indent: str = "") -> str:
    columns = shutil.get_terminal_size().columns
    return textwrap.fill(
        text,
        width=min(max(columns, _MIN_WIDTH), _MAX_WIDTH),
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _paragraphs(docstring: str) -> list[str]:
    return inspect.cleandoc(docstring).split("\n\n")


def _join(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
