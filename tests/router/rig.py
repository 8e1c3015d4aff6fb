"""The router's API with no server and no worker."""

import asyncio
import dataclasses
import json
import time
from types import SimpleNamespace
from unittest import mock

from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.messages import Token
from kvbaton_router.adapters.library import AdapterLibrary
from kvbaton_router.api.admission import Ticket
from kvbaton_router.api.body.parsing import parse
from kvbaton_router.api.catalog import Catalog
from kvbaton_router.api.dialects.chat.dialect import ChatDialect
from kvbaton_router.api.dialects.completions.dialect import CompletionsDialect
from kvbaton_router.api.dialects.registry import DIALECTS
from kvbaton_router.api.dialects.responses.dialect import ResponsesDialect
from kvbaton_router.api.public import PublicApi
from kvbaton_router.api.spec.context import RequestContext
from kvbaton_router.pool import ModelPool
from kvbaton_router.supervision.clock import FleetClock
from kvbaton_router.supervision.state import Failure, Sequence
from kvbaton_router.tenants.directory import Tenants
from kvbaton_router.tenants.limits import Allowance

CHAT, COMPLETIONS, RESPONSES = ChatDialect(), CompletionsDialect(), ResponsesDialect()


def context(model):
    """The same one each time."""
    return RequestContext(
        model=model,
        model_name=model.name,
        worker_max_lens=(8192,),
        request_id="req_1",
        spec_id="0123456789abcdef" * 2,
        now=1000.0,
        random_seed=5,
    )


def spec_of(dialect, model, /, **fields):
    request = parse(json.dumps(fields).encode(), dialect.request_type)
    return dialect.to_spec(request, context(model))


def spec_of_today(dialect, model, /, **fields):
    """For a comparison with transformers, which gives a template the present date."""
    request = parse(json.dumps(fields).encode(), dialect.request_type)
    return dialect.to_spec(request, dataclasses.replace(context(model), now=time.time()))


class ScriptedDispatcher:
    """Answers each record with the tokens of `written`, and then with `failure` if that is set.

    The tokens are there at once, unless `tokens_at_once` says how many arrive at a time.
    """

    def __init__(self, model, written, failure=None, tokens_at_once=None):
        self.records = []
        self._tokens_at_once = tokens_at_once
        self._ids = model.tokenizer.encode(written, add_special_tokens=False)
        self._failure = failure and Failure(failure, "the worker failed")

    def submit(self, record, siblings, updated, deferred):
        self.records.append(record)
        seq = Sequence(record, siblings)
        logprob = None if record.sampling.logprobs is None else -1.0
        numbered = enumerate(self._ids, record.prompt_len)
        self._deliver(seq, [Token(0, at, token, logprob) for at, token in numbered], updated)
        return seq

    def _deliver(self, seq, tokens, updated):
        count = self._tokens_at_once or len(tokens)
        seq.output.extend(tokens[:count])
        updated.set()
        if later := tokens[count:]:
            asyncio.get_running_loop().call_later(0.001, self._deliver, seq, later, updated)
        else:
            seq.failure = self._failure

    def num_slots(self):
        return 256

    def release(self, seq):
        pass


class Pinning(ScriptedDispatcher):
    def submit(self, *arguments, **options):
        seq = super().submit(*arguments, **options)
        seq.fingerprint = Fingerprint(*"123456789")
        return seq


async def call(app, scope, body=None, leave=None):
    """Returns the status and the body. The client goes away once `leave` is set."""
    parts = [] if body is None else [{"type": "http.request", "body": body}]
    sent = []

    async def receive():
        if parts:
            return parts.pop()
        await (leave or asyncio.Event()).wait()
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    await app({"type": "http", "headers": [], "query_string": b""} | scope, receive, send)
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


def pool_of(model, supervisor=None, **parts):
    """A pool with mocks for all that is not given."""
    supervisor = supervisor or mock.Mock(fleet=SimpleNamespace(limits=[8192]))
    mocks = {"checker": mock.Mock(), "observer": mock.Mock(), "clock": FleetClock()}
    mocks["dispatcher"] = mock.Mock(num_slots=lambda: 256)
    return ModelPool(model=model, supervisor=supervisor, **mocks | parts)


class Api:
    """The application, with mocks for all that is not given."""

    def __init__(self, model, dispatcher=None, dialects=DIALECTS, api_key=None):
        self.admission = mock.Mock(open_requests=0, open_bytes=0, reply_bytes=0)
        self.admission.enter.side_effect = lambda who, **options: Ticket(
            self.admission, who, Allowance(who), **options
        )
        self.admission.enter_without_workers = self.admission.enter
        pool = pool_of(model, **{"dispatcher": dispatcher} if dispatcher else {})
        self.dispatcher, self.observer, self.checker = pool.dispatcher, pool.observer, pool.checker
        catalog = Catalog([pool], AdapterLibrary([model], [], None))
        tenants = Tenants(api_key or [], None)
        settings = SimpleNamespace(allowed_origins=[], root_path="", metrics_on_api_port=False)
        settings.cluster_tokens = lambda: ["secret"]
        self.app = PublicApi(
            catalog, tenants, self.admission, settings, self.observer, dialects
        ).app

    async def request(self, method, path, body=None, leave=None):
        scope = {"method": method, "path": path}
        return await call(self.app, scope, json.dumps(body).encode(), leave)

    async def post(self, path, body, leave=None):
        """Returns the status."""
        status, _ = await self.request("POST", path, body, leave)
        return status
