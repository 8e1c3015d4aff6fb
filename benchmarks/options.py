"""What narrower types cost in perplexity, and what speculative decoding gains."""

import math
import statistics
from pydoc_data.topics import topics

from benchmarks.server import DEFAULT_MODEL, Server
from kvbaton_cli.completions import Choice

_PASSAGE = topics["assignment"][:1200]
_TASKS = {
    "copying a text": f"{_PASSAGE}\n\nHere is the same text again.\n\n{_PASSAGE[:60]}",
    "a story": "Once upon a time, in a lighthouse at the end of the world,",
}


def _complete(server: Server, **body: object) -> Choice:
    if (result := server.client.complete(body)).error:
        raise RuntimeError(result.error)
    return result.choices[0]


def _logprobs(server: Server) -> list[float]:
    """On the start of each long topic in Python's built-in help."""
    texts = [text[:3000] for text in sorted(set(topics.values())) if len(text) > 3000][:20]
    choices = (_complete(server, prompt=t, echo=True, logprobs=0, max_tokens=0) for t in texts)
    return [logprob for choice in choices for logprob, _ in choice.logprobs[1:]]


def main() -> None:
    with Server(DEFAULT_MODEL, "--mixed=1") as plain:
        usual = _logprobs(plain)
        print(f"Perplexity on {len(usual)} tokens: {math.exp(-statistics.mean(usual)):.3f}")
        narrow = ["--activation-dtype=bfloat16"] if CpuBackend(1).can_narrow else []
        for option in ("--quantization=int8", *narrow):
            with Server(DEFAULT_MODEL, "--mixed=1", option) as other:
                logprobs = _logprobs(other)
            moved = sorted(abs(a - b) for a, b in zip(usual, logprobs, strict=True))
            print(f"{option}: {math.exp(-statistics.mean(logprobs)):.3f}", end="; ")
            print(f"a logprob moves by {statistics.median(moved):.3f}, at most {moved[-1]:.2f}")
        with Server(DEFAULT_MODEL, "--mixed=1", "--speculative-tokens=8") as guessing:
            for name, prompt in _TASKS.items():
                body = {
                    "prompt": prompt,
                    "max_tokens": 200,
                    "ignore_eos": True,
                    "seed": 0,
                    "logprobs": 0,
                }
                body["temperature"] = 0.8 if name == "a story" else 0
                rounds = [(_complete(plain, **body), _complete(guessing, **body)) for _ in range(3)]
                if any(a != b for a, b in rounds):
                    raise RuntimeError("speculation changed the output")
                ratios = sorted(sum(a.gaps_s()) / sum(b.gaps_s()) for a, b in rounds)
                print(f"Speculation, {name}: {ratios[1]:.2f} times the speed, with equal output")


if __name__ == "__main__":
    main()
