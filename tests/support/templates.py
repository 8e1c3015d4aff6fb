"""Small chat templates with the habits of each family's own, and the tokens that go with them."""

import shutil

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from kvbaton_router.served import ServedModel
from kvbaton_router.settings import ModelSettings
from tests.support.tiny_model import BOS, TEMPLATE, save_tokenizer

_HERMES = """\
{% if tools %}[tools]{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}
{% for m in messages %}[{{ m.role }}]
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{% generation %}{{ m.content + "" }}{% endgeneration %}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{% endfor %}
{% if add_generation_prompt %}[assistant]{{ opening }}
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
_LLAMA3 = """\
{{ bos_token }}{{ strftime_now("%Y") }}
{% if tools is not none %}Write "parameters". {{ tools | tojson(indent=2) }}{% endif %}
{% for m in messages %}[{{ "ipython" if m.role == "tool" else m.role }}]
{% if "tool_calls" in m %}{{ m.tool_calls[0].function.arguments.items() | list }}
{% else %}{{ m.content | trim }}{% endif %}{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""
_MISTRAL = """\
{% if tools %}{% for key, value in tools[0].function.items() %}{{ key }}{{ value }}{% endfor %}
{% endif %}
{% for m in messages %}{{ m.content }}
{% for id in m.tool_calls | map(attribute="id") | list + [m.tool_call_id or "123456789"] %}
{% if id | length != 9 %}{{ raise_exception("bad id") }}{% endif %}{{ id }}{% endfor %}
{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | tojson }}{% endif %}{% endfor %}"""

TEMPLATE_STYLES = {
    "none": {"template": TEMPLATE},
    "hermes": {
        "template": _HERMES,
        "added": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    },
    "hermes in plain text": {"template": _HERMES},
    "llama3": {"template": _LLAMA3, "special": ["<|python_tag|>"]},
    "mistral": {"template": _MISTRAL, "special": ["[TOOL_CALLS]"]},
}
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 2, "maxLength": 6},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
}
WEATHER = {"name": "weather", "description": "Le temps à venir", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, {"name": "now"})]
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}


def with_template(tiny, folder, style):
    """Copies the model to `folder`, with the template and the tokens of one of TEMPLATE_STYLES."""
    shutil.copytree(tiny, folder)
    save_tokenizer(folder, **TEMPLATE_STYLES[style])
    return folder


def save_sentencepiece(folder, decoder="strip", special=(), added=()):
    """A tokenizer.json in Llama 2's style. `decoder` says what takes its first space off."""
    words = ["▁", "a", "{", "▁a", "▁{", "▁▁"]
    fallback = decoder != "only metaspace"
    others = [f"<0x{byte:02X}>" for byte in range(256)] if fallback else [*'b}"']
    vocab = {token: i for i, token in enumerate(["<s>", "</s>", *others, *words])}
    merges = [("▁", "a"), ("▁", "{"), ("▁", "▁")]
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=fallback))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    joined = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = {
        "strip": decoders.Sequence([*joined, decoders.Strip(" ", 1, 0)]),
        "metaspace": decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()]),
        "only metaspace": decoders.Metaspace(),
        "nothing": decoders.Sequence(joined),
    }[decoder]
    tokenizer.add_special_tokens(["<s>", "</s>", *special])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def served(folder, **settings):
    named = {"model": str(folder), "served_model_name": "tiny"}
    return ServedModel.load(ModelSettings(**named | settings))
