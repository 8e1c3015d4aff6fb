"""The two operations of an output gate, run on any back end."""

import torch

from kvbaton.kernels import ops
from tests.kernels.running import rows_batch, run

UNUSED = 7.0  # fills the row after a batch's


def gate_case(rows, num_heads, head_dim):
    """Returns a projection with two KV heads, a gate for each row, and the expected results."""
    queries, gates = torch.randn(2, rows, num_heads, head_dim)
    gates *= 4
    gates[0, 0, :2] = torch.tensor([-200.0, 200.0])  # whose exponentials overflow
    keys_and_values = torch.randn(rows, 4 * head_dim)
    x = torch.cat([torch.cat([queries, gates], 2).flatten(1), keys_and_values], 1)
    row_gates = torch.randn(rows, 1)
    qkv = torch.cat([queries.flatten(1), keys_and_values], 1)
    gated = gates.flatten(1).sigmoid() * row_gates.sigmoid() * 3
    return (x, row_gates), (qkv, gated)


def split_and_gate(backend, x, row_gates, head_dim, dtype=torch.float32):
    """Returns `qkv`, and a buffer of threes that both kinds of gate have scaled."""
    rows = len(x)
    gate_width = (x.shape[1] - 4 * head_dim) // 2

    def buffer(width, values, dtype=torch.float32):
        result = backend.zeros([rows + 1, width], dtype).fill_(UNUSED)
        result[:rows] = values
        return result

    qkv, gates = buffer(x.shape[1] - gate_width, 0), buffer(gate_width, 0)
    gated = buffer(gate_width, 3, dtype)
    operations = [
        ops.SplitGates(x=buffer(x.shape[1], x), gates=gates, head_dim=head_dim, out=qkv),
        ops.SigmoidGate(gate=gates, out=gated),
        ops.SigmoidGate(gate=buffer(1, row_gates), out=gated),
    ]
    run(backend, operations, rows_batch(rows))
    return qkv.cpu(), gated.cpu()
