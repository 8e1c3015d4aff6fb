import pytest
import torch

from tests.kernels.cuda.devices import new_backend
from tests.kernels.gates import gate_case, split_and_gate
from tests.kernels.running import assert_same_bits

pytestmark = pytest.mark.triton


@pytest.mark.parametrize(
    ("num_heads", "head_dim", "dtype"), [(3, 22, torch.float16), (5, 256, torch.bfloat16)]
)
def test_gates_match_torch_with_the_same_bits_in_any_batch(num_heads, head_dim, dtype):
    torch.manual_seed(0)
    backend = new_backend()
    (x, row_gates), (expected_qkv, expected) = gate_case(3, num_heads, head_dim)
    qkv, gated = split_and_gate(backend, x, row_gates, head_dim, dtype)
    assert_same_bits(qkv[:3], expected_qkv)
    tolerance = 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(gated[:3].float(), expected, rtol=tolerance, atol=1e-6)
    _, alone = split_and_gate(backend, x[2:], row_gates[2:], head_dim, dtype)
    assert_same_bits(gated[2], alone[0])
