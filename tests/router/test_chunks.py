import itertools
from types import SimpleNamespace

import pytest

from kvbaton.protocol.messages import Token
from kvbaton_router.api.generation import Usage
from kvbaton_router.text.output import Piece
from kvbaton_router.text.sections import Delta
from tests.router.rig import CHAT, COMPLETIONS, spec_of
from tests.support.templates import HELLO, served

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
    ("dialect", "fields"), [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hello"})]
)
def test_the_fast_path_for_mere_text_writes_the_same_bytes(tiny, dialect, fields):
    model = served(tiny)
    progress = SimpleNamespace(usage=lambda: Usage(1, 0, 1, 0), system_fingerprint=str)
    for ids, usage, continuous in itertools.product((False, True), repeat=3):
        options = {"include_usage": usage, "continuous_usage_stats": continuous}
        spec = spec_of(
            dialect, model, **fields, n=2, stream=True, return_token_ids=ids, stream_options=options
        )
        fast, general = (dialect.formatter(spec, model, progress) for _ in range(2))
        assert fast._has_fast_path != (usage and continuous)
        general._has_fast_path = False
        for index, pieces in enumerate([PIECES, PIECES[4:]]):
            for piece in pieces:
                assert fast.add(index, piece) == general.add(index, piece)
