"""A request as its client sends it, for /openapi.json. The dialect sees only the expanded one."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from kvbaton_router.api.dialects.responses import request
from kvbaton_router.api.dialects.responses.items import Item
from kvbaton_router.api_types.conversation import MAX_MESSAGES


class ItemReference(BaseModel):
    """Stands for an item of a stored response."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["item_reference"] = "item_reference"
    id: str


_Items = Annotated[list[Item | ItemReference], Field(max_length=MAX_MESSAGES - 1)]


class ResponsesRequest(request.ResponsesRequest):
    input: _Items | str = Field(  # type: ignore[assignment]
        default_factory=list, description="It may be left out only with previous_response_id."
    )
