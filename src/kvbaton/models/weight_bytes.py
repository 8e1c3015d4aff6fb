"""Counts the bytes of a model's weights in memory, from its config alone."""

from collections import Counter

from kvbaton.kernels.formats import INT8_BY_ROW, SCALE_BYTES, WeightFormat
from kvbaton.kernels.ops import Matrix
from kvbaton.models.config import ModelConfig
from kvbaton.models.graph import weight_of
from kvbaton.models.shard import Shard
from kvbaton.models.symbols import Outputs, Split, Symbol, Weight, module_of


class WeightBytes:
    """Unquantised weights have `dtype`. With `is_packed` false, the quantised ones have it too.

    `to_int8` stands for `--quantization int8`.
    """

    def __init__(self, config: ModelConfig, dtype: str, *, is_packed: bool, to_int8: bool) -> None:
        self._config = config
        self._dtype = dtype
        self._is_packed = is_packed
        self._to_int8 = to_int8
        self._bytes_per_output: Counter[Outputs] = Counter()  # over all runs that are alike
        for parameter in config.graph.parameters:
            row_bytes = SCALE_BYTES[dtype]
            if isinstance(parameter, Matrix):
                row_bytes = self.row_bytes(parameter)
            for part in weight_of(parameter).parts:
                self._bytes_per_output[part.outputs] += row_bytes
        self._add_untied_head()

    def of(self, shard: Shard) -> int:
        return sum(
            len(shard.part_of(outputs, self._config.architecture)) * num_bytes
            for outputs, num_bytes in self._bytes_per_output.items()
        )

    def row_bytes(self, matrix: Matrix[Symbol]) -> int:
        return self._row_bytes(self.format_of(weight_of(matrix)), matrix.num_inputs)

    def format_of(self, weight: Weight) -> WeightFormat | None:
        if weight.is_router or weight.is_by_head:
            return None
        if self._to_int8:
            return INT8_BY_ROW
        if weight.is_embedding:
            return None
        formats = {self._planned_format(part.name) for part in weight.parts}
        return formats.pop() if len(formats) == 1 else None  # parts that differ are dequantised

    def _add_untied_head(self) -> None:
        """A quantised head is a matrix of its own, even if config.json ties it."""
        architecture = self._config.architecture
        head_format = self._planned_format(self._config.graph.lm_head_name)
        if architecture.tie_word_embeddings and head_format:
            vocabulary = Outputs(architecture.vocab_size, Split.EVENLY)
            row_bytes = self._row_bytes(head_format, architecture.hidden_size)
            self._bytes_per_output[vocabulary] += row_bytes

    def _row_bytes(self, weight_format: WeightFormat | None, num_inputs: int) -> int:
        if weight_format and self._is_packed:
            return weight_format.row_bytes(num_inputs)
        return num_inputs * SCALE_BYTES[self._dtype]

    def _planned_format(self, tensor_name: str) -> WeightFormat | None:
        quantization = self._config.quantization
        scheme = quantization.planned_scheme(module_of(tensor_name)) if quantization else None
        model_dtype = self._config.dtype if self._config.dtype in SCALE_BYTES else self._dtype
        return scheme.planned_format(model_dtype) if scheme else None
