"""Flags that take several values in a row, as vLLM's do: `--api-key a b`.

Typer knows only the repeated form, `--api-key a --api-key b`, so rows are rewritten into that.
"""

import os
import re
from itertools import takewhile
from typing import Any

from typer.core import TyperCommand

MODEL_VARIABLE = "KVBATON_MODEL"
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")


class CommandWithRows(TyperCommand):
    """A command whose list flags each take all the words up to the next flag.

    MODEL may follow the flags, as in `serve --api-key K MODEL`. So if the command has no other
    argument, the last word of a row is the model.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        params: list[Any] = self.get_params(ctx)
        options = {name: each for each in params for name in each.opts if name.startswith("-")}
        rows: list[tuple[str, list[str]]] = []
        others: list[str] = []
        has_argument = False
        rest = list(args)
        while rest and rest[0] != "--":
            word = rest.pop(0)
            name, equals, value = word.partition("=")
            option = options.get(name)
            if option is None or option.is_flag:
                has_argument |= not word.startswith("-")
                others.append(word)
            elif not equals and not rest:  # Typer says that the value is missing
                others.append(word)
            elif not option.multiple:
                others += [word] if equals else [word, rest.pop(0)]
            elif equals:
                rows.append((name, [value]))
            else:
                row = [rest[0], *takewhile(lambda each: not each.startswith("-"), rest[1:])]
                del rest[: len(row)]
                rows.append((name, row))
        has_argument |= len(rest) > 1
        if not has_argument and (ending := _row_with_model([row for _, row in rows])):
            others.insert(0, ending.pop())
        repeated = [f"{name}={value}" for name, row in rows for value in row]
        return super().parse_args(ctx, repeated + others + rest)


def _row_with_model(rows: list[list[str]]) -> list[str] | None:
    """Where there is a choice, the model is a folder, or else has the form of a hub's name."""
    candidates = [row for row in reversed(rows) if len(row) > 1]
    folders = [row for row in candidates if os.path.isdir(row[-1])]  # noqa: PTH112
    hub_names = [row for row in candidates if _HUB_NAME.fullmatch(row[-1])]
    any_word = [] if os.environ.get(MODEL_VARIABLE) else candidates
    return next(iter(folders + hub_names + any_word), None)
