"""What Gemma's layers need: scaled embeddings, GELU, and a norm before a residual connection."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from kvbaton.kernels import ops
from tests.kernels.backends import cpu, every_isa, seeds, thread_counts
from tests.kernels.running import assert_same_bits, rows_batch, run


def layer(backend, rows, table, gate_up, norm):
    width = table.shape[1]
    embeddings = backend.new_matrix(1, width, torch.float32)
    backend.fill(embeddings, 0, table)
    weight = backend.new_matrix(width, width, torch.float32, gated=True)
    backend.fill(weight, 0, gate_up)
    hidden, gated = torch.zeros(2, rows, width)
    operations = [
        ops.Embedding(table=embeddings, scale=1.5, out=hidden),
        ops.Linear(x=hidden, weight=weight, glu=ops.GEGLU, out=gated),
        ops.AddNorm(x=gated, norm=ops.RmsNorm(norm, 1e-3), out=hidden),
    ]
    run(backend, operations, rows_batch(rows))
    return hidden


@every_isa
@given(seeds, st.integers(1, 20), st.integers(1, 90), thread_counts)
def test_a_layer_matches_torch_with_the_same_bits_everywhere(isa, seed, rows, width, threads):
    torch.manual_seed(seed)
    table, norm = torch.randn(1, width), torch.randn(width)
    gate_up = torch.randn(2 * width, width) / width**0.5
    gate, up = functional.linear(1.5 * table, gate_up).chunk(2, dim=1)
    gated = functional.gelu(gate, approximate="tanh") * up
    expected = 1.5 * table + functional.rms_norm(gated, [width], norm, 1e-3)
    got = layer(cpu(isa, threads), rows, table, gate_up, norm)
    torch.testing.assert_close(got, expected.expand(rows, -1), rtol=1e-4, atol=1e-4)
    assert_same_bits(got[-1:], layer(cpu("portable"), 1, table, gate_up, norm))
