"""Tokenizers of other makes than the tiny model's: the router and the grammars agree with each."""

import itertools
import json
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import PreTrainedTokenizerFast

from kvbaton.checkpoint.added_tokens import TokenizerDescription
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.executor.vocabulary import load_vocabulary
from kvbaton.grammar.compiler import Compiler
from kvbaton.grammar.guides import Guide
from kvbaton.protocol.messages import Token
from kvbaton_router.text.output import TextOutput
from kvbaton_router.text.tokenizer import Tokenizer
from tests.router.rig import CHAT, COMPLETIONS, spec_of
from tests.support.templates import HELLO, TEMPLATE_STYLES, TOOLS, save_sentencepiece, served
from tests.support.tiny_model import edit_json, save_tokenizer

THREADS = ThreadPoolExecutor(1)


def listed(content, special=False, **flags):
    plain = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], False)
    return plain | {"content": content, "special": special} | flags


def spec_for(model, **fields):
    dialect = COMPLETIONS if "prompt" in fields else CHAT
    return spec_of(dialect, model, messages=HELLO, **fields)


def text_of(model, ids, **fields):
    spec = spec_for(model, **fields)
    output = TextOutput(model.tokenizer, spec.record(0).sampling, [], spec.layout)
    pieces = output.take(deque(Token(0, 0, each) for each in [*ids, *model.eos_ids]))
    return "".join(delta.text for piece in pieces for delta in piece.deltas)


def allows(model, ids, **fields):
    """Whether a worker's masks let the model write these tokens, and then EOS."""
    sampling = spec_for(model, **fields).record(0).sampling
    guide = Guide(Compiler(Checkpoint(model.folder)), sampling, model.vocab_size)
    for length, token in enumerate([*ids, *model.eos_ids]):
        if not int.from_bytes(guide.follow(ids[:length], THREADS).result(), "little") >> token & 1:
            return False
    return True


NEW = {"259": listed("<b>", special=True, rstrip=True), "258": listed("<a>")}
SIDE_FILES = {
    "listed": {"tokenizer_config.json": {"added_tokens_decoder": NEW}},
    "after a gap": {"tokenizer_config.json": {"added_tokens_decoder": {"270": listed("<a>")}}},
    "known already": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {"0": listed("<s>", True, rstrip=True), "89": listed("x", True)}
        }
    },
    "named": {"tokenizer_config.json": {"pad_token": "<b>", "additional_special_tokens": ["<a>"]}},
    "named and listed": {
        "tokenizer_config.json": {"added_tokens_decoder": NEW, "pad_token": "<a>"},
        "special_tokens_map.json": {"unk_token": "<c>"},
    },
    "named in every way": {
        "tokenizer_config.json": {
            "additional_special_tokens": ["<a>"],
            "extra_special_tokens": {"audio_token": "<b>"},
            "image_token": "<c>",
            "add_eos_token": False,
        }
    },
    "in two lists": {
        "tokenizer_config.json": {
            "additional_special_tokens": ["<a>"],
            "extra_special_tokens": ["<b>"],
            "image_token": listed("<c>", special=True) | {"__type": "AddedToken"},
        }
    },
    "in older files": {
        "added_tokens.json": {"<b>": 259, "<a>": 258},
        "special_tokens_map.json": {"pad_token": "<b>", "unk_token": listed("<c>", lstrip=True)},
    },
}


@pytest.mark.parametrize("files", SIDE_FILES.values(), ids=SIDE_FILES)
def test_added_tokens_are_those_of_transformers(tiny_copy, files):
    checkpoint = Checkpoint(tiny_copy)
    digest = load_vocabulary(checkpoint).digest
    for name, content in files.items():
        (tiny_copy / name).write_text(json.dumps(checkpoint.json(name) | content))
    oracle = PreTrainedTokenizerFast.from_pretrained(tiny_copy)
    tokenizer = Tokenizer(TokenizerDescription.read(checkpoint))
    text = "x<a> y <b> z <c><s> x"
    assert tokenizer.encode(text, add_special_tokens=True) == oracle.encode(text)
    assert tokenizer.special_ids == {i for i, t in oracle.added_tokens_decoder.items() if t.special}
    assert Compiler(checkpoint).tokenizer.vocab_size == len(oracle)
    assert load_vocabulary(checkpoint).digest == served(tiny_copy).tokenizer_digest == digest


def test_a_token_that_the_model_has_no_embedding_for_stays_text(tiny_copy):
    as_text = served(tiny_copy).tokenizer.encode("a [PAD] b", add_special_tokens=True)
    edit_json(tiny_copy / "config.json", vocab_size=259)
    edit_json(tiny_copy / "tokenizer_config.json", unk_token="[UNK]", pad_token="[PAD]")
    model = served(tiny_copy)
    assert model.tokenizer.encode("a [PAD] b[UNK]", add_special_tokens=True) == [*as_text, 258]
    assert spec_for(model, prompt="a [PAD] b").prompts


@pytest.mark.parametrize("given", [[], {"a": listed("<a>")}, {"9": "<a>"}, {"9": {"special": 1}}])
def test_a_malformed_list_of_added_tokens_is_named(tiny_copy, given):
    edit_json(tiny_copy / "tokenizer_config.json", added_tokens_decoder=given)
    with pytest.raises(SetupError, match="added_tokens_decoder"):
        Tokenizer(TokenizerDescription.read(Checkpoint(tiny_copy)))


def test_a_grammar_takes_markers_that_only_the_tokenizers_config_lists(tiny_copy):
    save_tokenizer(tiny_copy, TEMPLATE_STYLES["hermes"]["template"])
    markers = {"258": listed("<tool_call>"), "259": listed("</tool_call>")}
    edit_json(tiny_copy / "tokenizer_config.json", added_tokens_decoder=markers)
    model = served(tiny_copy)
    call = model.tokenizer.encode('\n{"name": "now", "arguments": {}}\n', add_special_tokens=False)
    assert allows(model, [258, *call, 259], tools=TOOLS, tool_choice="required")


STRIPPING = ["strip", "metaspace", "only metaspace"]


def runs_of(inner, tokens, longest):
    ids = [each for each in map(inner.token_to_id, tokens) if each is not None]
    return [list(run) for n in range(1, longest + 1) for run in itertools.product(ids, repeat=n)]


@pytest.mark.parametrize("decoder", [*STRIPPING, "nothing"])
def test_a_chat_reply_is_as_the_decoder_gives_and_a_completion_goes_on(tiny_copy, decoder):
    inner = save_sentencepiece(tiny_copy, decoder, added=["▁▁▁"])
    model, prompt = served(tiny_copy), [inner.token_to_id("▁a")]
    for ids in runs_of(inner, ["<s>", "▁", "▁▁", "▁▁▁", "a", "▁a", "<0x20>"], 2):
        assert text_of(model, ids) == inner.decode(ids)
        echo = spec_for(model, prompt=prompt, echo=True).prompts[0].echo
        assert echo.text + text_of(model, ids, prompt=prompt) == inner.decode(prompt + ids)


@pytest.mark.parametrize("decoder", STRIPPING)
def test_a_grammar_allows_the_first_token_with_its_space_and_without(tiny_copy, decoder):
    inner = save_sentencepiece(tiny_copy, decoder)
    model = served(tiny_copy)
    any_object = {"response_format": {"type": "json_object"}}
    for text, fields in [("a a", {"guided_regex": "a a"}), ("{}", any_object)]:
        spaced = inner.encode(text, add_special_tokens=False).ids
        for ids in (spaced, [inner.token_to_id(text[0]), *spaced[1:]]):
            assert allows(model, ids, **fields)
            assert text_of(model, ids, **fields) == text
        assert not allows(model, [inner.token_to_id("▁"), *spaced], **fields)
        assert not allows(model, spaced, prompt="a", **fields)  # a completion keeps its space


@pytest.mark.parametrize("decoder", [*STRIPPING, "nothing"])
def test_a_choice_that_begins_with_a_space_keeps_it(tiny_copy, decoder):
    inner = save_sentencepiece(tiny_copy, decoder)
    model, fields = served(tiny_copy), {"guided_choice": [" a", "aa", ""]}
    runs = [[], *runs_of(inner, ["▁", "▁▁", "a", "▁a", "<0x20>"], 2)]
    replies = {text_of(model, ids, **fields) for ids in runs if allows(model, ids, **fields)}
    assert replies == {" a", "aa", ""}


def test_a_call_may_begin_with_a_space(tiny_copy):
    save_tokenizer(tiny_copy, TEMPLATE_STYLES["llama3"]["template"])
    inner, call = save_sentencepiece(tiny_copy), '{"name": "now", "parameters": {}}'
    ids = inner.encode(call, add_special_tokens=False).ids
    for fields in ({"tool_choice": "required"}, {"guided_regex": "a"}):
        assert allows(served(tiny_copy), ids, tools=TOOLS, **fields)
        assert text_of(served(tiny_copy), ids, tools=TOOLS, **fields) == "now{}"


def test_the_grammar_of_a_byte_level_tokenizer_has_no_space_before_it(tiny):
    grammar = spec_for(served(tiny), guided_regex="a").sampling.grammar
    assert grammar == '%llguidance {"no_forcing": true}\nstart:  body\nbody: /(?:a)/'


def test_a_grammar_needs_upgraded_workers_only_if_their_masks_differ(tiny, tiny_copy):
    def needs(folder, **fields):
        return spec_for(served(folder), **fields).record(0).needs

    assert needs(tiny, guided_choice=["a"]) == ()
    edit_json(tiny_copy / "tokenizer_config.json", added_tokens_decoder=NEW)
    assert needs(tiny_copy, guided_choice=["a"]) == ("whole-tokenizer",)
    assert needs(tiny_copy) == ()
