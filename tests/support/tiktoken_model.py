"""A small tokenizer in the files that Kimi ships, and tiktoken itself as its oracle."""

import base64
import functools
import json
import random

import tiktoken

# As Kimi's tokenizer has it, and on purpose not imported from the product.
PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# One or more of each kind of character that the pattern tells apart.
ATOMS = [
    *"abABsé'1290.!/-",
    *" \t\r\n\u00a0\u3000\u0085\u001c",
    *"中文々あカ한ǅʰ\u0301²٣😀\u200d\U00020000",
    *["'s", "'T", "'re", "'VE", "'m", "'Ll", "'d", "'\u017f", "  "],
]
NUM_RESERVED = 256
# By their place among the reserved ids, which has gaps as Kimi's does.
SPECIAL = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 4: "<|im_assistant|>"}
SPECIAL |= {17: "<|im_middle|>", 254: "[UNK]", 255: "[PAD]"}
MARKERS = {13: "<|tool_call_begin|>", 22: "<think>", 23: "</think>"}
TEMPLATE = (
    "{% for m in messages %}<|im_{{ m.role }}|><|im_middle|>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|><|im_middle|>{% endif %}"
)


@functools.cache
def ordinary_tokens():
    """Every pair of atoms is a token, so a word boundary in a wrong place changes the ids."""
    atoms = [atom.encode() for atom in ATOMS]
    starts = [atom[:end] for atom in atoms for end in range(2, len(atom) + 1)]
    pairs = [first + second for first in atoms for second in atoms]
    generator = random.Random(0)
    generator.shuffle(pairs)
    longer = [generator.choice(pairs) + generator.choice(atoms) for _ in range(500)]
    every_byte = [bytes([byte]) for byte in reversed(range(256))]
    unreachable = [b"xyz"]  # no merge leads to it, but tiktoken finds it as a whole word
    return tuple(dict.fromkeys([*every_byte, *starts, *pairs, *longer, *unreachable]))


def save_tiktoken(folder, tokens=None, template=TEMPLATE):
    """Replaces the folder's tokenizer, and returns tiktoken's own for the same files."""
    tokens = tokens or ordinary_tokens()
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('remote code was run')")
    (folder / "chat_template.jinja").write_text(template)
    names = {len(tokens) + place: name for place, name in (SPECIAL | MARKERS).items()}
    listed = {
        i: {"content": name, "special": name in SPECIAL.values()} for i, name in names.items()
    }
    settings = {
        "added_tokens_decoder": listed,
        "additional_special_tokens": ["<|im_end|>", "<|im_user|>"],
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
    }
    settings |= {f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "unk", "pad")}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    reserved = range(len(tokens), len(tokens) + NUM_RESERVED)
    return tiktoken.Encoding(
        "tiny",
        pat_str=PATTERN,
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={names.get(i, f"<|reserved_token_{i}|>"): i for i in reserved},
    )
