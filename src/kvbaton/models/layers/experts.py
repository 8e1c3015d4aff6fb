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
        outputs = Outputs(experts.num_experts, Split.NONE)
        storage = Weight((Stored(self._tensor_name(name), outputs),), is_router=True)
        router_logits = Activation(columns=(outputs,))
        self.add(
            ops.Linear(
                x=x.x,
                norm=x.norm,
                weight=Matrix(storage=storage, num_outputs=outputs.size, num_inputs=x.x.width),
                bias=self._weight([name], [outputs], "bias") if bias else None,
                out=router_logits,
            )
        )
        return router_logits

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
        expert_parallel = self._graph.expert_parallel
        routing: dict[str, Any] = {
            "router_logits": router_logits,
            "top_k": experts.top_k,
            "renormalize": experts.renormalize,
            "sigmoid": experts.sigmoid,
            "correction_bias": correction_bias,
            "num_groups": experts.num_groups,
            "top_groups": experts.top_groups,
            "scaling": experts.scaling,
        }
        inner = Outputs(experts.intermediate_size, Split.NONE if expert_parallel else Split.EVENLY)
        gated = Activation(columns=(inner,), is_operand=True, rows_per_token=experts.top_k)
        gate_up = self._projection([gate, up], inner.size, x.x.width, experts, bias)
        down_projection = self._projection([down], add_to.width, inner.size, experts, bias)
        self.add(ops.ExpertsGateUp(x=x.x, norm=x.norm, glu=glu, out=gated, **gate_up, **routing))
        if not expert_parallel:
            self.add(ops.ExpertsDown(x=gated, out=add_to, **down_projection, **routing))
            return
        # The results travel unsummed, so that each token's are added in the order of its choices.
        results = Activation(
            columns=add_to.columns, is_scattered=True, rows_per_token=experts.top_k
        )
        self.add(ops.ExpertsResults(x=gated, out=results, **down_projection, **routing))
        self.add(ops.ExpertsSum(results=results, out=add_to, **routing))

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
