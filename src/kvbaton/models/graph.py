"""A model's forward pass as operations over symbols, and the sizes that follow from them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from kvbaton.kernels.ops import Attention, CacheOp, ExpertsOp, LatentAttention, Matrix, Op, RmsNorm
from kvbaton.kernels.recurrent_ops import RecurrentOp
from kvbaton.kernels.sparse_ops import Indexer, SparseLatentAttention
from kvbaton.kv_layout import KvLayout
from kvbaton.models.architecture import Architecture
from kvbaton.models.symbols import Activation, RecurrentState, Symbol, Weight
from kvbaton.state_layout import StateLayout

# What an operation reads from the checkpoint. A bare Weight is a vector, such as a bias.
Parameter = Matrix[Symbol] | RmsNorm[Symbol] | Weight

# The first release ran these with a window in only some layers, and with all layers in each block.
# Its workers read a block as one piece of memory, so such a model has to stay in one full group.
_RELEASED_WITH_MIXED_LAYERS = ("MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


@dataclass
class Graph:
    """A whole model, before it is shared among ranks. It holds no tensor and needs no torch.

    The first operation is the embedding, which writes the residual stream, and the last one writes
    the logits. A family's `forward` fills the graph through a Builder, and then it stays as it is.
    """

    architecture: Architecture
    expert_parallel: bool = False  # ranks have whole experts, instead of a part of each
    class_name: str = ""  # the family's
    ops: list[Op[Symbol]] = field(default_factory=list)
    embedding_name: str = ""
    lm_head_name: str = ""  # tied embeddings may be stored under either name

    @cached_property
    def parameters(self) -> list[Parameter]:
        """Lists each parameter once, in the order in which the fingerprint hashes them.

        That order must never change. It is the operations' order, except that the norms of a block
        (attention, or an MLP) come after its matrices and biases.
        """
        residual_stream = self.ops[0].out
        ordered: list[Parameter] = []
        norms: list[Parameter] = []
        for op in self.ops:
            for parameter in _parameters_of(op):
                if isinstance(parameter, RmsNorm):
                    norms.append(parameter)
                else:
                    ordered.append(parameter)
            if op.out is residual_stream:
                ordered += norms
                norms = []
        return list(dict.fromkeys(ordered + norms))

    @cached_property
    def num_parameters(self) -> int:
        return sum(_num_values(parameter) for parameter in self.parameters)

    @cached_property
    def multiplications_per_token(self) -> int:
        """Counts those in the layers' matrices, without the embedding, the routers and the head."""
        total = 0
        logits = self.ops[-1].out
        for op in self.ops[1:]:
            if op.out is logits:
                continue
            for matrix in _parameters_of(op):
                if isinstance(matrix, Matrix) and not weight_of(matrix).is_router:
                    total += (
                        _uses_per_token(op, matrix) * matrix.rows_per_expert * matrix.num_inputs
                    )
        return total

    def multiplications_per_key(self, op: CacheOp[Symbol]) -> int:
        """Each query head multiplies by a key for its score, and by a value for its result."""
        if isinstance(op, Indexer):
            return _width(op.queries) + _width(op.head_weights)
        return self.architecture.num_attention_heads * self.kv_layout.head_dim + _width(op.out)

    @property
    def attentions(self) -> list[Attention[Symbol]]:
        return [op for op in self.ops if isinstance(op, Attention)]

    @property
    def indexers(self) -> list[Indexer[Symbol]]:
        return [op for op in self.ops if isinstance(op, Indexer)]

    @property
    def cache_ops(self) -> list[CacheOp[Symbol]]:
        """Lists the attention of every kind and the indexers, by the pool's layers."""
        return [op for op in self.ops if isinstance(op, CacheOp)]

    @cached_property
    def recurrent_ops(self) -> list[RecurrentOp[Symbol]]:
        return [op for op in self.ops if isinstance(op, RecurrentOp)]

    @cached_property
    def state_layout(self) -> StateLayout | None:
        """Is None for a model without recurrent layers."""
        states = [op.state for op in self.recurrent_ops if isinstance(op.state, RecurrentState)]
        if not states:
            return None
        sizes = tuple(state.size for state in states)
        return StateLayout(num_heads=self.architecture.num_state_heads, layer_sizes=sizes)

    @cached_property
    def kv_layout(self) -> KvLayout:
        latents = [op.latent for op in self.cache_ops if isinstance(op, LatentAttention)]
        if latents:
            head_dim = _width(latents[0])
            head_dims = tuple(
                _width(op.key) if isinstance(op, Indexer) else head_dim for op in self.cache_ops
            )
            return KvLayout(
                num_layers=len(self.cache_ops),
                num_kv_heads=1,
                head_dim=head_dim,
                is_latent=True,
                head_dims=head_dims if len(set(head_dims)) > 1 else (),
            )
        windows = tuple(attention.window for attention in self.attentions)
        if len(set(windows)) > 1 and self.class_name in _RELEASED_WITH_MIXED_LAYERS:
            windows = ()
        return KvLayout(
            num_layers=len(self.cache_ops),
            num_kv_heads=self.architecture.num_key_value_heads,
            head_dim=self.architecture.head_dim,
            windows=windows,
        )


def weight_of(parameter: Parameter) -> Weight:
    symbol: object = parameter
    if isinstance(parameter, Matrix):
        symbol = parameter.storage
    elif isinstance(parameter, RmsNorm):
        symbol = parameter.weight
    if not isinstance(symbol, Weight):
        raise TypeError(f"a matrix or a norm must come from the checkpoint, unlike {symbol}")
    return symbol


def num_keys_seen(op: CacheOp[Symbol], length: float) -> float:
    """Counts the keys that this layer reads for the last token of a sequence of that length."""
    if isinstance(op, Indexer):
        return length if length > _width(op.out) else 0
    if isinstance(op, SparseLatentAttention):
        return min(_width(op.chosen), length)
    window = op.window if isinstance(op, Attention) else None
    return min(window or length, length)


def activations_of(op: Op[Symbol]) -> list[Activation]:
    """Lists those that the operation reads or writes."""
    return [operand for operand in vars(op).values() if isinstance(operand, Activation)]


def _width(activation: Symbol) -> int:
    assert isinstance(activation, Activation)
    return activation.width


def _parameters_of(op: Op[Symbol]) -> Iterator[Parameter]:
    for operand in vars(op).values():
        if isinstance(operand, Matrix | RmsNorm | Weight):
            yield operand


def _num_values(parameter: Parameter) -> int:
    num_rows = weight_of(parameter).num_rows
    return num_rows * parameter.num_inputs if isinstance(parameter, Matrix) else num_rows


def _uses_per_token(op: Op[Symbol], matrix: Matrix[Symbol]) -> int:
    """A token uses the experts that it chose, but the matrices of all heads."""
    return op.top_k if isinstance(op, ExpertsOp) else matrix.num_experts
