"""Items as they are stored, and as /input_items lists them.

An input item is stored as its client sent it, with an id. So a conversation that is continued from
the store gives the same prompt as one that is sent again in full.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec

from kvbaton_router.api.stored.errors import not_found
from kvbaton_router.api_types.fields import Json, without_nulls
from kvbaton_router.store.types import Item

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_TEXT_PARTS = ("text", "input_text", "output_text")


def input_item(given: Json, response_id: str, index: int) -> Item:
    item_id = given.get("id")
    if not item_id or not isinstance(item_id, str):
        prefix = _ID_PREFIXES.get(given.get("type") or "message", "item")
        digest = hashlib.sha256(f"{response_id}-input-{index}".encode()).hexdigest()
        item_id = f"{prefix}_{digest[:32]}"
    return Item(msgspec.json.encode(given | {"id": item_id}), item_id)


def output_item(item: Json) -> Item:
    """Only the response's own body keeps the logprobs, which are most of its size."""
    if item["type"] == "message":
        item = item | {"content": [part | {"logprobs": []} for part in item["content"]]}
    return Item(msgspec.json.encode(item), item["id"])


def as_array(bodies: Sequence[bytes]) -> bytes:
    return b"[%b]" % b",".join(bodies)


def list_page(array: bytes, *, after: str | None, limit: int, is_ascending: bool) -> bytes:
    """`array` has all items, oldest first. Raises ApiError if `after` is none of them."""
    items: list[Json] = msgspec.json.decode(array)
    _make_ids_unique(items)
    if not is_ascending:
        items.reverse()
    if after is not None:
        ids = [item["id"] for item in items]
        if after not in ids:
            raise not_found("item", after, "after")
        items = items[ids.index(after) + 1 :]
    page = [_in_full_form(item) for item in items[:limit]]
    listing = {
        "object": "list",
        "data": page,
        "has_more": len(items) > limit,
        "first_id": page[0]["id"] if page else "",
        "last_id": page[-1]["id"] if page else "",
    }
    return msgspec.json.encode(listing)


def _make_ids_unique(items: list[Json]) -> None:
    """A client may send an item twice, and would then go through the same pages for ever."""
    seen = set()
    for index, item in enumerate(items):
        while item["id"] in seen:
            item["id"] += f"_{index}"
        seen.add(item["id"])


def _in_full_form(item: Json) -> Json:
    """Fills in what a request may leave out, and the specification requires of a listed item."""
    item = {"type": "message", "status": "completed"} | without_nulls(item)
    if item["type"] == "message":
        is_output = item["role"] == "assistant"
        parts = _as_parts(item["content"])
        return item | {"content": [_message_part(part, is_output=is_output) for part in parts]}
    if item["type"] == "reasoning":
        texts = [part.get("text") or "" for part in _as_parts(item.get("content", []))]
        content = [{"type": "reasoning_text", "text": text} for text in texts]
        return {"summary": []} | item | {"content": content}
    return item


def _as_parts(content: Any) -> list[Json]:
    parts = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _message_part(part: Json, *, is_output: bool) -> Json:
    part = without_nulls(part)
    if part.get("type") not in _TEXT_PARTS:
        return part
    if is_output:
        return {"text": "", "annotations": [], "logprobs": []} | part | {"type": "output_text"}
    return {"type": "input_text", "text": part.get("text", "")}
