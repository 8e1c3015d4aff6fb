// What the Python module and the kernels share, and the table through which one instruction set offers its kernels.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "threads.h"

namespace kvbaton {

constexpr int kBlockTokens = 16;  // BLOCK_TOKENS in Python

enum class Dtype {
  kFloat32,
  kFloat16,
  kBFloat16,
  kE4M3,  // for a KV cache, or for scales
  kE8M0,  // only for scales
  kInt8,  // weights with a scale for each row, whose inputs are float32
  // Pairs are bfloat16 weights whose inputs are rounded to bfloat16 too. Both kinds are packed alike
  // and give the same bits: one by vdpbf16ps, and the other by FMAs.
  kPairs,
  kEmulatedPairs,
  kInt16,  // only for the inputs of a quantised matrix
  kInt32,  // only for tables
};

constexpr int dtype_bytes(Dtype dtype) {
  if (dtype == Dtype::kE4M3 || dtype == Dtype::kE8M0 || dtype == Dtype::kInt8) return 1;
  return dtype == Dtype::kFloat16 || dtype == Dtype::kBFloat16 || dtype == Dtype::kInt16 ? 2 : 4;
}

// These three are as in formats.py.
enum class Encoding { kUint4, kUint8, kE2M1, kE4M3 };

struct Format {
  Encoding encoding;
  int group_size;  // 0 if a row is one group
  Dtype scale_dtype;
  bool has_zero_points, is_reordered;
};

struct QuantizedRows {
  int count;
  const uint8_t *codes, *scales, *zero_points;
  const float* row_scales;
  const int32_t* input_order;
};

// Consecutive tokens of one sequence.
struct Span {
  int first_row, start, count;
  std::vector<int32_t> blocks;
  int adapter_slot;  // negative for the base model
};

// As SpanState in interface.py, but tokens are counted from the span's first.
struct SpanState {
  std::vector<int32_t> blocks, initial, checkpoint;
  int num_kept;          // the tokens before the draft tokens
  int checkpoint_after;  // 0 if there is no checkpoint
};

struct Batch {
  std::vector<int32_t> tokens;
  std::vector<Span> spans;
  std::vector<int32_t> logits_indices;  // the rows that need logits
  std::vector<int32_t> span_of_row;
  int adapter_slots = 0;  // one more than the highest slot of any span
  std::vector<SpanState> states = {};  // one for each span, or none at all

  int adapter_slot(int row) const { return spans[span_of_row[row]].adapter_slot; }
  int rows() const { return static_cast<int>(tokens.size()); }
  int rows(bool logits_only) const { return logits_only ? static_cast<int>(logits_indices.size()) : rows(); }
  int position(int row) const {
    const Span& span = spans[span_of_row[row]];
    return span.start + row - span.first_row;
  }
};

// Memory that grows to the largest size asked of it, aligned to a cache line.
class Scratch {
 public:
  float* floats(size_t count) {
    const size_t lines = count / 16 + 1;
    if (lines > lines_.size()) {
      const size_t grown = lines + lines / 4;
      lines_ = std::vector<Line>();  // frees the old memory first, which `= {}` would keep
      lines_.resize(grown);
    }
    return lines_.data()->values;
  }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

struct Context {
  Context(int count, std::optional<CoreBoard> board) : threads(count, board) {}
  Threads threads;
  Scratch scratch, lora_scratch;
};

// Weights in panels. A gated matrix holds `outputs` gate rows, then as many up rows.
// Each expert has a whole such matrix. If it has a format, `dtype` is the type of its inputs.
struct Matrix {
  void* data;
  int outputs, inputs;
  Dtype dtype;
  bool gated;
  int experts;
  std::optional<Format> format;

  bool has_pairs() const { return dtype == Dtype::kPairs || dtype == Dtype::kEmulatedPairs; }
  int expert_rows() const { return outputs * (gated ? 2 : 1); }
};

// RMS normalisation, unless the weights are null.
struct Norm {
  const float* weights = nullptr;
  float epsilon = 0;
};

inline bool all_below(std::span<const int32_t> ids, size_t limit) {
  return std::all_of(ids.begin(), ids.end(), [&](int32_t id) { return id >= 0 && size_t(id) < limit; });
}

// A lowered operation. Its operands' shapes were checked when it was made. `accepts` checks a batch
// against them, and `run` then trusts every index.
struct Op {
  std::function<bool(const Batch&)> accepts;
  std::function<void(Context&, const Batch&)> run;
};

class Fields;

// The file ops/NAME.h defines lower_NAME, for the Python operation of that name in snake case.
struct Lowering {
  const char* name;
  Op (*lower)(const Fields&);
};

// As SampleParams in interface.py.
struct SampleParams {
  float temperature;
  int top_k;
  double top_p;
  float min_p;
  double uniform;
  float repetition_penalty, frequency_penalty, presence_penalty;
  std::vector<int32_t> prompt, output;
  std::vector<std::pair<int32_t, float>> bias;
  int logprobs;  // how many alternatives to report; negative for no logprobs at all
  std::string allowed;  // empty, or a bit for each token
};

struct Sample {
  int token = -1;  // stays negative if the logits are not finite
  float logprob = 0;
  std::vector<std::pair<int32_t, float>> top;
};

struct Isa {
  size_t (*matrix_bytes)(const Matrix&);
  void (*fill)(Context&, const Matrix&, int first_row, int rows, const void* source);
  void (*fill_quantized)(Context&, const Matrix&, int first_row, const QuantizedRows&);
  std::vector<Sample> (*sample)(Context&, const float* logits, int vocab, const std::vector<SampleParams>&);
  std::span<const Lowering> lowerings;
};

namespace portable { extern const Isa kIsa; }
namespace avx2 { extern const Isa kIsa; }
namespace avx512 { extern const Isa kIsa; }

}  // namespace kvbaton
