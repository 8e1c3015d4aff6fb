"""/v1/models, which lists the caller's models once under each of their names, and its adapters."""

from dataclasses import dataclass

from starlette.requests import Request

from kvbaton_router.api.auth import require_tenant
from kvbaton_router.api.catalog import Catalog, Target
from kvbaton_router.api_types.fields import Json
from kvbaton_router.tenants.directory import Tenants


@dataclass(frozen=True)
class ModelRoutes:
    catalog: Catalog
    tenants: Tenants

    async def list_all(self, request: Request) -> Json:
        usable = self.catalog.usable_by(require_tenant(request, self.tenants))
        return {"object": "list", "data": [_card(name, each) for name, each in usable.items()]}

    async def describe(self, request: Request, name: str) -> Json:
        return _card(name, self.catalog.find(name, require_tenant(request, self.tenants)))


def _card(name: str, target: Target) -> Json:
    model = target.pool.model
    card = {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "kvbaton",
        "max_model_len": model.max_model_len,
    }
    if target.adapter:
        card |= {"created": target.adapter.created, "parent": model.name}
    return card
