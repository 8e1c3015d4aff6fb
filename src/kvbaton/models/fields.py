"""Typed reading of the settings in a config.json. A ValueError names the one at fault."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

Settings = dict[str, Any]
Count = Annotated[int, Meta(ge=0)]
Size = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]


def without_nulls(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if value is not None}


def field(settings: Settings, name: str, kind: Any, default: Any = None) -> Any:
    if name not in settings and default is None:
        raise ValueError(f"{name} is missing")
    try:
        return msgspec.convert(settings.get(name, default), kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name}: {error}") from error


def refuse_other_values(settings: Settings, fixed: Settings) -> None:
    for name, value in fixed.items():
        if settings.get(name, value) != value:
            raise ValueError(f"{name} = {settings[name]!r} is not supported")
