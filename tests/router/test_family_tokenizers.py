"""What is peculiar to the tokenizer files of DeepSeek, Gemma 3 and multimodal wrappers."""

import json

import pytest
from llguidance import LLMatcher
from tokenizers import AddedToken, decoders, models, normalizers, processors
from tokenizers import Tokenizer as Inner
from transformers import AutoTokenizer

from kvbaton.checkpoint.added_tokens import TokenizerDescription
from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton.grammar.compiler import Compiler
from kvbaton_router.text.tokenizer import Tokenizer
from tests.support.tiny_model import edit_json, save_tokenizer

DEEPSEEK_MARKER = "<\uff5ctool▁calls▁begin\uff5c>"
GEMMA_WRAPPER = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}


def digest_of(folder):
    return TokenizerDescription.read(Checkpoint(folder)).digest()


def tokenizer_in(folder):
    return Tokenizer(TokenizerDescription.read(Checkpoint(folder)))


def save_deepseek(folder):
    """It is byte-level, though it names Llama's class. Its markers hold SentencePiece's space."""
    save_tokenizer(folder, added=[DEEPSEEK_MARKER])
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v3"}))


def save_gemma(folder, config=GEMMA_WRAPPER):
    """Runs of white space and HTML tags are added tokens, and rare characters are bytes."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<end_of_turn>"]
    added = ["\n", "\n\n", "▁▁", "<b>", "</h1>", "<unused0>"]
    names = [*special, *added, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocab = {name: i for i, name in enumerate(names)}
    inner = Inner(models.BPE(vocab, [("▁", "▁"), ("▁", "a")], byte_fallback=True))
    inner.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence(steps)
    inner.add_special_tokens(special)
    inner.add_tokens([AddedToken(name, normalized=False) for name in [*added, "<new>"]])
    inner.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", 2)])
    inner.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("save", [save_deepseek, save_gemma])
@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_ids_and_streamed_text_are_those_of_transformers(tmp_path, save, add_special_tokens):
    save(tmp_path)
    oracle, tokenizer = AutoTokenizer.from_pretrained(tmp_path), tokenizer_in(tmp_path)
    text = f" a  a\n\n\n<b>中😀{DEEPSEEK_MARKER}<end_of_turn>"
    ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    assert ids == oracle.encode(text, add_special_tokens=add_special_tokens)
    streamed = [tokenizer.first_bytes_of(ids[0]), *map(tokenizer.bytes_of, ids[1:])]
    assert b"".join(streamed).decode() == oracle.decode(ids)


@pytest.mark.parametrize(
    ("config", "tags"),
    [
        (GEMMA_WRAPPER, {"<b>", "</h1>"}),
        (GEMMA_WRAPPER["text_config"], {"<b>", "</h1>"}),
        ({"model_type": "llama"}, set()),  # as on a worker of an earlier release
    ],
)
def test_text_under_a_grammar_may_hold_gemmas_html_tags(tmp_path, config, tags):
    save_gemma(tmp_path, config)
    tokenizer, compiler = tokenizer_in(tmp_path), Compiler(Checkpoint(tmp_path))
    matcher = compiler.compile(LLMatcher.grammar_from_regex("(?s:.*)"))
    allowed = {name for name, i in tokenizer.added_ids.items() if matcher.validate_tokens([i])}
    assert allowed - {"<pad>"} == {"\n", "\n\n", "▁▁", *tags}  # <pad> stands in for EOS
    assert compiler.tokenizer.vocab_size == tokenizer.added_ids["<new>"] + 1


def test_a_token_beyond_a_wrapped_models_embeddings_stays_text(tmp_path):
    save_tokenizer(tmp_path)
    as_text = tokenizer_in(tmp_path).encode("<image>", add_special_tokens=False)
    edit_json(tmp_path / "tokenizer_config.json", pad_token="<pad>", image_token="<image>")
    config = {"vocab_size": 300, "text_config": {"vocab_size": 259}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ids = tokenizer_in(tmp_path).encode("<pad><image>", add_special_tokens=False)
    assert ids == [258, *as_text]


def test_tekken_json_is_left_alone_and_does_not_replace_tokenizer_json(tiny, tiny_copy):
    (tiny_copy / "tekken.json").write_text("{}")
    assert digest_of(tiny_copy) == digest_of(tiny)
    (tiny_copy / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match=r"cannot read .*tokenizer.json.*only .*tekken.json"):
        tokenizer_in(tiny_copy)
