"""The layers that a family's file is written with. Each adds operations to the model's graph."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from kvbaton.kernels import ops
from kvbaton.kernels.ops import Matrix, RmsNorm
from kvbaton.models.architecture import Experts, FamilySettings
from kvbaton.models.graph import Graph
from kvbaton.models.rope import Rope
from kvbaton.models.symbols import (
    Activation,
    Constant,
    KvCache,
    KvScales,
    Outputs,
    Split,
    Stored,
    Symbol,
    Weight,
)

_Settings = TypeVar("_Settings", bound=FamilySettings)


class Normed(NamedTuple):
    """An activation and its norm, which the matrix multiplication that reads it will apply."""

    x: Activation
    norm: RmsNorm[Symbol]


class Builder:
    """Describes a model's forward pass, or one layer of it. It computes and loads nothing.

    A name is that of a module in the checkpoint, such as `self_attn.q_proj`, below this builder's
    prefix. Which tensors are loaded, how ranks share them and how much memory they need all follow
    from the calls that a family makes. An operation that has no method here is given to `add`.
    """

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

    def layers(self, name: str) -> Iterator["Builder"]:
        for index in range(self.architecture.num_hidden_layers):
            yield Builder(self._graph, self._rope, f"{self._prefix}{name}.{index}.", index)

    def embedding(self, name: str) -> Activation:
        """Starts the forward pass, and returns the residual stream."""
        width = self.architecture.hidden_size
        hidden = Activation(columns=(Outputs(width, Split.EVENLY),))
        vocabulary = self._vocabulary()
        storage = Weight((Stored(self._tensor_name(name), vocabulary),), is_embedding=True)
        table = Matrix[Symbol](storage=storage, num_outputs=vocabulary.size, num_inputs=width)
        self._graph.embedding_name = self._tensor_name(name)
        self.add(ops.Embedding(table=table, out=hidden))
        return hidden

    def rotary_table(self) -> Activation:
        """Returns the cosines and sines that `attention` rotates by."""
        frequencies = Constant(tuple(self._rope.frequencies(self.architecture.head_dim)))
        cos_sin = Activation(columns=(Outputs(2 * len(frequencies.values), Split.NONE),))
        self.add(ops.RotaryTable(frequencies=frequencies, scale=self._rope.scale, out=cos_sin))
        return cos_sin

    def rms_norm(self, x: Activation, name: str) -> Normed:
        return Normed(x, self._norm(name, x.width))

    def head_norm(self, name: str) -> RmsNorm[Symbol]:
        """Returns an RMS norm over one head, for `attention`."""
        return self._norm(name, self.architecture.head_dim)

    def qkv_linear(self, x: Normed, *names: str, bias: bool = False) -> Activation:
        """Projects to queries, keys and values. `names` has their modules, or one fused module."""
        head_dim = self.architecture.head_dim
        queries = Outputs(self.architecture.num_attention_heads * head_dim, Split.BY_QUERY_HEAD)
        keys = Outputs(self.architecture.num_key_value_heads * head_dim, Split.BY_KV_HEAD)
        qkv = Activation(columns=(queries, keys, keys), stays_on_rank=True)
        self.add(
            ops.Linear(
                x=x.x,
                norm=x.norm,
                weight=self._matrix(names, qkv.columns, x.x.width),
                bias=self._weight(names, qkv.columns, "bias") if bias else None,
                out=qkv,
            )
        )
        return qkv

    def attention(
        self,
        qkv: Activation,
        cos_sin: Activation,
        *,
        name: str = "self_attn",
        query_norm: RmsNorm[Symbol] | None = None,
        key_norm: RmsNorm[Symbol] | None = None,
    ) -> Activation:
        """Rotates, caches and attends, within this layer's sliding window if it has one."""
        queries = qkv.columns[0]
        heads = Activation(columns=(queries,), is_operand=True)
        self.add(
            ops.Attention(
                qkv=qkv,
                cos_sin=cos_sin,
                kv_cache=KvCache(layer=len(self._graph.attentions)),
                kv_scales=KvScales(module=f"{self._prefix}{name}"),
                query_norm=query_norm,
                key_norm=key_norm,
                window=self.architecture.windows[self.index],
                out=heads,
            )
        )
        return heads

    def swiglu_linear(self, x: Normed, *names: str, size: int) -> Activation:
        """Computes `silu(gate(x)) * up(x)`. `names` has their modules, or one fused module."""
        outputs = Outputs(size, Split.EVENLY)
        storage = self._weight(names, [outputs, outputs])
        weight = Matrix[Symbol](storage=storage, num_outputs=size, num_inputs=x.x.width, gated=True)
        gated = Activation(columns=(outputs,), is_operand=True)
        self.add(ops.Linear(x=x.x, norm=x.norm, weight=weight, out=gated))
        return gated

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

    def router(self, x: Normed, name: str, experts: Experts) -> Activation:
        """Returns the router logits. Every rank computes all of them."""
        outputs = Outputs(experts.num_experts, Split.NONE)
        storage = Weight((Stored(self._tensor_name(name), outputs),), is_router=True)
        weight = Matrix[Symbol](storage=storage, num_outputs=outputs.size, num_inputs=x.x.width)
        router_logits = Activation(columns=(outputs,))
        self.add(ops.Linear(x=x.x, norm=x.norm, weight=weight, out=router_logits))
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
    ) -> None:
        """Adds each token's weighted experts to the residual stream.

        In the three names, `{}` stands for the expert's number.
        """
        expert_parallel = self._graph.expert_parallel
        routing: dict[str, Any] = {
            "router_logits": router_logits,
            "top_k": experts.top_k,
            "renormalize": experts.renormalize,
        }
        inner = Outputs(experts.intermediate_size, Split.NONE if expert_parallel else Split.EVENLY)
        gated = Activation(columns=(inner,), is_operand=True, rows_per_token=experts.top_k)
        gate_up_matrix = self._experts_matrix([gate, up], inner.size, x.x.width, experts)
        down_matrix = self._experts_matrix([down], add_to.width, inner.size, experts)
        self.add(ops.ExpertsGateUp(x=x.x, norm=x.norm, weight=gate_up_matrix, out=gated, **routing))
        if not expert_parallel:
            self.add(ops.ExpertsDown(x=gated, weight=down_matrix, out=add_to, **routing))
            return
        # The results travel unsummed, so that each token's are added in the order of its choices.
        results = Activation(
            columns=add_to.columns, is_scattered=True, rows_per_token=experts.top_k
        )
        self.add(ops.ExpertsResults(x=gated, weight=down_matrix, out=results, **routing))
        self.add(ops.ExpertsSum(results=results, out=add_to, **routing))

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

    def _norm(self, name: str, size: int) -> RmsNorm[Symbol]:
        weight = self._weight([name], [Outputs(size, Split.NONE)])
        return RmsNorm(weight, self.architecture.rms_norm_eps)

    def _matrix(
        self, modules: Sequence[str], runs: Sequence[Outputs], num_inputs: int
    ) -> Matrix[Symbol]:
        storage = self._weight(modules, runs)
        return Matrix(storage=storage, num_outputs=storage.num_rows, num_inputs=num_inputs)

    def _experts_matrix(
        self, patterns: Sequence[str], num_outputs: int, num_inputs: int, experts: Experts
    ) -> Matrix[Symbol]:
        """Two patterns make a gated matrix."""
        parts = []
        for number in range(experts.num_experts):
            outputs = Outputs(num_outputs, Split.EVENLY)
            if self._graph.expert_parallel:
                outputs = Outputs(num_outputs, Split.WITH_EXPERT, owner=number)
            parts += [Stored(self._tensor_name(each.format(number)), outputs) for each in patterns]
        return Matrix(
            storage=Weight(tuple(parts)),
            num_outputs=num_outputs,
            num_inputs=num_inputs,
            gated=len(patterns) == 2,
            num_experts=experts.num_experts,
        )
