"""What the routes that generate have in common."""

from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import msgspec
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from kvbaton_router.schema import places

MAX_CHOICES = 1024  # of one request: prompts times n

Json = dict[str, Any]
Element = TypeVar("Element")
# Describing each of a million bad elements would hold up the router.
Many = Annotated[list[Element], Field(fail_fast=True)]
Limit = Annotated[int, Field(ge=1)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stops = Annotated[Many[Annotated[str, Field(max_length=1024)]], Field(max_length=64)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def without_nulls(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: value for name, value in data.items() if value is not None}
    return data


class UnsupportedField(ValueError):
    pass


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore", allow_inf_nan=False)
    # Fields that would change the result, each with the values that would not. Any other unknown
    # field is accepted and ignored.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if isinstance(data := without_nulls(data), dict):
            for name, harmless in cls.unsupported.items():
                if name in data and data[name] not in harmless and name not in cls.model_fields:
                    raise UnsupportedField(name)
            # JSON does not tell 1.0 from 1.
            data |= {
                k: int(v)
                for k, v in data.items()
                if type(v) is float and v % 1 == 0 and abs(v) < 2**53
            }
        return data


class ConstraintFields(Fields):
    """Fields among which clients put schemas. One in an unknown field is refused, not ignored."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_stray_constraint(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = {field.alias or name for name, field in cls.model_fields.items()}
            unknown = {name: value for name, value in data.items() if name not in known}
            if path := places.stray_constraint(unknown):
                raise UnsupportedField(path)
        return data


class SamplingFields(Fields):
    """Those that pass into the record under their own names."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # -1 and 0 turn it off
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None


class NamedSchema(Fields):
    name: str = "response"
    schema_: Json = Field(default_factory=dict, alias="schema")
    strict: bool = True  # if false, keywords that cannot be enforced are passed over


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _find_schema(cls, data: Any) -> Any:
        return places.with_schema_in_place(without_nulls(data)) if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _needs_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs the field json_schema")
        if self.json_schema and self.json_schema.strict:
            places.refuse_buried_schema(self.json_schema.schema_)
        return self


def _not_buried(given: Json | str) -> Json | str:
    with suppress(msgspec.DecodeError, RecursionError):  # writing the grammar reports these
        schema = msgspec.json.decode(given, type=dict) if isinstance(given, str) else given
        places.refuse_buried_schema(schema)
    return given


_StrictSchema = Annotated[Json | str, AfterValidator(_not_buried)]
Options = Annotated[Many[str], Field(min_length=1)]


class StructuredOutputs(ConstraintFields):
    unsupported = {"grammar": (), "structural_tag": (), "whitespace_pattern": ()}

    json_: _StrictSchema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Options | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_bare_schema(cls, data: Any) -> Any:
        if places.is_schema(data) and data.keys().isdisjoint(["json", "regex", "choice"]):
            raise ValueError("a schema must be in its field json")
        return data


class GenerationRequest(SamplingFields, ConstraintFields):
    unsupported = {
        "allowed_token_ids": (),
        "audio": (),
        "background": (False,),
        "bad_words": ([],),
        "best_of": (1,),
        "chat_template": (),
        "context_management": ([],),
        "continue_final_message": (False,),
        "conversation": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "guided_grammar": (),
        "guided_whitespace_pattern": (),
        "include_stop_str_in_output": (False,),
        "logits_processors": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "n": (1,),
        "previous_response_id": (),
        "prompt": (),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "response_format": ({"type": "text"},),
        "skip_special_tokens": (True,),
        "structural_tag": (),
        "suffix": ("",),
        "tools": ([],),
        "truncate_prompt_tokens": (),
        "truncation": ("disabled",),
        "use_beam_search": (False,),
        "web_search_options": (),
    }

    model: str | None = None
    stop: Annotated[_Stops, BeforeValidator(_listed, _Stops | str)] = Field(default_factory=list)
    stop_token_ids: Annotated[Many[int], Field(max_length=1024)] = Field(default_factory=list)
    ignore_eos: bool = False
    logit_bias: Annotated[
        dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024, fail_fast=True)
    ] = Field(default_factory=dict)
    stream: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    guided_json: _StrictSchema | None = None
    guided_regex: str | None = None
    guided_choice: Options | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(GenerationRequest):
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: bool = False

    @model_validator(mode="after")
    def _keeps_every_choice(self) -> Self:
        if self.best_of not in (None, self.n):
            raise UnsupportedField("best_of")
        return self

    @property
    def alternatives(self) -> int | None:
        """How many to report beside each token; None for no logprobs."""
        raise NotImplementedError
