import json
from collections import deque

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from kvbaton.checkpoint.added_tokens import TokenizerDescription
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.protocol.messages import Token
from kvbaton.protocol.record import Sampling
from kvbaton_router.text.output import TextOutput
from kvbaton_router.text.sections import ReplyLayout
from kvbaton_router.text.template import ChatTemplate
from kvbaton_router.text.tokenizer import Tokenizer
from kvbaton_router.text.tool_formats.json_calls import HERMES
from tests.support.real_model import REAL_MODEL
from tests.support.tiny_model import edit_json


class Script:
    """A tokenizer whose token i is the i-th given piece."""

    special_ids = frozenset()

    def __init__(self, pieces):
        self.bytes_of, self.added_ids = pieces.__getitem__, {}


def output(pieces, stops=(), tool_format=None, **sampling):
    sampling = Sampling(**{"max_tokens": len(pieces)} | sampling)
    tokens = [Token(0, i, i) for i in range(len(pieces))]
    taken = list(
        TextOutput(
            Script(pieces),
            sampling,
            stops,
            ReplyLayout(tool_format_name=tool_format and tool_format.name),
        ).take(deque(tokens))
    )
    return [piece.text for piece in taken], taken[-1].finish_reason


def test_the_start_of_a_stop_string_is_held_back():
    pieces = [b"xE", b"N", b"Dy", b"z"]
    assert output(pieces, ["END"]) == (["x", "", ""], "stop")
    assert output(pieces, ["END"], max_tokens=2) == (["x", "EN"], "length")
    assert output(pieces, ["ENd"]) == (["x", "", "ENDy", "z"], "length")
    assert output(pieces, ["END"], min_tokens=3) == (["x", "", "ENDy", "z"], "length")
    assert output(pieces, ["END"], stop_token_ids={2}) == (["x", "", "EN"], "stop")


def test_a_stop_string_cannot_cut_a_tool_call():
    pieces = [b"<tool_call>", b'\n{"name": "f"', b"}\n", b"</tool_call>", b"a", b"b\nc"]
    texts, reason = output(pieces, ["\n"], HERMES)
    assert ("".join(texts), reason) == (b"".join(pieces)[:-2].decode(), "stop")


def test_a_character_split_over_tokens_comes_whole():
    pieces = [bytes([byte]) for byte in "😀".encode()]
    assert output(pieces) == (["", "", "", "😀"], "length")
    assert output(pieces, max_tokens=2) == (["", "\ufffd"], "length")


@given(
    st.lists(st.text("abé", max_size=3), min_size=1, max_size=12),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
def test_the_text_ends_where_the_first_finished_stop_string_begins(pieces, stops):
    texts, _ = output([piece.encode() for piece in pieces], stops)
    for count in range(1, len(pieces) + 1):
        expected = "".join(pieces[:count])
        if found := [expected.index(stop) for stop in stops if stop in expected]:
            expected = expected[: min(found)]
            break
    assert ("".join(texts), len(texts)) == (expected, count)


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer(TokenizerDescription.read(Checkpoint.find(REAL_MODEL)))


@given(st.text(st.characters(min_codepoint=32, max_codepoint=0x2FFFF, codec="utf-8")))
def test_byte_level_tokens_join_to_the_text(byte_level, text):
    ids = byte_level.encode(text, add_special_tokens=False)
    assert b"".join(map(byte_level.bytes_of, ids)) == text.encode()


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(tmp_path):
    vocab = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({t: i for i, t in enumerate(vocab)}, [("▁", "a")], byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    inner.normalizer = normalizers.Replace(" ", "▁")
    joined = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*joined, decoders.Strip(" ", 1, 0)])
    inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(TokenizerDescription.read(Checkpoint(tmp_path)))
    ids = tokenizer.encode(" aa  é", add_special_tokens=False)
    assert list(map(tokenizer.bytes_of, ids)) == [b" a", b"a", b" ", b" ", b"\xc3", b"\xa9"]
    assert tokenizer.bytes_of(9999) == b""


def test_a_template_comes_from_the_flag_then_the_file_then_the_config(tiny_copy, tmp_path):
    def render(override=None):
        return ChatTemplate.load(Checkpoint(tiny_copy), override).render([], {"x": {"é": "<"}})

    named = [{"name": "rag", "template": "no"}, {"name": "default", "template": "{{ eos_token }}"}]
    edit_json(tiny_copy / "tokenizer_config.json", chat_template=named, eos_token={"content": "$"})
    assert render() == "$"
    (tiny_copy / "chat_template.jinja").write_text("{{ x | tojson }}")
    assert json.loads(render()) == {"é": "<"}
    assert "\\" not in render()
    (tmp_path / "mine").write_bytes("\ufeff{% if x %}\r\na\r\nb{% endif %}\r\n".encode())
    assert render(tmp_path / "mine") == "a\nb"


def test_a_template_cannot_reach_python_and_a_broken_one_names_its_line():
    with pytest.raises(Exception, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}).render([], {})
    with pytest.raises(SetupError, match="line 2"):
        ChatTemplate("a\n{% if %}", {})


def test_the_flag_takes_a_template_itself_or_its_path(tiny, tmp_path):
    def render(override):
        return ChatTemplate.load(Checkpoint(tiny), override).render([], {"x": "a"})

    assert render("{{ x }}//./b/") == "a//./b/"
    assert render("{% if x %}" + "b" * 10_000 + "{% endif %}") == "b" * 10_000
    (tmp_path / "{mine}").write_text("{{ x }}!")
    assert render(str(tmp_path / "{mine}")) == "a!"
    for mistyped in ("/no/template.jinja", "/no/{model}.jinja", "chatml", "x" * 10_000):
        with pytest.raises(SetupError, match="cannot read "):
            render(mistyped)
