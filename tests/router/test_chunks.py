import itertools
from types import SimpleNamespace

import pytest

from kvbaton.protocol.messages import Token
from kvbaton_router.api.formats.choices import ChatFormat, CompletionFormat
from kvbaton_router.api.prepare import prepare
from kvbaton_router.schema.chat import ChatRequest
from kvbaton_router.schema.completions import CompletionRequest
from kvbaton_router.text.output import Piece
from kvbaton_router.text.sections import Delta
from tests.support.dialects import HELLO, served

TOKEN = Token(0, 0, 66)
PIECES = [
    Piece(TOKEN, "a", 0, None, echoed=True),
    Piece(TOKEN, "b", 1, None, echoed=True),
    Piece(TOKEN, "c", 2, None, [Delta("reasoning", "c")]),
    Piece(TOKEN, "", 3, None),
    Piece(TOKEN, 'é"\n', 3, None, [Delta("content", 'é"\n')]),
    Piece(TOKEN, "df", 6, None, [Delta("content", "d"), Delta("call", "f")]),
    Piece(TOKEN, "e", 8, "length", [Delta("content", "e")]),
]


@pytest.mark.parametrize(
    ("shape", "kind", "fields"),
    [
        (ChatFormat, ChatRequest, {"messages": HELLO}),
        (CompletionFormat, CompletionRequest, {"prompt": "Hello"}),
    ],
)
def test_the_shortcut_for_mere_text_writes_the_same_bytes(tiny, shape, kind, fields):
    model = served(tiny)
    source = SimpleNamespace(
        prompt_ids=lambda _: [1], usage=lambda: {"total_tokens": 2}, system_fingerprint=str
    )
    for ids, usage, continuous in itertools.product((False, True), repeat=3):
        options = {"include_usage": usage, "continuous_usage_stats": continuous}
        request = kind(**fields, n=2, stream=True, return_token_ids=ids, stream_options=options)
        prepared = prepare(request, model, [8192], (0.0, ""))
        short, general = shape(prepared, model, source), shape(prepared, model, source)
        general._plain, general._head = False, short._head
        for index, pieces in enumerate([PIECES, PIECES[4:]]):
            for piece in pieces:
                assert short.add(index, piece) == general.add(index, piece)
