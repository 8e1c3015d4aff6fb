"""A model with Kimi's tiktoken.model in place of tokenizer.json."""

import itertools
import json
import random
import shutil
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.checkpoint.added_tokens import TokenizerDescription
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.executor import vocabulary
from kvbaton.grammar.guides import Guide
from kvbaton.protocol.messages import Token
from kvbaton_router.text.output import TextOutput
from kvbaton_router.text.tokenizer import Tokenizer
from tests.router.rig import CHAT, COMPLETIONS, spec_of
from tests.support.templates import served
from tests.support.tiktoken_model import ATOMS, MARKERS, ordinary_tokens, save_tiktoken
from tests.support.tiny_model import edit_json, save_tokenizer

FIRST = len(ordinary_tokens())  # of the reserved ids
BYTES = [bytes([byte]) for byte in range(256)]


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("kimi") / "model")
    edit_json(folder / "config.json", vocab_size=FIRST + 256, eos_token_id=FIRST + 1)
    edit_json(folder / "generation_config.json", eos_token_id=FIRST + 2)
    return folder, save_tiktoken(folder)


@pytest.fixture(scope="module")
def model(saved):
    return served(saved[0])


@pytest.fixture(scope="module")
def oracle(saved):
    return saved[1]


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "model")


def digest_of(folder):
    return TokenizerDescription.read(Checkpoint(folder)).digest()


def tokenizer_in(folder):
    return Tokenizer(TokenizerDescription.read(Checkpoint(folder)))


def assert_same_ids(tokenizer, oracle, text):
    ids = tokenizer.encode(text, add_special_tokens=True)  # Kimi adds no BOS
    assert ids == oracle.encode(text, allowed_special="all")
    assert tokenizer.decode(ids) == text


TEXTS = {
    "CJK": "中文ab中文あカ々한 中。AB中文ba \U00020000中",
    "emoji": "a😀\u200d😀 😀!\n🫠",
    "contractions": "a's B'T ab're AB'VE a'm a'Ll a'd a'\u017f 's 中's a''s",
    "cases": "abAB ABab aBAb ǅa Aʰb e\u0301A\u0301",
    "digits": "1 12 129 1290 1290129 a12b ²²٣٣ 1.20",
    "white space": "a  b   \t a \n\n  b\r\n\r\n \u3000\u00a0a!\n\n/ \u0085\u001c   ",
    "long runs": " " * 30_001 + "A" * 30_001 + "中" * 30_001 + "\n" * 30_001,
    "a word that no merge makes": "xyz.xyz\nxyzxyz",
    "special tokens": f"[BOS] a <|im_end|> <think>[PAD]<|reserved_token_{FIRST + 5}|> [UNK",
    "a reserved name of an id that is named": f"<|reserved_token_{FIRST}|>",
    "nothing": "",
}


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_ids_are_those_of_tiktoken(model, oracle, text):
    assert_same_ids(model.tokenizer, oracle, text)


def test_any_three_kinds_of_character_are_split_as_by_tiktoken(model, oracle):
    for first in ATOMS:
        triples = [first + "".join(rest) for rest in itertools.product(ATOMS, repeat=2)]
        assert_same_ids(model.tokenizer, oracle, "[EOS]".join(triples))


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*ATOMS, "<think>", "[BOS]"]) | st.text(max_size=2), max_size=40))
def test_any_text_has_the_ids_of_tiktoken(model, oracle, parts):
    assert_same_ids(model.tokenizer, oracle, "".join(parts))


@pytest.mark.parametrize("seed", range(5))
def test_ranks_in_any_order_merge_as_in_tiktoken(tmp_path, seed):
    """Here a token can be made in many ways, and may rank before its own parts."""
    generator = random.Random(seed)
    words = [bytes(word) for size in range(2, 7) for word in itertools.product(b"ab", repeat=size)]
    oracle = save_tiktoken(tmp_path, [*BYTES, *generator.sample(words, 60)])
    texts = ["".join(generator.choices("ab", k=generator.randint(2, 30))) for _ in range(500)]
    assert_same_ids(tokenizer_in(tmp_path), oracle, "\n".join(texts))


def test_every_id_has_its_bytes_and_reserved_ones_are_special(model, oracle):
    ids = range(oracle.n_vocab)
    assert [model.tokenizer.bytes_of(i) for i in ids] == oracle.decode_tokens_bytes(ids)
    markers = {FIRST + place for place in MARKERS}
    assert model.tokenizer.special_ids == set(range(FIRST, FIRST + 256)) - markers
    assert model.eos_ids == {FIRST + 1, FIRST + 2}


def test_a_chat_is_tokenised_and_its_reply_streamed(model, oracle):
    spec = spec_of(CHAT, model, messages=[{"role": "user", "content": "中文 a's"}])
    prompt = "<|im_user|><|im_middle|>中文 a's<|im_end|><|im_assistant|><|im_middle|>"
    assert list(spec.prompts[0].token_ids) == oracle.encode(prompt, allowed_special="all")
    in_bytes = [oracle.encode_single_token(bytes([byte])) for byte in "😀".encode()]
    reply = [*in_bytes, FIRST + 5, FIRST + 13, FIRST + 2, *oracle.encode("a")]
    output = TextOutput(model.tokenizer, spec.record(0).sampling, [], spec.layout)
    pieces = list(output.take(deque(Token(0, 0, each) for each in reply)))
    assert [piece.text for piece in pieces] == ["", "", "", "😀", "", "<|tool_call_begin|>", ""]
    assert pieces[-1].finish_reason == "stop"


def test_a_worker_has_the_routers_digest_and_masks_the_same_tokens(model, oracle):
    loaded = vocabulary.load_vocabulary(Checkpoint(model.folder))
    assert loaded.digest == model.tokenizer_digest
    sampling = spec_of(COMPLETIONS, model, prompt="a", guided_regex="中文").record(0).sampling
    guide = Guide(loaded.compiler, sampling, model.vocab_size)

    def allowed_after(output):
        with ThreadPoolExecutor(1) as threads:
            mask = int.from_bytes(guide.follow(output, threads).result(), "little")
        return {i for i in range(model.vocab_size) if mask >> i & 1}

    starts = {i for i, token in enumerate(ordinary_tokens()) if "中文".encode().startswith(token)}
    assert allowed_after([]) == starts
    assert allowed_after(oracle.encode("中文")) == model.eos_ids


def test_the_digest_stays_the_same_between_releases(tmp_path):
    save_tiktoken(tmp_path, [*BYTES, b"ab", b"bc", b"abc"])
    assert digest_of(tmp_path) == "bfc83959ae891e1ac2026ca839bf0f93"


def test_a_preloaded_vocabulary_serves_until_a_rank_or_a_name_changes(folder, monkeypatch):
    monkeypatch.setattr(vocabulary, "_preloaded", {})
    checkpoint, digests = Checkpoint(folder), set()
    edits = [("tiktoken.model", "eHl6 ", "eHl4 "), ("tokenizer_config.json", "<think>", "<t>")]
    for name, old, new in edits:
        vocabulary.preload_vocabulary(checkpoint)
        digests.add(vocabulary.load_vocabulary(checkpoint).digest)
        (folder / name).write_text((folder / name).read_text().replace(old, new))
        assert vocabulary.load_vocabulary(checkpoint).digest not in digests


SAVED_OTHERWISE = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "no last newline": lambda text: text.strip().encode(),
    "empty lines and tabs": lambda text: text.replace(" ", "\t").replace("\n", " \n\n").encode(),
    "sorted": lambda text: "\n".join(sorted(text.splitlines())).encode(),
}


@pytest.mark.parametrize("save", SAVED_OTHERWISE.values(), ids=SAVED_OTHERWISE)
def test_a_file_that_is_saved_otherwise_is_the_same_tokenizer(folder, model, save):
    path = folder / "tiktoken.model"
    path.write_bytes(save(path.read_text()))
    assert digest_of(folder) == model.tokenizer_digest


DAMAGE = {
    "Git LFS pointer": lambda lines: ["version https://git-lfs.github.com/spec/v1", "size 9"],
    "line 1 of .*<!DOCTYPE html>": lambda lines: ["<!DOCTYPE html>"],
    "line 3 of .*'YQ=='": lambda lines: [*lines[:2], "YQ=="],
    "line 3 of .*'Y!Q== 2'": lambda lines: [*lines[:2], "Y!Q== 2"],
    "line 1 of .*1 to 4096 bytes": lambda lines: ["YWFh" * 2000 + " 0"],
    "line 3 of .*second rank": lambda lines: [*lines[:2], lines[0].split()[0] + " 2"],
    "no token has the rank 300": lambda lines: lines[:300] + lines[301:],
    f"no token has the rank {FIRST}": lambda lines: [*lines, "enp6 7"],
    "no token for the byte 0xff": lambda lines: ["enp6 0", *lines[1:]],
    "no token for the byte": lambda lines: [],
    f"has {FIRST - 1} tokens.*cut short": lambda lines: lines[:-1],
    f"has {FIRST + 1} tokens.*another model": lambda lines: [*lines, f"enp6 {FIRST}"],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_is_named_with_its_fault(folder, cause):
    path = folder / "tiktoken.model"
    path.write_text("\n".join(DAMAGE[cause](path.read_text().splitlines())))
    with pytest.raises(SetupError, match=cause) as caught:
        served(folder)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ({}, "needs added_tokens_decoder"),
        ({0: 7}, "added_tokens_decoder .* is malformed"),
        ({0: "[BOS]", 1: "[BOS]"}, f"gives the id {FIRST + 1} the name '.BOS.'"),
        ({0: "ab"}, f"gives the id {FIRST} the name 'ab'"),
        ({0: ""}, f"gives the id {FIRST} the name ''"),
        ({0: "[BOS]", 10**12: "[EOS]"}, "far beyond the vocabulary"),
    ],
)
def test_special_tokens_that_cannot_have_their_ids_are_refused(folder, names, cause):
    listed = {FIRST + place: {"content": name} for place, name in names.items()}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    with pytest.raises(SetupError, match=cause):
        served(folder)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_fine_tunes_token_has_its_listed_id_if_the_model_has_that(folder, oracle, is_wrapped):
    listed = Checkpoint(folder).json("tokenizer_config.json")["added_tokens_decoder"]
    listed |= {FIRST + 258: {"content": "<new>"}, FIRST + 259: {"content": "<beyond>"}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    config = {"vocab_size": FIRST + 259}
    (folder / "config.json").write_text(
        json.dumps({"text_config": config} if is_wrapped else config)
    )
    ids = tokenizer_in(folder).encode("<new><beyond>", add_special_tokens=False)
    assert ids == [FIRST + 258, *oracle.encode("<beyond>")]


@pytest.mark.parametrize(
    ("auto_map", "model_type"),
    [
        ({"AutoTokenizer": ["tokenization_moonshot.TikTokenTokenizer", None]}, "deepseek_v3"),
        ({"AutoTokenizer": ["org/base--tokenization_kimi.TikTokenTokenizer", None]}, "llama"),
        (["tokenization_kimi.TikTokenTokenizer", None], "llama"),
        (None, "kimi_k2"),
        ({"AutoProcessor": "processor.Processor"}, "kimi_k25"),
    ],
)
def test_kimis_tokenizer_is_known_by_its_class_or_its_model(folder, model, auto_map, model_type):
    edit_json(folder / "tokenizer_config.json", auto_map=auto_map)
    edit_json(folder / "config.json", model_type=model_type)
    assert digest_of(folder) == model.tokenizer_digest


@pytest.mark.parametrize(
    ("auto_map", "model_type", "name"),
    [
        (
            {"AutoTokenizer": [None, "other.TikTokenTokenizer"]},
            "kimi_k2",
            "other.TikTokenTokenizer",
        ),
        (None, "llama", "TikTokenTokenizer"),
    ],
)
def test_another_models_file_is_refused_by_name(folder, auto_map, model_type, name):
    edit_json(folder / "tokenizer_config.json", auto_map=auto_map)
    edit_json(folder / "config.json", model_type=model_type)
    with pytest.raises(SetupError, match=f"how to split .* class is {name}, .* is {model_type}"):
        tokenizer_in(folder)


@pytest.mark.parametrize(
    ("changes", "used"),
    [
        ({}, "tiktoken.model"),
        ({"auto_map": None}, "tokenizer.json"),
        ({"added_tokens_decoder": None}, "tokenizer.json"),
    ],
)
def test_kimis_own_file_prevails_over_a_conversion(folder, oracle, tmp_path, changes, used):
    save_tokenizer(tmp_path)
    shutil.copy(tmp_path / "tokenizer.json", folder)
    edit_json(folder / "tokenizer_config.json", **changes)
    expected = {
        "tiktoken.model": oracle.encode("xyz"),
        "tokenizer.json": tokenizer_in(tmp_path).encode("xyz", add_special_tokens=False),
    }
    assert tokenizer_in(folder).encode("xyz", add_special_tokens=False) == expected[used]
