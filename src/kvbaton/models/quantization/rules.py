"""Which of a checkpoint's modules have which scheme."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kvbaton.models.quantization.scheme import Scheme
from kvbaton.models.wrappers import wrapped_names

FP8_KV = "FP8"
_PHRASE = re.compile(r"\w+(\.\w+)*")


@dataclass(frozen=True)
class Modules:
    """Those whose name is one of `names`, begins with a match of a pattern, or has a phrase in it.

    A phrase is whole words with dots between them. Publishers list hundreds, and a model may have
    100,000 modules, so phrases are looked up instead of being matched one by one.
    """

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()
    phrases: frozenset[str] = frozenset()

    def __contains__(self, name: str) -> bool:
        if name in self.names or self._has_phrase(name):
            return True
        return any(pattern.match(name) for pattern in self.patterns)

    def _has_phrase(self, name: str) -> bool:
        words = name.split(".")
        if self._last_words.isdisjoint(words):
            return False
        bounds = itertools.combinations(range(len(words) + 1), 2)
        return any(".".join(words[start:end]) in self.phrases for start, end in bounds)

    @cached_property
    def _last_words(self) -> set[str]:
        return {phrase.rpartition(".")[2] for phrase in self.phrases}


class Rule(NamedTuple):
    modules: Modules
    scheme: Scheme | None  # None leaves them unquantised


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's quantisation. The first rule that has a module applies to it."""

    rules: tuple[Rule, ...]
    has_fp8_activations: bool = False  # the checkpoint was made for FP8 activations
    # The type of KV cache that the checkpoint says it has scales for: FP8_KV, or another's name.
    kv_scales_for: str | None = None
    is_wrapped: bool = False  # the rules may name modules as a multimodal wrapper does

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme))

    @property
    def label(self) -> str:
        """Names the schemes for people, such as "FP8 (128x128 blocks)"."""
        return " and ".join(sorted({scheme.label for scheme in self.schemes}))

    @property
    def name(self) -> str:
        """Names the schemes in one word, such as "fp8-block128x128"."""
        return "+".join(sorted({scheme.name for scheme in self.schemes}))

    def planned_scheme(self, module: str) -> Scheme | None:
        """Returns None if the config leaves the module unquantised."""
        return next((rule.scheme for rule in self._rules_with(module)), None)

    def stored_scheme(self, module: str) -> Scheme | None:
        """Returns the scheme of a module with quantised tensors, even if the config ignores it.

        Returns None if the config has several schemes and does not say which is the module's.
        """
        for rule in self._rules_with(module):
            if rule.scheme:
                return rule.scheme
        return self.schemes[0] if len(self.schemes) == 1 else None

    def _rules_with(self, module: str) -> Iterator[Rule]:
        """A config may use transformers' own names for Mixtral's experts and Nemotron's layers."""
        renamed = module.replace(".block_sparse_moe.", ".mlp.").replace("backbone.", "model.")
        names = {module, renamed}
        if self.is_wrapped:
            names |= {wrapped for name in names for wrapped in wrapped_names(name)}
        return (rule for rule in self.rules if any(name in rule.modules for name in names))


def matching(expressions: Iterable[str]) -> Modules:
    """Raises a ValueError for a regular expression that is not valid."""
    try:
        return Modules(patterns=tuple(map(re.compile, expressions)))
    except re.error as error:
        raise ValueError(f"{error.pattern!r} is not a regular expression: {error}") from error


def within(expressions: Iterable[str]) -> Modules:
    """Selects the modules that the expressions name, and all modules inside those.

    An expression matches whole words anywhere in a name. So `mlp.gate` selects each layer's router,
    but no `mlp.gate_proj`, and `model.layers.1` selects all of that layer, but none of layer 10.
    """
    phrases, alternatives = set(), []
    for given in expressions:
        expression = re.sub(r"\\?\.$", "", given)
        unescaped = expression.replace(r"\.", ".")
        if _PHRASE.fullmatch(unescaped):
            phrases.add(unescaped)
        else:
            alternatives.append(f"(?:{expression})")
    anywhere = rf"(?:[^.]+\.)*?(?:{'|'.join(alternatives)})(?:\.|$)"
    patterns = matching([anywhere]).patterns if alternatives else ()
    return Modules(patterns=patterns, phrases=frozenset(phrases))


ALL = matching([""])
LM_HEAD = within(["lm_head"])
