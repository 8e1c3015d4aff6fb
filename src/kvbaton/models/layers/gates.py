"""Sigmoid gates, which scale the result of attention or of a shared expert."""

from kvbaton.kernels import ops
from kvbaton.models.layers.basic import BasicLayers, Normed
from kvbaton.models.symbols import Activation


class GateLayers(BasicLayers):
    def gate_linear(self, x: Normed, name: str) -> Activation:
        """Projects to one gate for each token. Like a router, it is computed by every rank."""
        return self._router_linear(x, name, 1)

    def sigmoid_gate(self, x: Activation, gate: Activation) -> None:
        """Multiplies `x` by `sigmoid(gate)` in place."""
        self.add(ops.SigmoidGate(gate=gate, out=x))
