"""Tells MODEL from the values of list flags, since it may come before the flags or after them."""

import os
import re

import typer

from kvbaton_cli.commands.command_line import Use

MODEL_VARIABLE = "KVBATON_MODEL"
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
# It quotes no word, since any of them may be a key.
_UNCLEAR_MODEL = (
    "It is unclear whether a word after a flag is a value or MODEL (an existing folder or "
    "owner/name). Put MODEL before the flags, or repeat the flag for each value, as in "
    "--api-key A --api-key B."
)
_LATE_MODEL = (
    "A word belongs to no flag. Several models must all come before the flags, and a switch takes "
    "no value."
)
_KEY_LIKE_MODEL = (
    "warning: a word after --api-key looks like a model, and is taken as a key. Put all models "
    "before the flags, or give that key its own --api-key."
)


def check_models(arguments: list[str], words: list[str], uses: list[Use]) -> None:
    """A stray key must not become a model, nor a late model a key without notice."""
    if len(arguments) > 1 and words[: len(arguments)] != arguments:
        raise typer.BadParameter(_LATE_MODEL, param_hint="MODEL")
    later_keys = [word for use in uses if use.flag == "--api-key" for word in use.values[1:]]
    if any(map(_is_folder_or_hub_name, later_keys)):
        typer.echo(_KEY_LIKE_MODEL, err=True)


def find_use_ending_in_model(uses: list[Use]) -> Use | None:
    """The use whose last word is MODEL, if any. docs/running.md has a table of the cases.

    It raises a usage error when in doubt, since a mistake could make the model's name an API key.
    """
    default_model = os.environ.get(MODEL_VARIABLE)
    # The first word after a flag is always its value.
    extra_words = [(use, word) for use in uses for word in use.values[1:]]
    if not extra_words:
        return None
    if len(extra_words) == 1 and not default_model:
        use, _ = extra_words[0]
        return use
    candidates = [
        (use, word) for use, word in extra_words if _may_be_model(use.flag, word, default_model)
    ]
    if default_model and not candidates:
        return None
    if len(candidates) == 1:
        use, word = candidates[0]
        # Only a command that has one value for each flag overrides the variable.
        may_override = not default_model or len(extra_words) == 1
        is_model = word == default_model or (may_override and _is_folder_or_hub_name(word))
        if is_model and word == use.values[-1]:
            return use
    raise typer.BadParameter(_UNCLEAR_MODEL, param_hint="MODEL")


def _may_be_model(flag: str, word: str, default_model: str | None) -> bool:
    if flag == "--lora-modules" and ("=" in word or word.startswith("{")):
        return False
    if word == default_model:
        return flag != "--served-model-name"  # where it is one of the model's names
    looks_like_path = "/" in word and "://" not in word
    return looks_like_path or _is_folder_or_hub_name(word)


def _is_folder_or_hub_name(word: str) -> bool:
    return os.path.isdir(os.path.expanduser(word)) or bool(_HUB_NAME.fullmatch(word))  # noqa: PTH111, PTH112
