// The Python module. It knows no operation by name: each file in ops/ lowers its own.
// All computing happens without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <mutex>
#include <stdexcept>

#include "fields.h"
#include "interface.h"

namespace nb = nanobind;

namespace kvbaton {
namespace {

using Array = nb::ndarray<nb::c_contig, nb::device::cpu>;
using StridedArray = nb::ndarray<nb::device::cpu>;
using Logits = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using ByteRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
template <class T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = std::vector<int32_t>;
using GivenState = std::tuple<Ids, Ids, int, Ids, int>;  // as SpanState in interface.py
using Bias = std::vector<std::pair<int32_t, float>>;

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Best first.
std::vector<std::pair<std::string, const Isa*>> supported_isas() {
  std::vector<std::pair<std::string, const Isa*>> isas;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
      isas.emplace_back("avx512", &avx512::kIsa);
    }
    isas.emplace_back("avx2", &avx2::kIsa);
  }
#endif
  isas.emplace_back("portable", &portable::kIsa);
  return isas;
}

const Isa& find_isa(const std::string& wanted) {
  for (const auto& [name, isa] : supported_isas()) {
    if (name == wanted) return *isa;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + wanted);
}

Dtype dtype_of(nb::dlpack::dtype dtype) {
  const auto is = [&](nb::dlpack::dtype_code code, int bits) {
    return dtype.code == static_cast<uint8_t>(code) && dtype.bits == bits;
  };
  if (is(nb::dlpack::dtype_code::Bfloat, 16)) return Dtype::kBFloat16;
  if (is(nb::dlpack::dtype_code::Float, 16)) return Dtype::kFloat16;
  if (is(nb::dlpack::dtype_code::Float8_E4M3FN, 8)) return Dtype::kE4M3;
  if (is(nb::dlpack::dtype_code::Int, 32)) return Dtype::kInt32;
  require(is(nb::dlpack::dtype_code::Float, 32), "expected int32, float32, float16, bfloat16 or float8_e4m3fn");
  return Dtype::kFloat32;
}

struct Packed {
  Matrix matrix;
  Array storage;
};

// An operation, with the arrays that it points into.
struct LoweredOp {
  Op op;
  std::vector<StridedArray> arrays;
};

// Never converts: an operation must work on the caller's buffer, and not on a copy.
Fields::Value read_field(nb::handle value, std::vector<StridedArray>& arrays) {
  if (nb::isinstance<nb::int_>(value) || nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<Packed>(value)) {
    const Packed& packed = nb::cast<const Packed&>(value);
    arrays.emplace_back(packed.storage);
    return packed.matrix;
  }
  const StridedArray& array = arrays.emplace_back(nb::cast<StridedArray>(value, /*convert=*/false));
  Tensor tensor{array.data(), dtype_of(array.dtype()), {}, {}};
  for (size_t i = 0; i < array.ndim(); ++i) {
    tensor.shape.push_back(array.shape(i));
    tensor.strides.push_back(array.stride(i));
  }
  return tensor;
}

void check(const Matrix& m) {
  require(m.outputs > 0 && m.inputs > 0 && m.experts > 0, "the matrix is empty");
  if (!m.format) return require(m.dtype != Dtype::kInt16 && m.dtype != Dtype::kE4M3 && m.dtype != Dtype::kE8M0,
                                "a matrix without a format cannot have this type");
  const Format& format = *m.format;
  const bool is_integer = format.encoding == Encoding::kUint4 || format.encoding == Encoding::kUint8;
  require(format.group_size >= 0 && format.group_size % 16 == 0, "the group size is no multiple of 16");
  require(is_integer || !format.has_zero_points, "only integers have zero points");
  require(m.dtype == Dtype::kFloat32 || (format.encoding == Encoding::kE4M3 ? m.has_pairs() : m.dtype == Dtype::kInt16),
          "this encoding cannot multiply inputs of this type");
}

void check(const SampleParams& params, size_t vocab) {
  const auto valid = [&](const auto& bias) { return size_t(bias.first) < vocab && bias.second < 1e30f; };
  require(all_below(params.prompt, vocab) && all_below(params.output, vocab) &&
              std::all_of(params.bias.begin(), params.bias.end(), valid),
          "the sampling parameters name an unknown token");
  require(params.allowed.empty() || params.allowed.size() * 8 >= vocab, "the sampling mask is too short");
  require(params.temperature >= 0 && params.temperature < 1e30f && params.min_p <= 1 && params.top_p >= 0 &&
              params.uniform >= 0 && params.uniform < 1 && params.repetition_penalty > 0,
          "the sampling parameters are out of range");
}

Batch make_batch(Ids tokens, std::vector<std::tuple<int, int, Ids>> spans, Ids logits_indices,
                 const Ids& adapter_slots) {
  require(adapter_slots.empty() || adapter_slots.size() == spans.size(), "the adapter slots are not one for each span");
  Batch batch{std::move(tokens), {}, std::move(logits_indices), {}};
  for (auto& [start, count, blocks] : spans) {
    require(start >= 0 && count > 0 && size_t(start) + count <= blocks.size() * kBlockTokens,
            "a span reaches beyond its blocks");
    const int first_row = static_cast<int>(batch.span_of_row.size());
    batch.span_of_row.resize(first_row + count, static_cast<int>(batch.spans.size()));
    const int adapter_slot = adapter_slots.empty() ? -1 : adapter_slots[batch.spans.size()];
    batch.adapter_slots = std::max(batch.adapter_slots, adapter_slot + 1);
    batch.spans.push_back({first_row, start, count, std::move(blocks), adapter_slot});
  }
  require(batch.span_of_row.size() == batch.tokens.size(), "the spans do not cover the tokens");
  require(all_below(batch.logits_indices, batch.tokens.size()), "a logits index is not a row of the batch");
  return batch;
}

void add_states(Batch& batch, std::vector<GivenState> states) {
  require(states.empty() || states.size() == batch.spans.size(), "the states are not one for each span");
  for (auto& [blocks, initial, num_draft_tokens, checkpoint, checkpoint_at] : states) {
    const Span& span = batch.spans[batch.states.size()];
    require(num_draft_tokens >= 0 && num_draft_tokens <= span.count, "a span's draft tokens are not among its tokens");
    const int num_kept = span.count - num_draft_tokens;
    require(checkpoint.empty() || (checkpoint_at > span.start && checkpoint_at - span.start <= num_kept),
            "a checkpoint is not after one of the tokens that its span keeps");
    const int checkpoint_after = checkpoint.empty() ? 0 : checkpoint_at - span.start;
    batch.states.push_back({std::move(blocks), std::move(initial), std::move(checkpoint), num_kept, checkpoint_after});
  }
}

// As CoreBoard in core_board.py: the entries, this rank's index in them, and the host's cores.
using BoardEntries = nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Board = std::optional<std::tuple<BoardEntries, int, int>>;

std::optional<CoreBoard> open_board(const Board& board) {
  if (!board) return std::nullopt;
  const auto& [entries, own, num_cores] = *board;
  require(own >= 0 && size_t(own) < entries.size(), "the board has no entry for this rank");
  return CoreBoard({reinterpret_cast<CoreBoard::Entry*>(entries.data()), entries.size()}, own, num_cores);
}

class Device {
 public:
  Device(const std::string& isa, int threads, Board board)
      : isa_(find_isa(isa)), board_(std::move(board)), context_(std::max(threads, 1), open_board(board_)) {}

  uint64_t progress() const { return progress_; }
  int allowed_threads() const { return context_.threads.allowed(); }

  bool has_pairs() const {
#if defined(__x86_64__)
    return &isa_ == &avx512::kIsa && __builtin_cpu_supports("avx512bf16");
#else
    return false;
#endif
  }

  size_t matrix_bytes(const Matrix& layout) const { return isa_.matrix_bytes(layout); }

  Packed packed(Array storage, Matrix layout) const {
    require(layout.dtype != Dtype::kPairs || has_pairs(), "this instruction set cannot multiply pairs");
    require(storage.nbytes() >= matrix_bytes(layout), "the storage is too small for the matrix");
    layout.data = storage.data();
    return {layout, storage};
  }

  void fill(const Packed& packed, int first_row, Array rows) {
    const Matrix& m = packed.matrix;
    const Dtype source = m.has_pairs() ? Dtype::kBFloat16 : m.dtype;
    require(!m.format && rows.ndim() == 2 && rows.shape(1) == size_t(m.inputs) && dtype_of(rows.dtype()) == source &&
                first_row >= 0 && first_row + rows.shape(0) <= size_t(m.expert_rows()) * m.experts,
            "the rows do not fit the matrix");
    compute([&] { isa_.fill(context_, m, first_row, static_cast<int>(rows.shape(0)), rows.data()); });
  }

  // The scales come as their bytes. An int8 matrix takes only the codes and the rows' scales.
  void fill_quantized(const Packed& packed, int first_row, ByteRows codes, ByteRows scales, Vector<float> row_scales,
                      std::optional<ByteRows> zero_points, std::optional<Vector<int32_t>> input_order) {
    const Matrix& m = packed.matrix;
    const size_t count = codes.shape(0), inputs = m.inputs;
    const auto has_width = [&](const ByteRows& rows, size_t width) { return rows.shape(0) == count && rows.shape(1) == width; };
    require(has_width(codes, inputs) && row_scales.size() == count && first_row >= 0 &&
                first_row / m.expert_rows() < m.experts && first_row % m.expert_rows() + count <= size_t(m.expert_rows()),
            "the rows do not fit one expert of the matrix");
    if (m.format) {
      const size_t groups = m.format->group_size ? (inputs - 1) / m.format->group_size + 1 : 1;
      require(has_width(scales, groups * dtype_bytes(m.format->scale_dtype)), "the scales do not fit the format");
      require(zero_points.has_value() == m.format->has_zero_points && (!zero_points || has_width(*zero_points, groups)),
              "the zero points do not fit the format");
      const auto is_order = [&](const Vector<int32_t>& order) {
        return order.size() == inputs && all_below({order.data(), inputs}, inputs);
      };
      require(input_order.has_value() == m.format->is_reordered && (!input_order || is_order(*input_order)),
              "the input order does not fit the format");
    } else {
      require(m.dtype == Dtype::kInt8, "the matrix is not quantised");
    }
    const QuantizedRows rows{
        .count = static_cast<int>(count),
        .codes = codes.data(),
        .scales = scales.data(),
        .zero_points = zero_points ? zero_points->data() : nullptr,
        .row_scales = row_scales.data(),
        .input_order = input_order ? input_order->data() : nullptr,
    };
    compute([&] { isa_.fill_quantized(context_, m, first_row, rows); });
  }

  // Returns nothing if no file in ops/ has this name.
  std::optional<LoweredOp> lower(const std::string& name, const nb::dict& given) const {
    for (const Lowering& lowering : isa_.lowerings) {
      if (name != lowering.name) continue;
      std::vector<StridedArray> arrays;
      std::map<std::string, Fields::Value> values;
      for (const auto [key, value] : given) values.emplace(nb::cast<std::string>(key), read_field(value, arrays));
      return LoweredOp{lowering.lower(Fields(name, std::move(values))), std::move(arrays)};
    }
    return std::nullopt;
  }

  void run(const std::vector<const LoweredOp*>& ops, Ids tokens, std::vector<std::tuple<int, int, Ids>> spans,
           Ids logits_indices, const Ids& adapter_slots, std::vector<GivenState> states) {
    Batch batch = make_batch(std::move(tokens), std::move(spans), std::move(logits_indices), adapter_slots);
    add_states(batch, std::move(states));
    compute([&] {
      for (const LoweredOp* lowered : ops) {
        require(lowered && lowered->op.accepts(batch), "the batch has too many rows, or an unknown token or block");
      }
      for (const LoweredOp* lowered : ops) {
        lowered->op.run(context_, batch);
        ++progress_;
      }
    });
  }

  auto sample(Logits logits, const std::vector<SampleParams>& all_params) {
    const size_t vocab = logits.shape(1);
    require(all_params.size() <= logits.shape(0), "there are more sampling parameters than rows of logits");
    for (const SampleParams& params : all_params) check(params, vocab);
    std::vector<std::tuple<int, float, std::vector<std::pair<int32_t, float>>>> results;
    compute([&] {
      for (Sample& sample : isa_.sample(context_, logits.data(), static_cast<int>(vocab), all_params)) {
        results.emplace_back(sample.token, sample.logprob, std::move(sample.top));
      }
    });
    return results;
  }

 private:
  template <class Body>
  void compute(const Body& body) {
    nb::gil_scoped_release released;
    std::lock_guard lock(mutex_);
    const Threads::Busy busy(context_.threads);
    body();
  }

  const Isa& isa_;
  const Board board_;  // keeps its memory alive
  Context context_;
  std::mutex mutex_;
  std::atomic<uint64_t> progress_{0};
};

}  // namespace
}  // namespace kvbaton

NB_MODULE(_native, m) {
  using namespace kvbaton;
  using nb::literals::operator""_a;

  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& isa : supported_isas()) names.push_back(isa.first);
    return names;
  });
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("float16", Dtype::kFloat16)
      .value("bfloat16", Dtype::kBFloat16)
      .value("float8_e4m3fn", Dtype::kE4M3)
      .value("float8_e8m0fnu", Dtype::kE8M0)
      .value("int8", Dtype::kInt8)
      .value("pairs", Dtype::kPairs)
      .value("emulated_pairs", Dtype::kEmulatedPairs)
      .value("int16", Dtype::kInt16);
  nb::enum_<Encoding>(m, "Encoding")
      .value("uint4", Encoding::kUint4)
      .value("uint8", Encoding::kUint8)
      .value("e2m1", Encoding::kE2M1)
      .value("e4m3", Encoding::kE4M3);
  nb::class_<Format>(m, "Format").def(nb::init<Encoding, int, Dtype, bool, bool>());
  nb::class_<Packed>(m, "Packed");
  nb::class_<LoweredOp>(m, "Op");
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", [](Matrix* self, int outputs, int inputs, Dtype dtype, bool gated, int experts,
                          std::optional<Format> format) {
        check(*new (self) Matrix{nullptr, outputs, inputs, dtype, gated, experts, format});
      }, "outputs"_a, "inputs"_a, "dtype"_a, "gated"_a, "experts"_a, "format"_a = nb::none());
  nb::class_<SampleParams>(m, "SampleParams")
      .def("__init__", [](SampleParams* self, float temperature, int top_k, double top_p, float min_p, double uniform,
                          float repetition_penalty, float frequency_penalty, float presence_penalty, Ids prompt,
                          Ids output, Bias bias, int logprobs, const nb::bytes& allowed) {
        new (self) SampleParams{temperature, top_k, top_p, min_p, uniform,
                                repetition_penalty, frequency_penalty, presence_penalty,
                                std::move(prompt), std::move(output), std::move(bias), logprobs,
                                std::string(allowed.c_str(), allowed.size())};
      });
  nb::class_<Device>(m, "Device")
      .def(nb::init<const std::string&, int, Board>(), "isa"_a, "threads"_a, "board"_a.noconvert().none())
      .def("allowed_threads", &Device::allowed_threads)
      .def("progress", &Device::progress)
      .def("has_pairs", &Device::has_pairs)
      .def("matrix_bytes", &Device::matrix_bytes)
      .def("packed", &Device::packed, "storage"_a.noconvert(), "layout"_a)
      .def("fill", &Device::fill)
      .def("fill_quantized", &Device::fill_quantized, "matrix"_a, "first_row"_a, "codes"_a, "scales"_a, "row_scales"_a,
           "zero_points"_a.none(), "input_order"_a.none())
      .def("lower", &Device::lower)
      .def("run", &Device::run, "ops"_a, "tokens"_a, "spans"_a, "logits_indices"_a, "adapter_slots"_a,
           "states"_a = nb::tuple())
      .def("sample", &Device::sample);
}
