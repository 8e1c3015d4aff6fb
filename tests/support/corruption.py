"""Changes one value in a worker's memory, as faulty hardware would, when a file says so.

The file has one word, and is removed once that has been done:

- handoff: a key of the KV that the next handoff brings
- cache: a key of the next cache hit
- weights: one weight of the first layer
"""

from pathlib import Path

from kvbaton.core.destination import Destination
from kvbaton.core.engine import Engine
from kvbaton.kernels.ops import Linear


def install(model, order_file):
    def is_ordered(what):
        order = Path(order_file)
        found = order.exists() and order.read_text() == what
        if found:
            order.unlink()
        return found

    def corrupt_block_of(seq):
        model.cache[next(iter(seq.block_table))].view(-1)[3] += 4

    on_resume, on_admitted = Destination.on_resume, Engine.on_admitted

    def faulty_resume(self, seq, resume):
        if is_ordered("handoff"):
            corrupt_block_of(seq)
        on_resume(self, seq, resume)

    def faulty_admission(self, seq):
        if seq.num_computed_tokens and is_ordered("cache"):
            corrupt_block_of(seq)
        if is_ordered("weights"):
            weight = next(op.weight.storage for op in model.decoder.ops if isinstance(op, Linear))
            weight.view(-1)[3] += 4
        on_admitted(self, seq)

    Destination.on_resume, Engine.on_admitted = faulty_resume, faulty_admission
