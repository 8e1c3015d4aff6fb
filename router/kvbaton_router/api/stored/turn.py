"""A request that may refer to stored responses, and the stateless request that it means."""

import re
from typing import TYPE_CHECKING, Any

import msgspec

from kvbaton_router.api.admission import Ticket
from kvbaton_router.api.body.parsing import validate
from kvbaton_router.api.body.reading import MAX_BODY_BYTES
from kvbaton_router.api.dialects.responses.request import StateFields
from kvbaton_router.api.errors import ApiError, bad_request, too_long
from kvbaton_router.api.stored.errors import is_response_id, needs_store, not_found
from kvbaton_router.api.stored.items import input_item
from kvbaton_router.api_types.conversation import MAX_MESSAGES
from kvbaton_router.api_types.fields import Json
from kvbaton_router.store.errors import TooLargeError
from kvbaton_router.store.types import IN_PROGRESS, Item, NewResponse

if TYPE_CHECKING:
    from kvbaton_router.store.store import Store

_PREVIOUS = "previous_response_id"
_PLACE_IN_INPUT = re.compile(r"input\[(\d+)\]")


def without_state(data: Json) -> Json:
    """For a router with no store, which ignores `store`. Raises ApiError if it needs one."""
    if data.get("background"):
        raise needs_store("background", "background")
    if data.get(_PREVIOUS) is not None:
        raise needs_store(_PREVIOUS, _PREVIOUS)
    if references := _find_references(data.get("input")):
        raise needs_store(f"input[{min(references)}].type", "item_reference")
    return {name: value for name, value in data.items() if name not in StateFields.model_fields}


class Turn:
    """One request to a router that has a store. Making it raises ApiError for a bad one.

    If it `needs_expanding`, await `look_up` and go on with the `expanded` body, and otherwise go on
    with `fields`. Only `look_up` needs the event loop.
    """

    def __init__(self, data: Json) -> None:
        state = validate(data, StateFields)
        if state.background and state.store is False:
            raise bad_request("store", "a background response must be stored; leave store out")
        self.is_stored = state.store is not False
        self.is_stored_by_default = state.store is None
        self.is_background = state.background
        self.wants_stream = data.get("stream") is True
        self.fields = data | {"store": self.is_stored}
        if self.is_background and data.get("stream") in (None, False):
            self.fields["stream"] = True  # the store is its client

        self._previous_id = state.previous_response_id
        self._given = _as_items(data.get("input"))
        self._references = _find_references(self._given)
        self._history: list[bytes] = []
        self._found: dict[str, bytes] = {}  # by the item's id
        has_references = self._previous_id is not None or bool(self._references)
        self.needs_expanding = has_references or self.is_background
        if self.needs_expanding:
            # Encoding takes time, which is better spent on this thread than on the event loop.
            self._encoded_given = [msgspec.json.encode(item) for item in self._given]
            self._encoded_fields = {
                name: msgspec.Raw(msgspec.json.encode(value))
                for name, value in self.fields.items()
                if name != "input"
            }

    async def look_up(self, store: "Store", ticket: Ticket) -> None:
        """What it finds counts as a part of the ticket's body. Raises ApiError and StoreError."""
        tenant = ticket.tenant.name
        try:
            if self._previous_id is not None:
                self._history = await _load_history(store, tenant, self._previous_id)
                _count(self._history, ticket)
            if self._references:
                self._found = await store.find_items(tenant, set(self._references.values()))
        except TooLargeError as error:
            raise too_long("input", str(error)) from None
        for index, item_id in self._references.items():
            if item_id not in self._found:
                raise not_found("item", item_id, f"input[{index}].id")
        _count([self._found[item_id] for item_id in self._references.values()], ticket)

    def expanded(self) -> bytes:
        """Raises ApiError if that body would be too large to be sent."""
        items = list(self._history)
        for index, encoded in enumerate(self._encoded_given):
            is_reference = index in self._references
            items.append(self._found[self._references[index]] if is_reference else encoded)
        _check_size(items)
        raw_items = [msgspec.Raw(item) for item in items]
        return msgspec.json.encode(self._encoded_fields | {"input": raw_items})

    def as_sent(self, error: ApiError) -> ApiError:
        """An error about the expanded input counts items as the client does."""
        place = _PLACE_IN_INPUT.match(error.param or "")
        if not place or not self._history:
            return error
        index = int(place[1]) - len(self._history)
        param = place.string.replace(place[0], f"input[{index}]", 1) if index >= 0 else _PREVIOUS
        message = str(error).replace(place.string, param, 1)
        return ApiError(error.status, message, param=param, code=error.code)

    def to_store(self, tenant: str, response_id: str) -> NewResponse:
        """The request must have proved valid. A copy made by a reference cannot be referred to."""
        items = [
            Item(self._found[self._references[index]])
            if index in self._references
            else input_item(given, response_id, index)
            for index, given in enumerate(self._given)
        ]
        history = [Item(body) for body in self._history]
        return NewResponse(
            id=response_id,
            tenant=tenant,
            input=items,
            previous_id=self._previous_id,
            history=history,
        )


def _count(items: list[bytes], ticket: Ticket) -> None:
    _check_size(items)  # first, since a client would retry the other refusal in vain
    ticket.count_body_bytes(sum(map(len, items)))


def _check_size(items: list[bytes]) -> None:
    if sum(map(len, items)) > MAX_BODY_BYTES:
        raise too_long("input", f"with its stored items it has over {MAX_BODY_BYTES >> 20} MiB")


async def _load_history(store: "Store", tenant: str, response_id: str) -> list[bytes]:
    found = await store.conversation(tenant, response_id) if is_response_id(response_id) else None
    if found is None:
        raise not_found("previous response", response_id, _PREVIOUS)
    if found.status == IN_PROGRESS:
        message = "the previous response is still in progress; wait for its end, or cancel it"
        raise bad_request(_PREVIOUS, message, "previous_response_in_progress")
    return found.input + found.output


def _as_items(given: Any) -> list[Any]:
    """A request that continues a response needs no input of its own."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if given is not None and not isinstance(given, list):
        raise bad_request("input", "input: Input should be a string or a list")
    return given or []


def _find_references(items: Any) -> dict[int, str]:
    """Returns the id of each, by its index. A reference may be nothing but an id."""
    if not isinstance(items, list):
        return {}
    if len(items) >= MAX_MESSAGES:
        raise bad_request("input", f"input: List should have at most {MAX_MESSAGES - 1} items")
    references = {}
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            continue
        is_bare = [name for name, value in item.items() if value is not None] == ["id"]
        if is_bare or item.get("type") == "item_reference":
            if not isinstance(item.get("id"), str):
                param = f"input[{index}].id"
                raise bad_request(param, f"{param}: an item_reference needs an id, as a string")
            references[index] = item["id"]
    return references
