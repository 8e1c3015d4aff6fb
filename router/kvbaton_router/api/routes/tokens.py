"""/tokenize and /detokenize, which the router answers without a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from kvbaton_router.api.admission import Admission
from kvbaton_router.api.auth import require_bearer
from kvbaton_router.api.body.parsing import Parsed, parse
from kvbaton_router.api.body.queue import BodyQueue
from kvbaton_router.api.body.reading import read_body
from kvbaton_router.api.errors import too_long
from kvbaton_router.api.spec.checks import check_model, check_token_ids
from kvbaton_router.api.spec.conversation import render_conversation
from kvbaton_router.api_types.fields import Json
from kvbaton_router.api_types.tokens import DetokenizeRequest, TokenizeRequest
from kvbaton_router.served import ServedModel

_MAX_TOKENS = 1 << 19  # clients count tokens to learn how much to cut, so allow more than fits


@dataclass(frozen=True)
class TokenRoutes:
    model: ServedModel
    api_keys: Sequence[str]
    admission: Admission
    bodies: BodyQueue

    async def tokenize(self, request: Request) -> Response:
        return await self._respond(request, TokenizeRequest, tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._respond(request, DetokenizeRequest, detokenize)

    async def _respond(
        self,
        request: Request,
        request_type: type[Parsed],
        answer: Callable[[Parsed, ServedModel], Json],
    ) -> Response:
        def work(body: bytes) -> bytes:
            return msgspec.json.encode(answer(parse(body, request_type), self.model))

        require_bearer(request, self.api_keys, "API key")
        ticket = self.admission.enter_without_workers()
        try:
            body = await read_body(request, ticket.count_body_bytes)
            reply = await self.bodies.process(request, work, body)
            return Response(reply, media_type="application/json")
        finally:
            ticket.leave()


def tokenize(request: TokenizeRequest, model: ServedModel) -> Json:
    check_model(request.model, model)
    if request.prompt is None:
        param = "messages"
        turns = request.template_turns()
        tools = request.template_tools()
        text = render_conversation(turns, tools, request.template_variables(), model, param)
    else:
        param = "prompt"
        text = request.prompt
    limit = max(model.max_model_len, _MAX_TOKENS)
    ids = None
    if not model.tokenizer.far_exceeds(text, limit):
        ids = model.tokenizer.encode(text, add_special_tokens=request.add_special_tokens)
    if ids is None or len(ids) > limit:
        raise too_long(param, f"it has over {limit} tokens")
    names = [model.tokenizer.name_of(each) for each in ids] if request.return_token_strs else None
    return {
        "count": len(ids),
        "max_model_len": model.max_model_len,
        "tokens": ids,
        "token_strs": names,
    }


def detokenize(request: DetokenizeRequest, model: ServedModel) -> Json:
    check_model(request.model, model)
    check_token_ids("tokens", request.tokens, model)
    return {"prompt": model.tokenizer.decode(request.tokens)}
