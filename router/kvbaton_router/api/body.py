"""From the bytes of a request to its checked fields."""

import asyncio
import codecs
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
import pydantic
from starlette.requests import ClientDisconnect, Request

from kvbaton_router.api.errors import ApiError, bad_request, client_left
from kvbaton_router.schema.common import Fields, UnsupportedField

MAX_BODY_BYTES = 8 << 20
MAX_DEPTH = 100
_MAX_BRACKETS = 500_000  # decoding holds up every stream, and lists and objects cost the most
_BODY_TIMEOUT_S = 60
_TOO_DEEP = f"the body's JSON is nested too deeply: the limit is {MAX_DEPTH} levels"

Parsed = TypeVar("Parsed", bound=Fields)
Result = TypeVar("Result")


async def read_body(request: Request, hold: Callable[[int], None]) -> bytes:
    """`hold` is told the size of each part, and may refuse it."""
    body, length = bytearray(), request.headers.get("content-length", "")
    if length.isdecimal() and int(length) > MAX_BODY_BYTES and "expect" in request.headers:
        raise _too_large()  # this client waits before it sends
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for chunk in request.stream():
                hold(len(chunk))
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise _too_large()
    except ClientDisconnect:
        raise client_left() from None
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_BODY_TIMEOUT_S} s") from None
    return bytes(body)


async def while_connected(request: Request, work: Awaitable[Result]) -> Result:
    """Cancels the work if the client leaves first. The body must have been read."""
    # After the body, all that can still be received is the disconnection.
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when="FIRST_COMPLETED")
        if not working.done():
            raise client_left()
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _too_large() -> ApiError:
    return ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")


def parse(body: bytes, kind: type[Parsed]) -> Parsed:
    """The Content-Type is not looked at: `curl -d` sends the wrong one."""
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
    _check_depth(data)
    try:
        return kind.model_validate(data)
    except pydantic.ValidationError as error:
        raise describe_invalid(error) from None


def _check_depth(data: object) -> None:
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for each in members for v in each if type(v) in (dict, list)]):
            return
    raise bad_request(None, _TOO_DEEP)


def describe_invalid(error: pydantic.ValidationError) -> ApiError:
    fault = error.errors(include_input=False, include_url=False)[0]
    # The last step of a union's error is the branch that was tried.
    path = [step for step in fault["loc"] if step not in ("dict[str,any]", "[key]")]
    cause = fault.get("ctx", {}).get("error")
    path += cause.args if isinstance(cause, UnsupportedField) else ()
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path)
    param = "".join(steps).lstrip(".")
    if isinstance(cause, UnsupportedField):
        return bad_request(param, f"{param} is not supported", "unsupported_parameter")
    return bad_request(param or None, f"{param or 'the body'}: {cause or fault['msg']}")
