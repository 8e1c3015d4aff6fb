"""Where multimodal wrappers and re-saved checkpoints keep their EOS ids and their template."""

import json

import pytest

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.errors import SetupError
from kvbaton_router.text.template import ChatTemplate
from tests.support.templates import served
from tests.support.tiny_model import BOS, EOS, edit_json, save_tokenizer

ORDINARY, END_OF_TURN = 4, 258


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        ({"eos_token_id": None, "text_config": {"eos_token_id": [END_OF_TURN]}}, None, END_OF_TURN),
        ({"eos_token_id": END_OF_TURN, "text_config": {"eos_token_id": BOS}}, None, END_OF_TURN),
        ({"eos_token_id": END_OF_TURN}, EOS, END_OF_TURN),
        ({"eos_token_id": ORDINARY}, None, ORDINARY),
        ({"eos_token_id": ORDINARY}, END_OF_TURN, END_OF_TURN),
    ],
)
def test_eos_ids_are_found_and_a_stale_one_is_left_out(tiny_copy, config, generation, expected):
    save_tokenizer(tiny_copy, special=["<end_of_turn>"])
    stored = Checkpoint(tiny_copy).json("config.json")
    if "text_config" in config:
        config = config | {"text_config": stored | config["text_config"]}
    edit_json(tiny_copy / "config.json", **config)
    edit_json(tiny_copy / "generation_config.json", eos_token_id=generation)
    assert served(tiny_copy).eos_ids == {EOS, expected}


def test_a_processors_template_serves_if_the_tokenizer_has_none(tmp_path):
    def load(in_tokenizer, in_processor):
        save_tokenizer(tmp_path, in_tokenizer)
        (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": in_processor}))
        return ChatTemplate.load(Checkpoint(tmp_path), None)

    assert load("own", "processor's").text == "own"
    assert load(None, "processor's").text == "processor's"
    with pytest.raises(SetupError, match=r"chat_template\.json must be a text"):
        load(None, 7)
