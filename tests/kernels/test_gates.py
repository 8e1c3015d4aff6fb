import pytest
import torch

from tests.kernels.backends import cpu, every_isa
from tests.kernels.gates import UNUSED, gate_case, split_and_gate
from tests.kernels.running import assert_same_bits


@every_isa
@pytest.mark.parametrize(("num_heads", "head_dim"), [(1, 2), (3, 22), (5, 256)])
def test_gates_match_torch_with_the_same_bits_everywhere(isa, num_heads, head_dim):
    torch.manual_seed(0)
    (x, row_gates), (expected_qkv, expected) = gate_case(9, num_heads, head_dim)
    qkv, gated = split_and_gate(cpu(isa, 3), x, row_gates, head_dim)
    assert_same_bits(qkv[:9], expected_qkv)
    torch.testing.assert_close(gated[:9], expected)
    assert (qkv[9] == UNUSED).all()
    assert (gated[9] == UNUSED).all()
    _, alone = split_and_gate(cpu("portable"), x[8:], row_gates[8:], head_dim)
    assert_same_bits(gated[8], alone[0])
