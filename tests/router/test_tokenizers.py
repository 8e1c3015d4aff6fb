"""Tokenizers of other makes than the tiny model's: the router and the grammars agree with each."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import PreTrainedTokenizerFast

from kvbaton.errors import SetupError
from kvbaton.model.checkpoint import Checkpoint
from kvbaton.model.grammar import Compiler, Guide
from kvbaton_router.api.prepare import prepare
from kvbaton_router.schema.chat import ChatRequest
from kvbaton_router.text.tokenizer import Tokenizer
from tests.support.dialects import DIALECTS, HELLO, TOOLS, served
from tests.support.tiny_model import edit_json, save_tokenizer

THREADS = ThreadPoolExecutor(1)


def listed(content, special=False, **flags):
    plain = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], False)
    return plain | {"content": content, "special": special} | flags


def allows(model, ids, **fields):
    """Whether a worker's masks let the model write these tokens, and then EOS."""
    request = ChatRequest.model_validate({"messages": HELLO} | fields)
    sampling = prepare(request, model, [8192], (0.0, "")).records[0].sampling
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
    "in older files": {
        "added_tokens.json": {"<b>": 259, "<a>": 258},
        "special_tokens_map.json": {"pad_token": "<b>", "unk_token": listed("<c>", lstrip=True)},
    },
}


@pytest.mark.parametrize("files", SIDE_FILES.values(), ids=SIDE_FILES)
def test_added_tokens_are_those_of_transformers(tiny_copy, files):
    checkpoint = Checkpoint(tiny_copy)
    digest = checkpoint.tokenizer_digest()
    for name, content in files.items():
        (tiny_copy / name).write_text(json.dumps(checkpoint.json(name) | content))
    oracle, tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny_copy), Tokenizer(checkpoint)
    text = "x<a> y <b> z <c><s> x"
    assert tokenizer.encode(text, add_special_tokens=True) == oracle.encode(text)
    assert tokenizer.special_ids == {i for i, t in oracle.added_tokens_decoder.items() if t.special}
    assert Compiler(checkpoint).tokenizer.vocab_size == len(oracle)
    assert checkpoint.tokenizer_digest() == digest


@pytest.mark.parametrize("given", [[], {"a": listed("<a>")}, {"9": "<a>"}, {"9": {"special": 1}}])
def test_a_malformed_list_of_added_tokens_is_named(tiny_copy, given):
    edit_json(tiny_copy / "tokenizer_config.json", added_tokens_decoder=given)
    with pytest.raises(SetupError, match="added_tokens_decoder"):
        Tokenizer(Checkpoint(tiny_copy))


def test_a_grammar_takes_markers_that_only_the_tokenizers_config_lists(tiny_copy):
    save_tokenizer(tiny_copy, DIALECTS["hermes"]["template"])
    markers = {"258": listed("<tool_call>"), "259": listed("</tool_call>")}
    edit_json(tiny_copy / "tokenizer_config.json", added_tokens_decoder=markers)
    model = served(tiny_copy)
    call = model.tokenizer.encode('\n{"name": "now", "arguments": {}}\n', add_special_tokens=False)
    assert allows(model, [258, *call, 259], tools=TOOLS, tool_choice="required")
