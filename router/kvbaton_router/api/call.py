"""One request for a generation, from its admission to its end. It need not come over HTTP."""

import dataclasses
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from kvbaton.net.auth import Tokens
from kvbaton.net.request_id import new_request_id
from kvbaton.protocol.messages import Billed
from kvbaton_router.api.admission import Admission, Ticket, no_worker_for
from kvbaton_router.api.body.parsing import parse
from kvbaton_router.api.body.queue import BodyQueue
from kvbaton_router.api.catalog import Catalog, Target
from kvbaton_router.api.dialects.interface import Dialect, Formatter
from kvbaton_router.api.errors import ApiError, bad_request
from kvbaton_router.api.generation import Generation
from kvbaton_router.api.resuming.cursor import Cursor, Position, Resolved, digest_of_spec
from kvbaton_router.api.resuming.earlier import pinned_fingerprints, recalled_outputs
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.api.spec.routing import resolve_scheduling
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.api_types.fields import Fields
from kvbaton_router.pool import ModelPool
from kvbaton_router.supervision.recalls import EarlierOutput, Recall
from kvbaton_router.telemetry.observer import Observer
from kvbaton_router.telemetry.timeline import ObservedRequest, Usage
from kvbaton_router.tenants.directory import Tenants
from kvbaton_router.tenants.file import Tenant

# How a request that generated nothing is counted, by its status. Any other is "invalid".
_ENDINGS = {401: "unauthorized", 429: "overloaded", 499: "cancelled", 503: "unavailable"}
# A tenant's own limit is no overload, and says nothing about how the server does.
_TENANT_LIMIT_CODES = ("rate_limit_exceeded", "store_quota_exceeded")
# A resumed stream queues by its first arrival, but an old cursor must not outrank all other work.
_MAX_SENIORITY_S = 60.0


@dataclass(frozen=True, kw_only=True)
class Services:
    """The parts of a router that every call uses."""

    catalog: Catalog
    tenants: Tenants
    admission: Admission
    bodies: BodyQueue
    observer: Observer  # of the requests that end before their model is known
    cluster_tokens: Tokens


class Call:
    """Takes a request through `enter`, `to_spec`, `start` and `end`, in that order.

    However a request ends, its ticket leaves and an observer hears of it, once. An exception that
    leaves the call's `with` block ends it. Otherwise its owner must call `end`.

    To continue what an earlier request began, set `cursor` before `to_spec`. Then check the spec
    with `resolved`, and give `start` the earlier output, such as that from `recall`.
    """

    ticket: Ticket  # from `enter` on
    target: Target  # from `to_spec` on

    def __init__(
        self, services: Services, dialect: Dialect[Any], request_id: str, headers: Mapping[str, str]
    ) -> None:
        self.observed = ObservedRequest(request_id, dialect.path, headers, time.monotonic())
        self.cursor: Cursor | None = None
        self.body_digest = b""  # set only if its client may resume it
        self._services = services
        self._dialect = dialect
        self._observer = services.observer  # its model's, once that is known
        self._has_ticket = False
        self._worker_max_lens: dict[ModelPool, tuple[int, ...]] = {}
        self._context: RequestContext | None = None
        self._recall: Recall | None = None
        self._generation: Generation | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, ApiError):
            self._end_with_refusal(error)
        elif error:
            self.observed.set_status(500)
            self.end("internal")

    def enter(self, tenant: Tenant, *, is_takeover: bool = False) -> None:
        """Raises ApiError if the router takes no more requests."""
        self.observed.tenant = tenant.name
        self.ticket = self._services.admission.enter(tenant, is_takeover=is_takeover)
        self._has_ticket = True
        pools = self._services.catalog.pools
        self._worker_max_lens = {pool: pool.worker_max_lens() for pool in pools}

    def to_spec(self, fields: Fields) -> GenerationSpec:
        """Raises ApiError. It may run on any thread. The spec's grammar has yet to be checked."""
        tenant = self.ticket.tenant
        has_tenants = self._services.tenants.file is not None
        routing = self._dialect.routing(fields)
        self.target = target = self._find_target(routing.model, tenant)
        scheduling = resolve_scheduling(routing, tenant, has_tenants=has_tenants)
        self._observer = target.pool.observer
        self.observed.model = target.name
        self.observed.priority = scheduling.priority
        if not self._worker_max_lens[target.pool]:
            raise no_worker_for(target.name)
        context = RequestContext(
            model=target.pool.model,
            model_name=target.name,
            adapter=target.adapter.adapter if target.adapter else None,
            scheduling=scheduling,
            cache_namespace=(tenant.cache_namespace or tenant.name) if has_tenants else None,
            worker_max_lens=self._worker_max_lens[target.pool],
            request_id=new_request_id(),  # not the log's, which a client can choose
        )
        self._context = self.cursor.resolved.apply_to(context) if self.cursor else context
        return self._dialect.to_spec(fields, self._context)

    def _find_target(self, name: str | None, tenant: Tenant) -> Target:
        """A stream goes on with the version of its adapter that it began with."""
        catalog = self._services.catalog
        target = catalog.find(name, tenant)
        if self.cursor is None or target.adapter is None:
            return target
        earlier = self.cursor.resolved
        if earlier.adapter_digest and earlier.body_digest == self.body_digest:
            return catalog.with_adapter_version(target, earlier.adapter_digest)
        return target

    def body_to_spec(self, body: bytes) -> GenerationSpec:
        """Like `to_spec`, for a body that has yet to be parsed."""
        return self.to_spec(parse(body, self._dialect.request_type))

    def needs_grammar_check(self, spec: GenerationSpec) -> bool:
        """A spec that a cursor already stands for has passed. A router's first check is slow."""
        if not spec.sampling.grammar:
            return False
        return not self.cursor or self.cursor.resolved.spec_digest != digest_of_spec(spec)

    def resolved(self, spec: GenerationSpec) -> Resolved:
        """`spec` must be final. Raises ApiError if it is not the one that the cursor is for."""
        assert self._context is not None
        resolved = Resolved.of(self._context, spec, self.body_digest)
        earlier = self.cursor.resolved if self.cursor else resolved
        if earlier.body_digest != resolved.body_digest:
            cause = "it began with another route or body"
        elif earlier.spec_digest != resolved.spec_digest:
            cause = "this request now gives another prompt or other settings than when it began"
        else:
            return resolved
        raise bad_request(None, f"this stream cannot be resumed: {cause}", "cursor_mismatch")

    async def recall(self, spec: GenerationSpec) -> dict[int, EarlierOutput]:
        """Returns what workers have kept of the cursor's stream. Raises ApiError."""
        assert self.cursor is not None
        self.ticket.check_tokens(0)  # a refusal should come before the workers' work
        pool = self.target.pool
        fingerprints = pinned_fingerprints(self.cursor.position, pool.supervisor.fleet)
        self._recall = await pool.dispatcher.recall(spec.id)
        earlier = recalled_outputs(spec, self.cursor.position, fingerprints, self._recall)
        self._recall.answers.clear()
        return earlier

    def start(
        self, spec: GenerationSpec, earlier: Mapping[int, EarlierOutput] | None = None
    ) -> tuple[Generation, Formatter]:
        """Admits the request and submits its choices. Raises ApiError if it is refused."""
        pool = self.target.pool
        if self.cursor:
            resumed_at = max(spec.created_at, time.time() - _MAX_SENIORITY_S)
            spec = dataclasses.replace(spec, resumed_at=resumed_at)
            self.ticket.prepaid_tokens = _num_prepaid(spec, self.cursor.position, earlier or {})
        self._services.admission.admit(self.ticket, spec, self.target)
        if spec.is_resumable and not self._recall:
            self._recall = pool.dispatcher.listen(spec.id)
        self._generation = generation = Generation(
            spec, pool.model.tokenizer, pool.dispatcher, self.ticket.count_tokens, earlier
        )
        self._observer.follow(self.observed, generation.sequences)
        formatter = self._dialect.formatter(spec, pool.model, generation)
        self.observed.reply_id = formatter.reply_id or None
        return generation, formatter

    def end(self, ending: str, *, is_billed: bool = True) -> None:
        """`ending` is a key of ENDINGS. If `is_billed` is false, a later request counts it all."""
        if self._has_ticket:
            self.ticket.leave()
        if self._generation:
            self._generation.close()
            self.observed.finished = self._generation.finished
            has_output = self._generation.usage().output_tokens > 0
            if is_billed and (has_output or ending == "ok"):  # one that got nothing is not billed
                self._bill(self._generation)
        if self._recall:
            self.target.pool.dispatcher.close_recall(self._recall)
        self._observer.end(self.observed, ending)

    def _bill(self, generation: Generation) -> None:
        """Counts what no other request for the stream has. A router that died counted nothing."""
        usage = generation.usage()
        self.observed.usage = usage
        if recall := self._recall:
            self.observed.usage = _beyond(usage, recall.billed)
            billed = Billed(
                recall.stream_id, usage.prompt_tokens, usage.cached_tokens, usage.output_tokens
            )
            self.target.pool.dispatcher.report_billed(billed, generation.sequences)

    def _end_with_refusal(self, error: ApiError) -> None:
        is_limited = error.code in _TENANT_LIMIT_CODES
        ending = "rate_limited" if is_limited else _ENDINGS.get(error.status, "invalid")
        if ending != "cancelled":  # a client that has left gets no response
            self.observed.set_status(error.status)
        self.observed.reason = self._fault_in(error) if ending == "invalid" else str(error)
        self.end(ending)

    def _fault_in(self, error: ApiError) -> str:
        """Says why a request is invalid. The error's message may quote it, and so is not used."""
        field = re.split(r"[.\[]", error.param or "")[0]
        if error.code or field not in self._dialect.request_type.model_fields:
            return error.code or "malformed_request"
        return f"invalid_{field}"


def _num_prepaid(
    spec: GenerationSpec, position: Position, earlier: Mapping[int, EarlierOutput]
) -> int:
    """Counts the tokens that were delivered and need not be generated again, with their prompts."""
    restored = {
        index: min(len(each.tokens), position.choices[index].num_pieces)
        for index, each in earlier.items()
        if each.tokens
    }
    prompts = {index // spec.choices_per_prompt for index in restored}
    return sum(restored.values()) + sum(len(spec.prompts[each].token_ids) for each in prompts)


def _beyond(usage: Usage, billed: Billed) -> Usage:
    prompt_tokens = max(0, usage.prompt_tokens - billed.prompt_tokens)
    return Usage(
        prompt_tokens=prompt_tokens,
        cached_tokens=min(prompt_tokens, max(0, usage.cached_tokens - billed.cached_tokens)),
        output_tokens=max(0, usage.output_tokens - billed.output_tokens),
    )
