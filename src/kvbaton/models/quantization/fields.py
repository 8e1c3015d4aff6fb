"""Reads the settings that several publishers have. A ValueError names the one at fault."""

import re
from collections.abc import Collection
from typing import Annotated, Any

from msgspec import Meta

from kvbaton.kernels.formats import Encoding
from kvbaton.models.fields import Settings, field, without_nulls
from kvbaton.models.quantization.rules import Modules, within

_INTEGERS = {4: Encoding.UINT4, 8: Encoding.UINT8}


def section(settings: Settings, name: str) -> Settings:
    """An object that is absent reads as an empty one."""
    return without_nulls(field(settings, name, dict[str, Any], {}))


def choice(settings: Settings, name: str, allowed: Collection[str], default: str | None) -> str:
    """Returns the value in lower case. Without a default, the setting is required."""
    value: str = field(settings, name, str, default)
    if value.lower() not in allowed:
        raise ValueError(f"{name} = {value!r} is not supported; these are: {', '.join(allowed)}")
    return value.lower()


def refuse_if_set(settings: Settings, *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise ValueError(f"{name} is not supported")


def integer_encoding(settings: Settings, name: str, default: int | None = None) -> Encoding:
    bits = field(settings, name, int, default)
    if bits not in _INTEGERS:
        raise ValueError(f"{name} = {bits} is not supported; integers must have 4 or 8 bits")
    return _INTEGERS[bits]


def group_size(settings: Settings, default: int) -> int | None:
    """Returns None for -1, which makes a whole row one group."""
    size: int = field(settings, "group_size", Annotated[int, Meta(ge=-1)], default)
    if size == 0:
        raise ValueError("group_size must be positive, or -1 for a whole row")
    return None if size == -1 else size


def unconverted_modules(settings: Settings) -> Modules:
    """Reads the list of unquantised modules, under transformers' name for it and under vLLM's."""
    entries = field(settings, "modules_to_not_convert", list[str], [])
    entries += field(settings, "ignored_layers", list[str], [])
    return within(map(_as_expression, entries))


def _as_expression(entry: str) -> str:
    """transformers takes an entry as a regular expression, and others write wildcards in it."""
    try:
        re.compile(entry)
    except re.error:
        return from_wildcards(entry)
    return entry


def from_wildcards(entry: str) -> str:
    """Returns the regular expression for a name in which `*` stands for any text."""
    return re.escape(entry).replace(r"\*", ".*")
