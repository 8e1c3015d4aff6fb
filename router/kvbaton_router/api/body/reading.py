"""Receives a request's body within its limits, and gives up when the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from kvbaton_router.api.errors import ApiError, client_left

MAX_BODY_BYTES = 8 << 20
_BODY_TIMEOUT_S = 60

Result = TypeVar("Result")


async def read_body(request: Request, count_bytes: Callable[[int], None]) -> bytes:
    """Raises ApiError if the body is too large or too slow, or if the client leaves.

    `count_bytes` is told the size of each chunk, and may refuse it by raising ApiError too.
    """
    length = request.headers.get("content-length", "")
    announces_too_much = length.isdecimal() and int(length) > MAX_BODY_BYTES
    if announces_too_much and "expect" in request.headers:
        raise _too_large()  # this client waits for 100 Continue before it sends the body
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for chunk in request.stream():
                count_bytes(len(chunk))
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
    working = asyncio.ensure_future(work)
    # After the body, all that can still be received is the disconnection.
    leaving = asyncio.ensure_future(request.receive())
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
