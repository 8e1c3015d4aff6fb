"""What narrower types cost in perplexity, and what speculative decoding gains."""

import argparse
import math
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.server import DEFAULT_MODEL, Server, quantized_copy
from kvbaton_cli.completions import Choice

# One for each kind of number and of scale. Other publishers' layouts store the same kinds.
_LAYOUTS = (
    "fp8-block",
    "ct-fp8-channel",
    "modelopt-fp8",
    "ct-int8",
    "gptq-int8",
    "awq",
    "gptq",
    "ct-int4",
    "modelopt-nvfp4",
    "ct-mxfp4",
)
_PASSAGE = topics["assignment"][:1200]
_TASKS = {
    "copying a text": f"{_PASSAGE}\n\nHere is the same text again.\n\n{_PASSAGE[:60]}",
    "a story": "Once upon a time, in a lighthouse at the end of the world,",
}


def _complete(server: Server, **body: object) -> Choice:
    if (result := server.client.complete(body)).error:
        raise RuntimeError(result.error)
    return result.choices[0]


def _texts() -> list[str]:
    """The start of each long topic in Python's built-in help."""
    return [text[:3000] for text in sorted(set(topics.values())) if len(text) > 3000][:20]


def _logprobs(*flags: str, model: str | Path = DEFAULT_MODEL) -> list[float]:
    with Server(model, "--mixed=1", *flags) as server:
        choices = [
            _complete(server, prompt=text, echo=True, logprobs=0, max_tokens=0) for text in _texts()
        ]
    return [logprob for choice in choices for logprob, _ in choice.logprobs[1:]]


def _logprobs_of_transformers() -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    found: list[float] = []
    for text in _texts():
        ids = torch.tensor(tokenizer.encode(text))
        with torch.no_grad():
            logits = model(ids[None]).logits[0, :-1].float()
        found += logits.log_softmax(1)[range(len(logits)), ids[1:]].tolist()
    return found


def _compare(name: str, logprobs: list[float], in_float32: list[float]) -> None:
    moved = [abs(a - b) for a, b in zip(in_float32, logprobs, strict=True)]
    print(
        f"{name}: perplexity {math.exp(-statistics.mean(logprobs)):.3f} on {len(logprobs)} tokens; "
        f"a logprob moves by {statistics.median(moved):.3f}, at most {max(moved):.2f}"
    )


def _perplexities() -> None:
    in_float32 = _logprobs("--activation-dtype=float32")
    _compare("--activation-dtype=float32", in_float32, in_float32)
    _compare("The default", _logprobs(), in_float32)
    _compare("--quantization=int8", _logprobs("--quantization=int8"), in_float32)
    _compare("--kv-dtype=fp8", _logprobs("--kv-dtype=fp8"), in_float32)
    for layout in _LAYOUTS:
        with tempfile.TemporaryDirectory() as parent:
            model = quantized_copy(DEFAULT_MODEL, layout, Path(parent))
            _compare(layout, _logprobs(model=model), in_float32)


def _transformers() -> None:
    in_float32 = _logprobs("--activation-dtype=float32")
    _compare("transformers in bfloat16", _logprobs_of_transformers(), in_float32)


def _speculation() -> None:
    with (
        Server(DEFAULT_MODEL, "--mixed=1") as plain,
        Server(DEFAULT_MODEL, "--mixed=1", "--speculative-tokens=8") as guessing,
    ):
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


def main() -> None:
    parts = {
        "perplexity": _perplexities,
        "transformers": _transformers,
        "speculation": _speculation,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
