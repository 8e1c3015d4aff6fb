"""Flags that take several values in a row, as vLLM's do: `--api-key a b`.

Typer knows only the repeated form, `--api-key a --api-key b`, so rows are rewritten into that.
"""

import os
import re
from itertools import takewhile
from typing import Any

from typer import BadParameter
from typer.core import TyperCommand

MODEL_VARIABLE = "KVBATON_MODEL"
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
# It quotes no word, since any of them may be a key.
_UNCLEAR_MODEL = (
    "It is unclear whether a word after a flag is a value or MODEL (an existing folder or "
    "owner/name). Put MODEL before the flags, or repeat the flag for each value, as in "
    "--api-key A --api-key B."
)


class CommandWithRows(TyperCommand):
    """A command whose list flags each take all the words up to the next flag.

    MODEL may follow the flags, as in `serve --api-key K MODEL`. So if the command has no other
    argument, the last word of a row may be the model.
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
        if not has_argument and (ending := _row_with_model(rows)):
            others.insert(0, ending.pop())
        repeated = [f"{name}={value}" for name, row in rows for value in row]
        return super().parse_args(ctx, repeated + others + rest)


def _row_with_model(rows: list[tuple[str, list[str]]]) -> list[str] | None:
    """The row that ends in MODEL, if any. A wrong guess could make the model's name a key."""
    default = os.environ.get(MODEL_VARIABLE)
    further = [(name, row, word) for name, row in rows for word in row[1:]]
    if len(further) == 1 and not default:
        return further[0][1]
    suspects = [
        (row, word)
        for name, row, word in further
        if (word == default or _is_model(word) or ("/" in word and "://" not in word))
        and (name, word) != ("--served-model-name", default)
    ]
    if not further or (default and not suspects):
        return None
    if len(suspects) == 1:
        row, word = suspects[0]
        # Only a command that has one value for each flag overrides the variable.
        may_be_given = not default or len(further) == 1
        if word == row[-1] and (word == default or (may_be_given and _is_model(word))):
            return row
    raise BadParameter(_UNCLEAR_MODEL, param_hint="MODEL")


def _is_model(word: str) -> bool:
    return os.path.isdir(os.path.expanduser(word)) or bool(_HUB_NAME.fullmatch(word))  # noqa: PTH111, PTH112
