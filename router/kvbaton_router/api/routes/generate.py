"""The handler of every route that generates, whatever its dialect."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from kvbaton.net.request_id import REQUEST_ID
from kvbaton_router.api.admission import Admission, Ticket
from kvbaton_router.api.auth import require_bearer
from kvbaton_router.api.body.parsing import parse
from kvbaton_router.api.body.queue import BodyQueue
from kvbaton_router.api.body.reading import read_body, while_connected
from kvbaton_router.api.dialects.interface import Dialect
from kvbaton_router.api.errors import ApiError
from kvbaton_router.api.generation import Generation
from kvbaton_router.api.routes.reply import Reply
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.enforcement import with_checked_grammar
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.dispatcher import Dispatcher
from kvbaton_router.served import ServedModel
from kvbaton_router.telemetry.observer import Observer
from kvbaton_router.telemetry.timeline import ObservedRequest
from kvbaton_router.text.checker import GrammarChecker

# How a request that generated nothing is counted, by its status. Any other is "invalid".
_ENDINGS = {401: "unauthorized", 429: "overloaded", 499: "cancelled", 503: "unavailable"}


@dataclass(frozen=True, kw_only=True)
class GenerateRoute:
    """Takes the requests of one dialect from their first byte to the start of their reply.

    However a request ends, its ticket leaves and the observer hears of it, once. Until the reply
    starts that is this class's duty, and from then on the `Reply`'s.
    """

    dialect: Dialect[Any]
    model: ServedModel
    api_keys: Sequence[str]
    admission: Admission
    bodies: BodyQueue
    checker: GrammarChecker
    dispatcher: Dispatcher
    observer: Observer

    async def handle(self, request: Request) -> Response:
        observed = ObservedRequest(
            REQUEST_ID.get(), self.dialect.path, request.headers, time.monotonic()
        )
        ticket = None
        try:
            require_bearer(request, self.api_keys, "API key")
            ticket = self.admission.enter()
            spec = await self._read_spec(request, ticket)
            self.admission.admit(ticket, spec)
            return self._start(spec, ticket, observed)
        except ApiError as error:
            ending = _ENDINGS.get(error.status, "invalid")
            if ending != "cancelled":  # a client that has left gets no response
                observed.set_status(error.status)
            self._end(observed, ticket, ending)
            raise
        except BaseException:
            observed.set_status(500)
            self._end(observed, ticket, "internal")
            raise

    async def _read_spec(self, request: Request, ticket: Ticket) -> GenerationSpec:
        worker_max_lens = self.admission.worker_max_lens()
        request_id = REQUEST_ID.get()

        def to_spec(body: bytes) -> GenerationSpec:
            context = RequestContext.new(self.model, worker_max_lens, request_id)
            return self.dialect.to_spec(parse(body, self.dialect.request_type), context)

        body = await read_body(request, ticket.count_body_bytes)
        spec = await self.bodies.process(request, to_spec, body)
        if spec.sampling.grammar:
            spec = await while_connected(request, with_checked_grammar(spec, self.checker))
        return spec

    def _start(self, spec: GenerationSpec, ticket: Ticket, observed: ObservedRequest) -> Reply:
        generation = Generation(spec, self.model.tokenizer, self.dispatcher, ticket.count_tokens)
        try:
            self.observer.follow(observed, generation.sequences)
            return Reply(
                generation,
                self.dialect.formatter(spec, self.model, generation),
                stream=spec.reply.stream,
                error_body=self.dialect.error_body,
                on_status=observed.set_status,
                on_end=partial(self._end, observed, ticket),
            )
        except BaseException:
            generation.close()
            raise

    def _end(self, observed: ObservedRequest, ticket: Ticket | None, ending: str) -> None:
        if ticket:
            ticket.leave()
        self.observer.end(observed, ending)
