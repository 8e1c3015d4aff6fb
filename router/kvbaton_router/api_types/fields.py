"""The base classes of request bodies. A field that is null counts as absent."""

from typing import Annotated, Any, ClassVar, TypeVar, overload

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kvbaton_router.api_types import schema_places

Json = dict[str, Any]
# For each unsupported field, the values that are accepted because they change nothing.
HarmlessValues = dict[str, tuple[Any, ...]]
Element = TypeVar("Element")
# A list whose validation ends at its first bad element. Describing a million would take too long.
Many = Annotated[list[Element], Field(fail_fast=True)]
TokenLimit = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
StopStrings = Annotated[Many[Annotated[str, Field(max_length=1024)]], Field(max_length=64)]
CacheSalt = Annotated[str, Field(max_length=1024)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


@overload
def without_nulls(data: Json) -> Json: ...
@overload
def without_nulls(data: Any) -> Any: ...
def without_nulls(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: value for name, value in data.items() if value is not None}
    return data


class UnsupportedField(ValueError):
    """Raised by a validator. Its argument, if it has one, is the field's path from there."""


class Fields(BaseModel):
    """A JSON object in a request.

    Types are strict. An unknown field is ignored, unless `unsupported` lists it. A subclass's own
    docstring appears in /openapi.json.
    """

    model_config = ConfigDict(strict=True, extra="ignore", allow_inf_nan=False)
    unsupported: ClassVar[HarmlessValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen_and_normalize(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = without_nulls(data)
        for name, harmless in cls.unsupported.items():
            is_given = name in data and data[name] not in harmless
            if is_given and name not in cls.model_fields:  # a subclass may support it
                raise UnsupportedField(name)
        # JSON does not tell 1.0 from 1.
        for name, value in data.items():
            if type(value) is float and value % 1 == 0 and abs(value) < 2**53:
                data[name] = int(value)
        return data


class ConstraintFields(Fields):
    """Fields among which clients put schemas. One in an unknown field is refused, not ignored."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_stray_constraint(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = {field.alias or name for name, field in cls.model_fields.items()}
            unknown = {name: value for name, value in data.items() if name not in known}
            if path := schema_places.stray_constraint(unknown):
                raise UnsupportedField(path)
        return data


class SamplingFields(Fields):
    """The sampling parameters that a request, or a model's generation_config.json, may set."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # -1 and 0 turn it off
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
