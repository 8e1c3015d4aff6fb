"""/v1/models, which lists the served model once under each of its names."""

from collections.abc import Sequence
from dataclasses import dataclass

from starlette.requests import Request

from kvbaton_router.api.auth import require_bearer
from kvbaton_router.api.spec.checks import check_model
from kvbaton_router.api_types.fields import Json
from kvbaton_router.served import ServedModel


@dataclass(frozen=True)
class ModelRoutes:
    model: ServedModel
    api_keys: Sequence[str]

    async def list_all(self, request: Request) -> Json:
        require_bearer(request, self.api_keys, "API key")
        return {"object": "list", "data": [self._card(name) for name in self.model.names]}

    async def describe(self, request: Request, name: str) -> Json:
        require_bearer(request, self.api_keys, "API key")
        check_model(name, self.model)
        return self._card(name)

    def _card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self.model.created,
            "owned_by": "kvbaton",
            "max_model_len": self.model.max_model_len,
        }
