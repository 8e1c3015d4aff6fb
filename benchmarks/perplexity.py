"""What narrower types cost in perplexity, and how far they move a token's logprob."""

import math
import statistics
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.layouts import LAYOUTS, quantized_copy
from benchmarks.server import Server
from benchmarks.table import Table, new_parser, report

_TEXT_CHARACTERS = 3000
_OPTIONS = {
    "bfloat16 with no flag": [],
    "`--kv-dtype fp8`, with scales of 1": ["--kv-dtype=fp8"],
    "`--quantization int8`": ["--quantization=int8"],
}
_USUAL_LAYOUTS = ["fp8-block", "ct-int8", "modelopt-nvfp4", "awq", "gptq", "ct-mxfp4"]


def _texts(count: int) -> list[str]:
    """Returns the start of each long topic in Python's built-in help."""
    long_topics = [text for text in sorted(set(topics.values())) if len(text) > _TEXT_CHARACTERS]
    return [text[:_TEXT_CHARACTERS] for text in long_topics[:count]]


def _logprobs(texts: list[str], model: str | Path, *flags: str) -> list[float]:
    found: list[float] = []
    with Server(model, "--mixed=1", *flags) as server:
        for text in texts:
            body = {"prompt": text, "echo": True, "logprobs": 0, "max_tokens": 0}
            result = server.client.complete(body)
            if result.error:
                raise RuntimeError(result.error)
            found += [logprob for logprob, _ in result.choices[0].logprobs[1:]]
    return found


def _logprobs_of_transformers(texts: list[str], name: str) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(name)
    found: list[float] = []
    for text in texts:
        ids = torch.tensor(tokenizer.encode(text))
        with torch.no_grad():
            logits = model(ids[None]).logits[0, :-1].float()
        found += logits.log_softmax(1)[range(len(logits)), ids[1:]].tolist()
    return found


def _perplexity(logprobs: list[float]) -> str:
    return f"{math.exp(-statistics.mean(logprobs)):.3f}"


def measure(model: str, texts: list[str], layouts: list[str], *, with_transformers: bool) -> Table:
    in_float32 = _logprobs(texts, model, "--activation-dtype=float32")
    table = Table(["Weights or option", "Perplexity", "A logprob moves by: median, most"])
    table.note = f"The text has {len(in_float32):,} tokens."
    table.add("bfloat16 with `--activation-dtype float32`", _perplexity(in_float32), "")

    def compare(name: str, logprobs: list[float]) -> None:
        moved = [abs(a - b) for a, b in zip(in_float32, logprobs, strict=True)]
        table.add(name, _perplexity(logprobs), f"{statistics.median(moved):.3f}, {max(moved):.2f}")

    for name, flags in _OPTIONS.items():
        compare(name, _logprobs(texts, model, *flags))
    for layout in layouts:
        with tempfile.TemporaryDirectory() as parent:
            compare(LAYOUTS[layout], _logprobs(texts, quantized_copy(model, layout, Path(parent))))
    if with_transformers:
        compare("transformers in bfloat16", _logprobs_of_transformers(texts, model))
    return table


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--texts", type=int, default=8, help="of about 700 tokens each")
    parser.add_argument("--layouts", nargs="*", choices=LAYOUTS, default=_USUAL_LAYOUTS)
    parser.add_argument(
        "--transformers", action="store_true", help="add it; slow without bfloat16 instructions"
    )
    given = parser.parse_args()
    texts = _texts(given.texts)
    table = measure(given.model, texts, given.layouts, with_transformers=given.transformers)
    return report(table, given)


if __name__ == "__main__":
    sys.exit(main())
