"""The API port: which handler serves each route, and what wraps them all."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kvbaton.net.request_id import with_request_ids
from kvbaton.replica.metrics import scrape_response
from kvbaton_router.api.admission import Admission
from kvbaton_router.api.body.queue import BodyQueue
from kvbaton_router.api.call import Services
from kvbaton_router.api.catalog import Catalog
from kvbaton_router.api.dialects.interface import Dialect
from kvbaton_router.api.dialects.messages.request_id import with_anthropic_request_id
from kvbaton_router.api.dialects.registry import DIALECTS
from kvbaton_router.api.dialects.responses.dialect import ResponsesDialect
from kvbaton_router.api.errors import HANDLERS, ApiError, error_response
from kvbaton_router.api.resuming.event_ids import RESUMABLE_HEADER
from kvbaton_router.api.routes import openapi
from kvbaton_router.api.routes.count_tokens import CountTokensRoute
from kvbaton_router.api.routes.generate import GenerateRoute
from kvbaton_router.api.routes.models import ModelRoutes
from kvbaton_router.api.routes.probes import ProbeRoutes
from kvbaton_router.api.routes.tokens import TokenRoutes
from kvbaton_router.api.stored.create import CreateRoute
from kvbaton_router.api.stored.owner import OwnerServices
from kvbaton_router.api.stored.routes import DESCRIBED_ROUTES, StoredRoutes
from kvbaton_router.api.stored.state import ResponseState
from kvbaton_router.api.vllm_metrics import VllmMetrics
from kvbaton_router.settings import RouterSettings
from kvbaton_router.telemetry.observer import Observer
from kvbaton_router.tenants.directory import Tenants
from kvbaton_router.tenants.limits import HEADERS

if TYPE_CHECKING:
    from kvbaton_router.store.store import Store

_EXPOSED_HEADERS = ("Retry-After", "X-Request-Id", "Request-Id", "X-Should-Retry", RESUMABLE_HEADER)


class PublicApi:
    """Assembles `app`, the ASGI application that clients talk to."""

    def __init__(
        self,
        catalog: Catalog,
        tenants: Tenants,
        admission: Admission,
        settings: RouterSettings,
        observer: Observer,
        dialects: Sequence[Dialect[Any]] = DIALECTS,
        store: "Store | None" = None,
    ) -> None:
        """With a store, keep `response_state.run` running."""
        self._services = Services(
            catalog=catalog,
            tenants=tenants,
            admission=admission,
            bodies=BodyQueue(),
            observer=observer,
            cluster_tokens=settings.cluster_tokens,
        )
        self.response_state: ResponseState | None = None
        if store:
            shared = OwnerServices(
                services=self._services,
                dialect=ResponsesDialect(),
                store=store,
                worker_timeout_s=settings.worker_timeout_s,
            )
            self.response_state = ResponseState(shared)
        self._dialects: dict[str, Dialect[Any]] = {}  # by the path of each of their routes
        described = openapi.describe(dialects, DESCRIBED_ROUTES, needs_key=tenants.needs_key)
        self._openapi = msgspec.json.encode(described)
        # A scrape needs no key, and one tenant must not learn of another's adapters.
        self._vllm_metrics = VllmMetrics(catalog.pools, names_adapters=tenants.file is None)

        handlers: dict[Any, Any] = dict.fromkeys(HANDLERS, self._respond_to_error)
        app = FastAPI(exception_handlers=handlers, openapi_url=None, redirect_slashes=False)
        for dialect in dialects:
            self._add_dialect(app, dialect)
        self._add_stored_routes(app)
        self._add_other_routes(app, with_metrics=settings.metrics_on_api_port)
        routed = _with_cors(_with_root_path(app, settings.root_path), settings.allowed_origins)
        self.app = with_request_ids(with_anthropic_request_id(routed))

    def _add_dialect(self, app: FastAPI, dialect: Dialect[Any]) -> None:
        route = GenerateRoute(dialect=dialect, services=self._services)
        if isinstance(dialect, ResponsesDialect):
            route = CreateRoute(dialect=dialect, services=self._services, state=self.response_state)
        app.post(dialect.path)(route.handle)
        self._dialects[dialect.path] = dialect
        if counter := dialect.token_counter:
            app.post(counter.path)(CountTokensRoute(counter, self._services).handle)
            self._dialects[counter.path] = dialect

    def _add_stored_routes(self, app: FastAPI) -> None:
        stored = StoredRoutes(self._services, self.response_state)
        app.get("/v1/responses/{response_id}")(stored.retrieve)
        app.delete("/v1/responses/{response_id}")(stored.delete)
        app.post("/v1/responses/{response_id}/cancel")(stored.cancel)
        app.get("/v1/responses/{response_id}/input_items")(stored.input_items)

    def _add_other_routes(self, app: FastAPI, *, with_metrics: bool) -> None:
        services = self._services
        tokens = TokenRoutes(services)
        models = ModelRoutes(services.catalog, services.tenants)
        probes = ProbeRoutes(services.admission)
        get = partial(app.api_route, methods=["GET", "HEAD"])
        app.post("/tokenize")(tokens.tokenize)
        app.post("/detokenize")(tokens.detokenize)
        get("/openapi.json")(self._describe)
        get("/v1/models")(models.list_all)
        get("/v1/models/")(models.list_all)
        get("/v1/models/{name:path}")(models.describe)
        get("/health")(probes.health)
        get("/ready")(probes.ready)
        app.api_route("/ping", methods=["GET", "HEAD", "POST"])(probes.health)
        get("/version")(probes.version)
        if with_metrics:
            get("/metrics")(self._metrics)

    async def _describe(self) -> Response:
        return Response(self._openapi, media_type="application/json")

    async def _metrics(self) -> Response:
        return scrape_response(self._vllm_metrics.render())

    async def _respond_to_error(self, request: Request, error: Exception) -> Response:
        """Every error on a dialect's route has that dialect's format, even a wrong method."""
        route = request.scope.get("route")
        dialect = self._dialects.get(route.path) if route else None
        if dialect is None:
            return error_response(error)
        if isinstance(error, ApiError):
            error = dialect.reword_refusal(error)
        return error_response(error, dialect.error_body)


def _with_root_path(app: ASGIApp, root_path: str) -> ASGIApp:
    """The routes then match a path with that prefix as well as one without."""
    if not root_path:
        return app

    async def prefixed(scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"] = root_path
        await app(scope, receive, send)

    return prefixed


def _with_cors(app: ASGIApp, allowed_origins: Sequence[str]) -> ASGIApp:
    """CORS goes outside the error handlers, so that a page can read a 500 too."""
    if not allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=[*_EXPOSED_HEADERS, *HEADERS],
    )
