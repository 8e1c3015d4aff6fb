"""A one-layer checkpoint that recites given replies, so that a parser can be tested end to end."""

import itertools
import re
from collections import defaultdict

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_model import CONFIG, save_model

_VOCAB = CONFIG["vocab_size"]
_FIRST_LOGIT = 40
# With this, a token that has several successors takes them in turn.
SAMPLING = {"temperature": 0, "presence_penalty": 2}


def pieces_of(script, markers):
    """Cuts a reply into its markers and the texts between them. Each piece must be one token."""
    return [each for each in re.split(f"({'|'.join(map(re.escape, markers))})", script) if each]


def save_reciter(folder):
    """Its layer adds nothing, so each token's logits follow from the token before it alone."""
    save_model(folder, hidden_size=_VOCAB + 5, num_hidden_layers=1, dtype=torch.float32)
    return folder


def teach(folder, scripts):
    """Each script is a list of token ids, which starts with the prompt's last token."""
    successors = defaultdict(dict)
    for script in scripts:
        for token, successor in itertools.pairwise(script):
            successors[token].setdefault(successor, _FIRST_LOGIT - len(successors[token]) / 4)
    path = folder / "model.safetensors"
    tensors = {name: torch.zeros_like(each) for name, each in load_file(path).items()}
    embeddings, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    embeddings.fill_diagonal_(1)
    tensors["model.norm.weight"].fill_(embeddings.shape[1] ** -0.5)
    for token, logits in successors.items():
        head[list(logits), token] = torch.tensor(list(logits.values()))
    save_file(tensors, path, {"format": "pt"})
