"""Sigmoid gates, which scale the result of attention or of a shared expert."""

from kvbaton.kernels import ops
from kvbaton.kernels.ops import Matrix
from kvbaton.models.layers.basic import BasicLayers, Normed
from kvbaton.models.symbols import Activation, Outputs, Split, Stored, Symbol, Weight


class GateLayers(BasicLayers):
    def gate_linear(self, x: Normed, name: str) -> Activation:
        """Projects to one gate for each token. Like a router, it is computed by every rank."""
        outputs = Outputs(1, Split.NONE)
        storage = Weight((Stored(self._tensor_name(name), outputs),), is_router=True)
        weight = Matrix[Symbol](storage=storage, num_outputs=1, num_inputs=x.x.width)
        gate = Activation(columns=(outputs,))
        self.add(ops.Linear(x=x.x, norm=x.norm, weight=weight, out=gate))
        return gate

    def sigmoid_gate(self, x: Activation, gate: Activation) -> None:
        """Multiplies `x` by `sigmoid(gate)` in place."""
        self.add(ops.SigmoidGate(gate=gate, out=x))
