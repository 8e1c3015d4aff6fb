"""Random recurrent layers, and a way to run them on any back end. It needs no C++ extension."""

import dataclasses
import math
from dataclasses import dataclass

import torch

from kvbaton.kernels.interface import Batch, Span, SpanState
from kvbaton.kernels.ops import RmsNorm
from kvbaton.kernels.recurrent_ops import GatedDeltaNet, Mamba2, StateHead
from kvbaton.protocol.record import blocks_for
from kvbaton.state_layout import STATE_RUN

KINDS = ("delta", "interleaved delta", "mamba2")
ODD_HEAD = StateHead(key_dim=20, value_dim=22, num_value_heads=3, conv_size=4)
QWEN_HEAD = StateHead(key_dim=128, value_dim=128, num_value_heads=2, conv_size=4)
NEMOTRON_HEAD = StateHead(key_dim=128, value_dim=80, num_value_heads=16, conv_size=4)
EPSILON = 1e-2  # large enough to show
DT_LIMITS = (0.05, 1.5)


@dataclass(frozen=True)
class Layer:
    """A layer's parameters, and the inputs of one sequence. Every tensor has state heads first."""

    kind: str
    head: StateHead
    parameters: dict[str, torch.Tensor]
    inputs: dict[str, torch.Tensor]  # [state head, position, column]
    shared_norm: torch.Tensor  # a gated delta net's

    @classmethod
    def random(cls, kind, head=ODD_HEAD, num_heads=2, length=40, seed=0):
        generator = torch.Generator().manual_seed(seed)

        def draw(*shape):
            return torch.randn(num_heads, *shape, generator=generator)

        channels = {"query": head.key_dim, "key": head.key_dim, "value": head.num_values}
        count = head.num_value_heads
        columns = channels | {"gate": head.num_values, "dt": count, "beta": count}
        parameters = {
            "a_log": draw(count) - 2,  # most heads remember dozens of tokens
            "dt_bias": draw(count) - 1,
            "skip": draw(count),
            "norm": draw(head.num_values),
        }
        for name, size in channels.items():
            parameters[f"{name}_weight"] = draw(head.conv_size, size) / 2
            parameters[f"{name}_bias"] = draw(size) / 2
        inputs = {name: draw(length, size) for name, size in columns.items()}
        return cls(kind, head, parameters, inputs, torch.randn(head.value_dim, generator=generator))

    @property
    def num_heads(self):
        return len(self.parameters["a_log"])

    @property
    def length(self):
        return self.inputs["query"].shape[1]

    def only_heads(self, heads: slice):
        """Returns what a rank with those state heads has."""
        parameters = {name: each[heads] for name, each in self.parameters.items()}
        inputs = {name: each[heads] for name, each in self.inputs.items()}
        return dataclasses.replace(self, parameters=parameters, inputs=inputs)

    def buffers(self):
        """Returns the operation's input buffers, with a row for each position."""
        if self.kind == "mamba2":
            return {"x": _by_input(self.inputs, ["gate", "value", "key", "query", "dt"])}
        join = _by_input if self.kind == "delta" else _by_head
        return {
            "x": join(self.inputs, ["query", "key", "value", "gate"]),
            "ba": join(self.inputs, ["beta", "dt"]),
        }

    def vectors(self):
        """Returns the operation's vectors, with the norm's weights as `norm`."""
        parameters = self.parameters
        order = ["value", "key", "query"] if self.kind == "mamba2" else ["query", "key", "value"]
        vectors = {
            "conv_weight": _by_input(parameters, [f"{name}_weight" for name in order]),
            "a_log": parameters["a_log"],
            "dt_bias": parameters["dt_bias"],
            "norm": self.shared_norm,
        }
        if self.kind == "mamba2":
            vectors |= {
                "conv_bias": torch.cat([parameters[f"{name}_bias"].flatten() for name in order]),
                "skip": parameters["skip"],
                "norm": parameters["norm"],
            }
        return {name: each.flatten() for name, each in vectors.items()}


class Rig:
    """A layer on a back end, with a pool of NaN in which it has neighbours on both sides.

    `pool` has one more run in each block than a page has, and `new_state` gives scattered blocks.
    """

    def __init__(
        self,
        backend,
        layer,
        *,
        page_runs=7,
        num_states=4,
        max_rows=None,
        out_dtype=torch.float32,
        seed=0,
    ):
        head = layer.head
        self.layer = layer
        self._backend = backend
        self._buffers = layer.buffers()
        self._page = page_runs * STATE_RUN
        stride = head.state_size + 3 * STATE_RUN
        self._blocks_per_state = math.ceil(layer.num_heads * stride / self._page)
        num_blocks = num_states * self._blocks_per_state + 1
        order = torch.randperm(num_blocks - 1, generator=torch.Generator().manual_seed(seed))
        self._free_blocks = (order + 1).tolist()
        self.pool = backend.zeros([num_blocks, self._page + STATE_RUN], torch.float32)
        self.pool.fill_(math.nan)

        max_rows = max_rows or 2 * layer.length
        fields = layer.vectors()
        fields |= {
            name: backend.zeros([max_rows, rows.shape[1]], torch.float32)
            for name, rows in self._buffers.items()
        }
        fields |= {
            "head": head,
            "norm": RmsNorm(fields["norm"], EPSILON),
            "state": self.pool[:, : self._page],
            "state_offset": 2 * STATE_RUN,
            "state_stride": stride,
            "out": backend.zeros([max_rows, layer.num_heads * head.num_values], out_dtype),
        }
        if layer.kind == "mamba2":
            self.op = Mamba2(min_dt=DT_LIMITS[0], max_dt=DT_LIMITS[1], **fields)
        else:
            self.op = GatedDeltaNet(interleaved=layer.kind != "delta", **fields)
        self._program = backend.lower([self.op])

    def new_state(self):
        return [self._free_blocks.pop() for _ in range(self._blocks_per_state)]

    def run(self, *spans: tuple[range, SpanState]):
        """Runs one batch, whose spans are given by their positions. Returns each span's results."""
        positions = [position for span, _ in spans for position in span]
        for name, rows in self._buffers.items():
            getattr(self.op, name)[: len(positions)] = rows[positions]
        batch = Batch(
            tokens=[0] * len(positions),
            spans=[Span(span.start, len(span), [0] * blocks_for(span.stop)) for span, _ in spans],
            logits_indices=[],
            states=[state for _, state in spans],
        )
        self._program.run(batch)
        self._backend.queue_sample(self.op.out, [])()  # waits for a GPU
        return self.op.out[: len(positions)].cpu().clone().split([len(span) for span, _ in spans])

    def run_in_chunks(self, blocks, cuts=(), end=None):
        """Runs the sequence from its start, with a new batch at each of the positions in `cuts`."""
        starts = [0, *cuts]
        ends = [*cuts, end or self.layer.length]
        chunks = map(range, starts, ends)
        return torch.cat([self.run((chunk, SpanState(blocks)))[0] for chunk in chunks])

    def state_in(self, blocks):
        """Returns the layer's room as [state head, value]. What a back end leaves unused is NaN."""
        return self.pool.cpu()[self.places_in(blocks)]

    def places_in(self, blocks):
        """Returns the indices into `pool` that the layer may write in these blocks."""
        firsts = torch.arange(self.layer.num_heads) * self.op.state_stride + self.op.state_offset
        numbers = firsts[:, None] + torch.arange(self.layer.head.state_size)
        return torch.tensor(blocks)[numbers // self._page], numbers % self._page


def _by_input(tensors, names):
    return torch.cat([tensors[name].transpose(0, 1).flatten(1) for name in names], dim=1)


def _by_head(tensors, names):
    return torch.cat([tensors[name] for name in names], dim=2).transpose(0, 1).flatten(1)
