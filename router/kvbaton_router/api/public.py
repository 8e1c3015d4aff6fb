"""The API port."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from kvbaton.net.http import probe_response
from kvbaton.net.request_id import REQUEST_ID, with_request_ids
from kvbaton_router.api import openapi, tokens
from kvbaton_router.api.admission import Admission, Ticket
from kvbaton_router.api.auth import require_bearer
from kvbaton_router.api.body import Parsed, parse, read_body, while_connected
from kvbaton_router.api.body_queue import INLINE_BYTES, BodyQueue
from kvbaton_router.api.enforcement import with_checked_grammar
from kvbaton_router.api.errors import HANDLERS, ApiError, bad_request
from kvbaton_router.api.formats.base import Format, encode
from kvbaton_router.api.formats.choices import ChatFormat, CompletionFormat
from kvbaton_router.api.formats.responses import ResponsesFormat
from kvbaton_router.api.generation import Generation
from kvbaton_router.api.prepare import Prepared, check_model, prepare
from kvbaton_router.api.reply import Reply
from kvbaton_router.dispatcher import Dispatcher
from kvbaton_router.schema.chat import ChatRequest
from kvbaton_router.schema.common import GenerationRequest, Json
from kvbaton_router.schema.completions import CompletionRequest
from kvbaton_router.schema.responses import OWN_NAMES, ResponsesRequest
from kvbaton_router.schema.tokens import DetokenizeRequest, TokenizeRequest
from kvbaton_router.served import ServedModel
from kvbaton_router.settings import RouterSettings
from kvbaton_router.telemetry.observer import Observer
from kvbaton_router.telemetry.timeline import ObservedRequest
from kvbaton_router.text.checker import GrammarChecker

Result = TypeVar("Result")

# How a request that generated nothing is counted, by its status.
_ENDINGS = {401: "unauthorized", 429: "overloaded", 499: "cancelled", 503: "unavailable"}


class PublicApi:
    def __init__(
        self,
        model: ServedModel,
        dispatcher: Dispatcher,
        admission: Admission,
        checker: GrammarChecker,
        settings: RouterSettings,
        observer: Observer,
    ) -> None:
        self._model = model
        self._dispatcher = dispatcher
        self._admission = admission
        self._api_keys = settings.api_key or []
        self._checker = checker
        self._bodies = BodyQueue()
        self._description = encode(openapi.describe(needs_key=bool(self._api_keys)))
        self._observer = observer

        app = FastAPI(exception_handlers=HANDLERS, openapi_url=None, redirect_slashes=False)
        self.app = with_request_ids(_with_cors(app, settings))
        app.post("/v1/chat/completions")(self.chat_completions)
        app.post("/v1/completions")(self.completions)
        app.post("/v1/responses")(self.responses)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)
        get = partial(app.api_route, methods=["GET", "HEAD"])
        get("/openapi.json")(self.description)
        get("/v1/models")(self.models)
        get("/v1/models/")(self.models)
        get("/v1/models/{name:path}")(self.model)
        get("/health")(self.health)
        get("/ready")(self.ready)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, ChatRequest, ChatFormat)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionRequest, CompletionFormat)

    async def responses(self, request: Request) -> Response:
        try:
            return await self._generate(request, ResponsesRequest, ResponsesFormat)
        except ApiError as error:
            if error.code != "unsupported_parameter" and error.param in OWN_NAMES:
                own = OWN_NAMES[error.param]
                raise bad_request(
                    own, str(error).replace(error.param, own, 1), error.code
                ) from None
            raise

    async def tokenize(self, request: Request) -> Response:
        return await self._convert(request, TokenizeRequest, tokens.tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._convert(request, DetokenizeRequest, tokens.detokenize)

    async def description(self) -> Response:
        return Response(self._description, media_type="application/json")

    async def models(self, request: Request) -> dict[str, Any]:
        cards = [await self.model(request, name) for name in self._model.names]
        return {"object": "list", "data": cards}

    async def model(self, request: Request, name: str) -> dict[str, Any]:
        require_bearer(request, self._api_keys, "API key")
        check_model(name, self._model)
        return {
            "id": name,
            "object": "model",
            "created": self._model.created,
            "owned_by": "kvbaton",
            "max_model_len": self._model.context,
        }

    async def health(self) -> Response:
        return probe_response(passed=True, status=self._admission.state)

    async def ready(self) -> Response:
        reason = self._admission.why_unready()
        return probe_response(passed=reason is None, status=reason or "ready")

    async def _generate(
        self, http: Request, kind: type[GenerationRequest], reply_format: type[Format]
    ) -> Response:
        route = http.scope["route"].path
        observed = ObservedRequest(REQUEST_ID.get(), route, http.headers, time.monotonic())
        ticket = generation = None
        try:
            require_bearer(http, self._api_keys, "API key")
            ticket = self._admission.enter()
            prepared = await self._prepare(http, ticket, kind)
            self._admission.admit(ticket, prepared)
            tokenizer = self._model.tokenizer
            generation = Generation(prepared, tokenizer, self._dispatcher, ticket.count_tokens)
            self._observer.follow(observed, generation.sequences)
            on_end = partial(self._end, observed, ticket)
            formatter = reply_format(prepared, self._model, generation)
            return Reply(generation, formatter, on_end, observed.set_status)
        except BaseException as error:
            if generation:
                generation.close()
            known = isinstance(error, ApiError) and _ENDINGS.get(error.status, "invalid")
            if known != "cancelled":  # a client that has left gets no response
                observed.set_status(error.status if isinstance(error, ApiError) else 500)
            self._end(observed, ticket, known or "internal")
            raise

    async def _prepare(
        self, http: Request, ticket: Ticket, kind: type[GenerationRequest]
    ) -> Prepared:
        worker_limits, request_id = self._admission.worker_limits(), REQUEST_ID.get()

        def work(body: bytes) -> Prepared:
            age = (time.time(), request_id)
            return prepare(parse(body, kind), self._model, worker_limits, age)

        prepared = await self._with_body(http, ticket, work)
        if not prepared.constraints.grammar:
            return prepared
        return await while_connected(http, with_checked_grammar(prepared, self._checker))

    async def _convert(
        self, http: Request, kind: type[Parsed], answer: Callable[[Parsed, ServedModel], Json]
    ) -> Response:
        def work(body: bytes) -> bytes:
            return encode(answer(parse(body, kind), self._model))

        require_bearer(http, self._api_keys, "API key")
        ticket = self._admission.enter_without_workers()
        try:
            return Response(
                await self._with_body(http, ticket, work), media_type="application/json"
            )
        finally:
            ticket.leave()

    async def _with_body(
        self, http: Request, ticket: Ticket, work: Callable[[bytes], Result]
    ) -> Result:
        body = await read_body(http, ticket.hold)
        if len(body) <= INLINE_BYTES:
            return work(body)
        return await while_connected(http, self._bodies.run(work, body))

    def _end(self, observed: ObservedRequest, ticket: Ticket | None, ending: str) -> None:
        if ticket:
            ticket.leave()
        self._observer.end(observed, ending)


def _with_cors(app: ASGIApp, settings: RouterSettings) -> ASGIApp:
    """Outside the error handlers, so that a page can read a 500 too."""
    if not settings.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "X-Request-Id", "X-Should-Retry"],
    )
