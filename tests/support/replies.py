"""A request's reply without a worker: parsed from given tokens, or drawn from its grammar."""

import functools
import json
import random
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.grammar.compiler import Compiler
from kvbaton.protocol.messages import Token
from kvbaton_router.text.output import TextOutput
from kvbaton_router.text.trial import Job, judge
from tests.support.tiny_model import EOS


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # of a name and the arguments' text

    def decoded_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def encode(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


def parse_tokens(model, spec, token_ids):
    reply = Reply()
    output = TextOutput(model.tokenizer, spec.record(0).sampling, spec.stop, spec.layout)
    for piece in output.take(deque(Token(0, 0, each) for each in [*token_ids, EOS])):
        for kind, text in piece.deltas:
            if kind == "call":
                reply.calls.append((text, ""))
            elif kind == "arguments":
                reply.calls[-1] = (reply.calls[-1][0], reply.calls[-1][1] + text)
            else:
                setattr(reply, kind, getattr(reply, kind) + text)
    return reply


@functools.cache
def _compiler(folder):
    return Compiler(Checkpoint(folder))


def checked_grammar(model, spec):
    """The grammar as workers would get it. Raises ValueError where the router would refuse it."""
    for treatment in ("none", "rewrite"):
        verdict = judge(_compiler(model.folder), Job(spec.sampling.grammar, treatment))
        if not verdict.fault:
            return verdict.rewritten or spec.sampling.grammar
    raise ValueError(verdict.fault)


def allows(model, spec, text):
    matcher = _compiler(model.folder).matcher(checked_grammar(model, spec))
    for token_id in encode(model, text):  # only masks show where the lexer runs out of fuel
        if not matcher.compute_bitmask()[token_id // 8] >> token_id % 8 & 1:
            return False
        matcher.consume_token(token_id)
    return matcher.is_accepting()


def random_replies(model, spec, hopes, count):
    """Walks through the grammar. It leans toward the `hopes`, so that free text soon ends.

    It writes each of them with the tokens that it has, and also spells it byte by byte.
    """
    compiler = _compiler(model.folder)
    grammar = checked_grammar(model, spec)
    wishes = [encode(model, hope) for hope in hopes]
    wishes += [[each for char in hope for each in encode(model, char)] for hope in hopes]
    for seed in range(count):
        chance, matcher, output, wish = random.Random(seed), compiler.matcher(grammar), [], []
        while True:
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            assert not matcher.is_error(), (matcher.get_error(), model.tokenizer.decode(output))
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            allowed = [each for each in allowed if each != compiler.tokenizer.eos_token]
            if matcher.is_accepting() and (not allowed or (not wish and chance.random() < 0.3)):
                break
            assert len(output) < 20_000, "the grammar finds no end"
            wish = wish or chance.choice([*wishes, []])
            is_granted = wish and wish[0] in allowed
            output.append(wish[0] if is_granted else chance.choice(allowed))
            wish = wish[1:] if is_granted else []
            matcher.consume_token(output[-1])
        yield parse_tokens(model, spec, output)
