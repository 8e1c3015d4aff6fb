"""/tokenize and /detokenize, which the router answers without a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from kvbaton_router.api.body.parsing import parse
from kvbaton_router.api.call import Services
from kvbaton_router.api.routes.without_workers import respond_without_workers
from kvbaton_router.api.spec.checks import check_token_ids
from kvbaton_router.api.spec.conversation import render_conversation
from kvbaton_router.api.spec.counting import encode_to_count
from kvbaton_router.api_types.fields import Json
from kvbaton_router.api_types.tokens import DetokenizeRequest, TokenizeRequest
from kvbaton_router.served import ServedModel
from kvbaton_router.tenants.file import Tenant

Parsed = TypeVar("Parsed", TokenizeRequest, DetokenizeRequest)


@dataclass(frozen=True)
class TokenRoutes:
    services: Services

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
        def work(body: bytes, tenant: Tenant) -> Json:
            fields = parse(body, request_type)
            model = self.services.catalog.find(fields.model, tenant).pool.model
            return answer(fields, model)

        return await respond_without_workers(request, self.services, work)


def tokenize(request: TokenizeRequest, model: ServedModel) -> Json:
    if request.prompt is None:
        param = "messages"
        text = render_conversation(
            request.template_turns(),
            request.template_tools(),
            request.template_variables(),
            model,
            param,
            now=None,
            continue_final_message=request.continue_final_message,
        )
    else:
        param = "prompt"
        text = request.prompt
    ids = encode_to_count(text, model, param, add_special_tokens=request.add_special_tokens)
    names = [model.tokenizer.name_of(each) for each in ids] if request.return_token_strs else None
    return {
        "count": len(ids),
        "max_model_len": model.max_model_len,
        "tokens": ids,
        "token_strs": names,
    }


def detokenize(request: DetokenizeRequest, model: ServedModel) -> Json:
    check_token_ids("tokens", request.tokens, model)
    return {"prompt": model.tokenizer.decode(request.tokens)}
