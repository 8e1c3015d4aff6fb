"""From the bytes of a request's body to its validated fields."""

import codecs
from typing import Any, TypeVar

import msgspec
import pydantic

from kvbaton_router.api.errors import ApiError, bad_request
from kvbaton_router.api_types.fields import Fields, Json, UnsupportedField

_MAX_DEPTH = 100
_MAX_BRACKETS = 500_000  # decoding holds up every stream, and lists and objects cost the most
_MAX_MESSAGE_CHARACTERS = 500  # pydantic quotes an unknown type or role in full
_TOO_DEEP = f"the body's JSON is nested too deeply: the limit is {_MAX_DEPTH} levels"

Parsed = TypeVar("Parsed", bound=Fields)


def parse(body: bytes, request_type: type[Parsed]) -> Parsed:
    """Raises ApiError. The Content-Type is not looked at, since `curl -d` sends the wrong one."""
    return validate(decode(body), request_type)


def decode(body: bytes) -> Json:
    """Raises ApiError."""
    data = _decode_object(body)
    _check_depth(data)
    return data


def validate(data: Json, request_type: type[Parsed]) -> Parsed:
    """Raises ApiError."""
    try:
        return request_type.model_validate(data)
    except pydantic.ValidationError as error:
        raise describe_invalid(error) from None


def _decode_object(body: bytes) -> Json:
    if body.count(b"[") + body.count(b"{") > _MAX_BRACKETS:
        raise bad_request(None, f"the body has more than {_MAX_BRACKETS} opening brackets")
    try:
        if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            body = body.decode("utf-16").encode()
        data = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except UnicodeError:
        raise bad_request(None, "the body is not valid JSON: it is not UTF-8") from None
    except RecursionError:
        raise bad_request(None, _TOO_DEEP) from None
    except ValueError as error:
        raise bad_request(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise bad_request(None, "the body must be a JSON object")
    return data


def _check_depth(data: Json) -> None:
    level: list[Any] = [data]  # the objects and lists at one depth
    for _ in range(_MAX_DEPTH):
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in contents for value in values if type(value) in (dict, list)]
        if not level:
            return
    raise bad_request(None, _TOO_DEEP)


def describe_invalid(error: pydantic.ValidationError) -> ApiError:
    """Turns the first of pydantic's errors into one that names the field by its path."""
    fault = error.errors(include_input=False, include_url=False)[0]
    # The last part of a union's error is the branch that was tried.
    path = [part for part in fault["loc"] if part not in ("dict[str,any]", "[key]")]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, UnsupportedField):
        param = _spell_path([*path, *cause.args])
        return bad_request(param, f"{param} is not supported", "unsupported_parameter")
    param = _spell_path(path)
    message = cause or fault["msg"][:_MAX_MESSAGE_CHARACTERS]
    return bad_request(param or None, f"{param or 'the body'}: {message}")


def _spell_path(path: list[int | str]) -> str:
    """Gives, for example, `messages[0].content`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in path)
    return "".join(parts).lstrip(".")
