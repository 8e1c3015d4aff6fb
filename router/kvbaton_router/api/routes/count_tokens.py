"""The handler of a dialect's route for counting tokens, which the router answers by itself."""

from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from kvbaton.net.request_id import REQUEST_ID
from kvbaton_router.api.admission import Admission
from kvbaton_router.api.auth import require_tenant
from kvbaton_router.api.body.parsing import parse
from kvbaton_router.api.body.queue import BodyQueue
from kvbaton_router.api.catalog import Catalog
from kvbaton_router.api.routes.without_workers import respond_without_workers
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.counting import TokenCounter
from kvbaton_router.api_types.fields import Json
from kvbaton_router.tenants.directory import Tenants


@dataclass(frozen=True)
class CountTokensRoute:
    counter: TokenCounter[Any]
    catalog: Catalog
    tenants: Tenants
    admission: Admission
    bodies: BodyQueue

    async def handle(self, request: Request) -> Response:
        tenant = require_tenant(request, self.tenants)
        request_id = REQUEST_ID.get()

        def count(body: bytes) -> Json:
            fields = parse(body, self.counter.request_type)
            target = self.catalog.find(self.counter.model_name(fields), tenant)
            context = RequestContext(
                model=target.pool.model,
                model_name=target.name,
                worker_max_lens=(),
                request_id=request_id,
            )
            return self.counter.count(fields, context)

        return await respond_without_workers(request, tenant, self.admission, self.bodies, count)
