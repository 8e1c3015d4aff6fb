"""Embeddings, norms, projections and the head: the layers that every family has."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

from kvbaton.kernels import ops
from kvbaton.kernels.ops import Matrix, RmsNorm
from kvbaton.models.architecture import FamilySettings
from kvbaton.models.graph import Graph
from kvbaton.models.rope import Rope
from kvbaton.models.symbols import Activation, Constant, Outputs, Split, Stored, Symbol, Weight

_Settings = TypeVar("_Settings", bound=FamilySettings)


class Normed(NamedTuple):
    """An activation and its norm, which the matrix multiplication that reads it will apply.

    So whatever reads a norm of the residual stream must come before anything is added to that.
    """

    x: Activation
    norm: RmsNorm[Symbol]


class BasicLayers:
    """The part of a Builder on which its other parts stand."""

    def __init__(self, graph: Graph, rope: Rope, prefix: str = "", index: int = 0) -> None:
        self.architecture = graph.architecture
        self.index = index  # of the layer
        self._graph = graph
        self._rope = rope
        self._prefix = prefix

    def family_settings(self, kind: type[_Settings]) -> _Settings:
        """Returns what the family's `read_architecture` has read as that class."""
        settings = self.architecture.family_settings
        if not isinstance(settings, kind):
            raise TypeError(f"read_architecture must pass family_settings={kind.__name__}")
        return settings

    def add(self, op: ops.Op[Symbol]) -> None:
        writes_logits = isinstance(op.out, Activation) and op.out.logits_only
        if getattr(op, "logits_only", False) != writes_logits:
            raise TypeError(f"{type(op).__name__} and its `out` must agree on logits_only")
        self._graph.ops.append(op)

    def layers(self, name: str) -> Iterator[Self]:
        for index in range(self.architecture.num_hidden_layers):
            yield type(self)(self._graph, self._rope, f"{self._prefix}{name}.{index}.", index)

    def embedding(self, name: str, *, scale: float = 1.0, replicated: bool = False) -> Activation:
        """Starts the forward pass, and returns the residual stream.

        Each rank adds to its own columns of that, or to all of them if it is `replicated`.
        """
        width = self.architecture.hidden_size
        hidden = Activation(columns=(Outputs(width, Split.NONE if replicated else Split.EVENLY),))
        vocabulary = self._vocabulary()
        storage = Weight((Stored(self._tensor_name(name), vocabulary),), is_embedding=True)
        table = Matrix[Symbol](storage=storage, num_outputs=vocabulary.size, num_inputs=width)
        self._graph.embedding_name = self._tensor_name(name)
        self.add(ops.Embedding(table=table, scale=scale, out=hidden))
        return hidden

    def rotary_table(self, rope: Rope | None = None) -> Activation:
        """Returns the cosines and sines that attention rotates by; by default, the model's own."""
        rope = rope or self._rope
        frequencies = Constant(tuple(rope.frequencies(self.architecture.head_dim)))
        cos_sin = Activation(columns=(Outputs(2 * len(frequencies.values), Split.NONE),))
        self.add(ops.RotaryTable(frequencies=frequencies, scale=rope.scale, out=cos_sin))
        return cos_sin

    def vector(self, tensor: str, size: int, split: Split = Split.NONE) -> Weight:
        """Returns a vector that is named in full, since it is no module's weight or bias."""
        return Weight((Stored(f"{self._prefix}{tensor}", Outputs(size, split)),))

    def rms_norm(self, x: Activation, name: str, *, offset: float = 0.0) -> Normed:
        """`offset` is added to the stored weights."""
        return Normed(x, self._norm(name, Outputs(x.width, Split.NONE), offset))

    def swiglu_linear(
        self, x: Normed, *names: str, size: int, glu: ops.Glu = ops.SWIGLU
    ) -> Activation:
        """Computes `silu(gate(x)) * up(x)`, or another `glu` of the two.

        `names` has their modules, or one fused module.
        """
        outputs = Outputs(size, Split.EVENLY)
        storage = self._weight(names, [outputs, outputs])
        weight = Matrix[Symbol](storage=storage, num_outputs=size, num_inputs=x.x.width, gated=True)
        gated = Activation(columns=(outputs,), is_operand=True)
        self.add(ops.Linear(x=x.x, norm=x.norm, weight=weight, glu=glu, out=gated))
        return gated

    def squared_relu_linear(self, x: Normed, name: str, *, size: int) -> Activation:
        """Computes `relu(up(x)) ** 2`, the first half of an MLP that is not gated."""
        squares = Activation(columns=(Outputs(size, Split.EVENLY),), is_operand=True)
        weight = self._matrix([name], squares.columns, x.x.width)
        self.add(ops.Linear(x=x.x, norm=x.norm, weight=weight, squared_relu=True, out=squares))
        return squares

    def linear(self, x: Activation, name: str, *, add_to: Activation, bias: bool = False) -> None:
        """Projects `x`, and adds the result to the residual stream."""
        self.add(
            ops.Linear(
                x=x,
                weight=self._matrix([name], add_to.columns, x.width),
                bias=self._weight([name], add_to.columns, "bias") if bias else None,
                accumulate=True,
                out=add_to,
            )
        )

    def branch_linear(self, x: Activation, name: str, *, bias: bool = False) -> Activation:
        """Projects `x` to the residual stream's width, for `add_norm`."""
        branch = Activation(columns=(Outputs(self.architecture.hidden_size, Split.EVENLY),))
        self.add(
            ops.Linear(
                x=x,
                weight=self._matrix([name], branch.columns, x.width),
                bias=self._weight([name], branch.columns, "bias") if bias else None,
                out=branch,
            )
        )
        return branch

    def add_norm(self, x: Normed, *, add_to: Activation) -> None:
        """Adds a normalised branch to the residual stream, which must be replicated."""
        self.add(ops.AddNorm(x=x.x, norm=x.norm, out=add_to))

    def lm_head(self, x: Normed, name: str) -> Activation:
        """Returns the logits. Tied embeddings serve as their matrix."""
        logits = Activation(columns=(self._vocabulary(),), logits_only=True)
        embedding = self._graph.ops[0]
        if self.architecture.tie_word_embeddings and isinstance(embedding, ops.Embedding):
            weight = embedding.table
        else:
            weight = self._matrix([name], logits.columns, x.x.width)
        self._graph.lm_head_name = self._tensor_name(name)
        self.add(ops.Linear(x=x.x, norm=x.norm, weight=weight, logits_only=True, out=logits))
        return logits

    def _project(self, x: Normed, names: Sequence[str], out: Activation, bias: bool) -> Activation:
        self.add(
            ops.Linear(
                x=x.x,
                norm=x.norm,
                weight=self._matrix(names, out.columns, x.x.width),
                bias=self._weight(names, out.columns, "bias") if bias else None,
                out=out,
            )
        )
        return out

    def _router_linear(self, x: Normed, name: str, size: int, *, bias: bool = False) -> Activation:
        """Projects with a matrix that is tiny and decides much. Every rank computes all of it."""
        outputs = Outputs(size, Split.NONE)
        storage = Weight((Stored(self._tensor_name(name), outputs),), is_router=True)
        out = Activation(columns=(outputs,))
        self.add(
            ops.Linear(
                x=x.x,
                norm=x.norm,
                weight=Matrix(storage=storage, num_outputs=size, num_inputs=x.x.width),
                bias=self._weight([name], [outputs], "bias") if bias else None,
                out=out,
            )
        )
        return out

    def _vocabulary(self) -> Outputs:
        return Outputs(self.architecture.vocab_size, Split.EVENLY)

    def _tensor_name(self, module: str, kind: str = "weight") -> str:
        return f"{self._prefix}{module}.{kind}"

    def _weight(
        self, modules: Sequence[str], runs: Sequence[Outputs], kind: str = "weight"
    ) -> Weight:
        """Each module has one run of outputs, or one fused module has all, one after another."""
        names = [self._tensor_name(module, kind) for module in modules]
        if len(names) > 1:
            return Weight(tuple(Stored(name, run) for name, run in zip(names, runs, strict=True)))
        parts = []
        rows_before = 0
        rows_after = sum(run.size for run in runs)
        for run in runs:
            rows_after -= run.size
            parts.append(Stored(names[0], run, rows_before, rows_after))
            rows_before += run.size
        return Weight(tuple(parts))

    def _norm(self, name: str, outputs: Outputs, offset: float = 0.0) -> RmsNorm[Symbol]:
        weight = Weight((Stored(self._tensor_name(name), outputs),), offset=offset)
        return RmsNorm(weight, self.architecture.rms_norm_eps)

    def _matrix(
        self, modules: Sequence[str], runs: Sequence[Outputs], num_inputs: int
    ) -> Matrix[Symbol]:
        storage = self._weight(modules, runs)
        return Matrix(storage=storage, num_outputs=storage.num_rows, num_inputs=num_inputs)
