"""/v1/models, which lists the caller's models once under each of their names, and its adapters."""

from dataclasses import dataclass
from datetime import UTC, datetime

from starlette.requests import Request

from kvbaton_router.api.auth import require_tenant
from kvbaton_router.api.catalog import Catalog, Target
from kvbaton_router.api_types.fields import Json
from kvbaton_router.tenants.directory import Tenants


@dataclass(frozen=True)
class ModelRoutes:
    """Anthropic's API has the same paths as OpenAI's. Its clients get its fields as well."""

    catalog: Catalog
    tenants: Tenants

    async def list_all(self, request: Request) -> Json:
        usable = self.catalog.usable_by(require_tenant(request, self.tenants))
        cards = [_card(name, each, request) for name, each in usable.items()]
        page: Json = {"object": "list", "data": cards}
        if _is_from_anthropic_client(request):
            first_id = next(iter(usable), None)
            last_id = next(reversed(usable), None)
            page |= {"has_more": False, "first_id": first_id, "last_id": last_id}
        return page

    async def describe(self, request: Request, name: str) -> Json:
        target = self.catalog.find(name, require_tenant(request, self.tenants))
        return _card(name, target, request)


def _is_from_anthropic_client(request: Request) -> bool:
    return "anthropic-version" in request.headers


def _card(name: str, target: Target, request: Request) -> Json:
    model = target.pool.model
    card: Json = {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "kvbaton",
        "max_model_len": model.max_model_len,
    }
    if target.adapter:
        card |= {"created": target.adapter.created, "parent": model.name}
    if _is_from_anthropic_client(request):
        longest = model.max_model_len - 1  # a prompt and a reply each have at least one token
        card |= {
            "type": "model",
            "display_name": name,
            "created_at": f"{datetime.fromtimestamp(card['created'], UTC):%Y-%m-%dT%H:%M:%SZ}",
            "lifecycle": "active",
            "max_input_tokens": longest,
            "max_tokens": min(longest, model.max_new_tokens or longest),
        }
    return card
