"""A sparse mixture of experts: its router, and the experts that each token chooses."""

from collections.abc import Sequence
from typing import Any

from kvbaton.kernels import ops
from kvbaton.kernels.ops import Matrix
from kvbaton.models.architecture import Experts
from kvbaton.models.layers.basic import BasicLayers, Normed
from kvbaton.models.symbols import Activation, Outputs, Split, Stored, Symbol, Weight


class ExpertLayers(BasicLayers):
    def router(self, x: Normed, name: str, experts: Experts, *, bias: bool = False) -> Activation:
        """Returns the router logits. Every rank computes all of them."""
        return self._router_linear(x, name, experts.num_experts, bias=bias)

    def swiglu_experts(
        self,
        x: Normed,
        router_logits: Activation,
        experts: Experts,
        *,
        gate: str,
        up: str,
        down: str,
        add_to: Activation,
        correction_bias: Weight | None = None,
        bias: bool = False,
        glu: ops.Glu = ops.SWIGLU,
    ) -> None:
        """Adds each token's weighted experts to the residual stream.

        In the three names, `{}` stands for the expert's number.
        """
        routing = _routing(router_logits, experts, correction_bias)
        gated = self._inner(experts)
        gate_up = self._projection([gate, up], gated.width, x.x.width, experts, bias)
        self.add(ops.ExpertsGateUp(x=x.x, norm=x.norm, glu=glu, out=gated, **gate_up, **routing))
        down_projection = self._projection([down], add_to.width, gated.width, experts, bias)
        self._down(gated, down_projection, routing, add_to, accumulate=True)

    def squared_relu_experts(
        self,
        x: Normed | Activation,
        router_logits: Activation,
        experts: Experts,
        *,
        up: str,
        down: str,
        correction_bias: Weight | None = None,
        add_to: Activation | None = None,
    ) -> Activation:
        """Like `swiglu_experts`, for experts that compute `down(relu(up(x)) ** 2)`.

        Returns `add_to`, or without that the weighted sums themselves, which are as wide as `x`.
        """
        norm = None
        if isinstance(x, Normed):
            x, norm = x
        routing = _routing(router_logits, experts, correction_bias)
        squares = self._inner(experts)
        up_projection = self._projection([up], squares.width, x.width, experts, bias=False)
        self.add(
            ops.ExpertsGateUp(
                x=x, norm=norm, squared_relu=True, out=squares, **up_projection, **routing
            )
        )
        out = add_to or Activation(columns=(Outputs(x.width, Split.EVENLY),), is_operand=True)
        down_projection = self._projection([down], out.width, squares.width, experts, bias=False)
        self._down(squares, down_projection, routing, out, accumulate=add_to is not None)
        return out

    def latent_linear(self, x: Normed, name: str, *, size: int) -> Activation:
        """Projects to the narrower space in which latent experts work."""
        latent = Activation(columns=(Outputs(size, Split.EVENLY),), is_operand=True)
        return self._project(x, [name], latent, bias=False)

    def _inner(self, experts: Experts) -> Activation:
        """Returns the activation between an expert's two projections."""
        split = Split.NONE if self._graph.expert_parallel else Split.EVENLY
        columns = (Outputs(experts.intermediate_size, split),)
        return Activation(columns=columns, is_operand=True, rows_per_token=experts.top_k)

    def _down(
        self,
        inner: Activation,
        projection: dict[str, Any],
        routing: dict[str, Any],
        out: Activation,
        *,
        accumulate: bool,
    ) -> None:
        if not self._graph.expert_parallel:
            self.add(
                ops.ExpertsDown(x=inner, accumulate=accumulate, out=out, **projection, **routing)
            )
            return
        # The results travel unsummed, so that each token's are added in the order of its choices.
        results = Activation(
            columns=out.columns, is_scattered=True, rows_per_token=inner.rows_per_token
        )
        self.add(ops.ExpertsResults(x=inner, out=results, **projection, **routing))
        self.add(ops.ExpertsSum(results=results, accumulate=accumulate, out=out, **routing))

    def _projection(
        self,
        patterns: Sequence[str],
        num_outputs: int,
        num_inputs: int,
        experts: Experts,
        bias: bool,
    ) -> dict[str, Any]:
        """Returns an operation's `weight` and `bias`. Two patterns make a gated matrix."""
        matrix = Matrix[Symbol](
            storage=self._of_experts(patterns, num_outputs, experts, "weight"),
            num_outputs=num_outputs,
            num_inputs=num_inputs,
            gated=len(patterns) == 2,
            num_experts=experts.num_experts,
        )
        biases = self._of_experts(patterns, num_outputs, experts, "bias") if bias else None
        return {"weight": matrix, "bias": biases}

    def _of_experts(
        self, patterns: Sequence[str], num_outputs: int, experts: Experts, kind: str
    ) -> Weight:
        parts = []
        outputs = Outputs(num_outputs, Split.EVENLY)
        for number in range(experts.num_experts):
            if self._graph.expert_parallel:
                outputs = Outputs(num_outputs, Split.WITH_EXPERT, owner=number)
            for pattern in patterns:
                parts.append(Stored(self._tensor_name(pattern.format(number), kind), outputs))
        return Weight(tuple(parts))


def _routing(
    router_logits: Activation, experts: Experts, correction_bias: Weight | None
) -> dict[str, Any]:
    """Returns the fields that all operations of one mixture share."""
    return {
        "router_logits": router_logits,
        "top_k": experts.top_k,
        "renormalize": experts.renormalize,
        "sigmoid": experts.sigmoid,
        "correction_bias": correction_bias,
        "num_groups": experts.num_groups,
        "top_groups": experts.top_groups,
        "scaling": experts.scaling,
    }
