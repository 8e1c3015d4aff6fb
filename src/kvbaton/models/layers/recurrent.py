"""Recurrent layers, which keep a state of a fixed size instead of keys and values."""

import math
from collections.abc import Sequence

from kvbaton.kernels.ops import Linear, Matrix
from kvbaton.kernels.recurrent_ops import GatedDeltaNet, Mamba2, StateHead
from kvbaton.models.layers.basic import BasicLayers, Normed
from kvbaton.models.symbols import (
    Activation,
    ConvWeight,
    Outputs,
    RecurrentState,
    Split,
    Stored,
    Symbol,
    Weight,
)


class RecurrentLayers(BasicLayers):
    """Each method adds the input projections too, and returns the input of `out_proj`.

    `name` is the module of the whole layer. The architecture must have `num_state_heads`.
    """

    def gated_delta_net(
        self, x: Normed, name: str, head: StateHead, *, interleaved: bool = False
    ) -> Activation:
        """The projections are `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.

        If they are `interleaved` by key head, they are `in_proj_qkvz` and `in_proj_ba` instead.
        """
        channels = [head.key_dim, head.key_dim, head.num_values]
        num_value_heads = head.num_value_heads
        # A checkpoint that quantises the large projections leaves the small ones as they are.
        if interleaved:
            large = {"in_proj_qkvz": [head.num_channels + head.num_values]}
            small = {"in_proj_ba": [2 * num_value_heads]}
        else:
            large = {"in_proj_qkv": channels, "in_proj_z": [head.num_values]}
            small = {"in_proj_b": [num_value_heads], "in_proj_a": [num_value_heads]}
        heads = Activation(columns=(self._by_state_head(head.num_values),), is_operand=True)
        self.add(
            GatedDeltaNet(
                x=self._project_by_state_head(x, name, large),
                ba=self._project_by_state_head(x, name, small),
                interleaved=interleaved,
                head=head,
                conv_weight=self._conv_weight(f"{name}.conv1d", channels, head.conv_size),
                a_log=self._by_value_head(f"{name}.A_log", head),
                dt_bias=self._by_value_head(f"{name}.dt_bias", head),
                norm=self._norm(f"{name}.norm", Outputs(head.value_dim, Split.NONE)),
                state=RecurrentState(head.state_size),
                out=heads,
            )
        )
        return heads

    def mamba2(
        self,
        x: Normed,
        name: str,
        head: StateHead,
        *,
        conv_bias: bool = True,
        min_dt: float = 0.0,
        max_dt: float = math.inf,
    ) -> Activation:
        """The projection is `in_proj`, which has no bias."""
        channels = [head.num_values, head.key_dim, head.key_dim]
        conv = f"{name}.conv1d"
        conv_runs = [self._by_state_head(size) for size in channels]
        values = self._by_state_head(head.num_values)
        gates = values  # there is one for each value
        time_steps = self._by_state_head(head.num_value_heads)
        projected = Activation(columns=(gates, *conv_runs, time_steps), stays_on_rank=True)
        heads = Activation(columns=(values,), is_operand=True)
        self.add(
            Mamba2(
                x=self._project(x, [f"{name}.in_proj"], projected, bias=False),
                head=head,
                conv_weight=self._conv_weight(conv, channels, head.conv_size),
                conv_bias=self._weight([conv], conv_runs, "bias") if conv_bias else None,
                a_log=self._by_value_head(f"{name}.A_log", head),
                dt_bias=self._by_value_head(f"{name}.dt_bias", head),
                skip=self._by_value_head(f"{name}.D", head),
                min_dt=min_dt,
                max_dt=max_dt,
                norm=self._norm(f"{name}.norm", values),
                state=RecurrentState(head.state_size),
                out=heads,
            )
        )
        return heads

    def _by_state_head(self, size: int) -> Outputs:
        """Returns a run that has this many outputs for each state head."""
        return Outputs(self.architecture.num_state_heads * size, Split.BY_STATE_HEAD)

    def _by_value_head(self, tensor: str, head: StateHead) -> Weight:
        outputs = self._by_state_head(head.num_value_heads)
        return self.vector(tensor, outputs.size, outputs.split)

    def _conv_weight(self, module: str, channels: Sequence[int], conv_size: int) -> ConvWeight:
        runs = [self._by_state_head(size * conv_size) for size in channels]
        return ConvWeight(self._weight([module], runs).parts, conv_size=conv_size)

    def _project_by_state_head(
        self, x: Normed, name: str, sizes_by_module: dict[str, list[int]]
    ) -> Activation:
        """Fuses modules into one matrix. The sizes are those of one state head in each run."""
        parts: list[Stored] = []
        for module, sizes in sizes_by_module.items():
            runs = [self._by_state_head(size) for size in sizes]
            parts += self._weight([f"{name}.{module}"], runs).parts
        storage = Weight(tuple(parts))
        weight = Matrix[Symbol](storage=storage, num_outputs=storage.num_rows, num_inputs=x.x.width)
        out = Activation(columns=tuple(part.outputs for part in parts), stays_on_rank=True)
        self.add(Linear(x=x.x, norm=x.norm, weight=weight, out=out))
        return out
