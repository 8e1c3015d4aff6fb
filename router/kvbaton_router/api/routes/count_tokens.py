"""The handler of a dialect's route for counting tokens, which the router answers by itself."""

from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from kvbaton_router.api.body.parsing import parse
from kvbaton_router.api.call import Services
from kvbaton_router.api.routes.without_workers import respond_without_workers
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.counting import TokenCounter
from kvbaton_router.api_types.fields import Json
from kvbaton_router.tenants.file import Tenant


@dataclass(frozen=True)
class CountTokensRoute:
    counter: TokenCounter[Any]
    services: Services

    async def handle(self, request: Request) -> Response:
        return await respond_without_workers(request, self.services, self._count)

    def _count(self, body: bytes, tenant: Tenant) -> Json:
        fields = parse(body, self.counter.request_type)
        target = self.services.catalog.find(self.counter.model_name(fields), tenant)
        context = RequestContext(
            model=target.pool.model,
            model_name=target.name,
            worker_max_lens=(),
            request_id="",  # it only orders generations
        )
        return self.counter.count(fields, context)
