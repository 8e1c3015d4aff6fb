// What every matrix multiplication has in common: its operands, and the gate, bias or residual after it.
#pragma once

#include "glu.h"
#include "panels.h"

namespace kvbaton::ISA {

// What adapters add to the sums of one task, as [panel of the task][row of the task][kPanel].
struct Deltas {
  const float* of(int row, int panel) const {
    return values + ((spacing ? panel / spacing * rows : 0) + row - first_row) * kPanel;
  }

  const float* values = nullptr;  // null if no row has an adapter
  int first_row = 0, rows = 0;
  int spacing = 0;  // of the task's panels, if it has several
};

struct Operands {
  const float* x;
  Matrix matrix;
  float* out;
  Norm norm = {};  // of x
  const float* bias = nullptr;  // a value for each row of the matrix
  std::optional<Glu> glu = {};  // a gated matrix without one computes silu(gate) * up
  bool squared_relu = false;    // only if the matrix is not gated
  bool accumulate = false;      // add to `out`
  int x_width = matrix.inputs, out_width = matrix.outputs;  // from one row to the next
  Deltas deltas = {};
};

// One row of x, as the matrix sees it: normalised, and with zeros after its end.
class InputRow {
 public:
  InputRow(const Operands& op, const float* x)
      : x_(x), norm_(op.norm.weights), count_(op.matrix.inputs),
        scale_(splat(norm_ ? rms_scale(x, count_, op.norm.epsilon) : 1)) {}

  // Returns the vector that starts at input k.
  INLINE Vec at(int k) const {
    const Vec v = load_some(x_ + k, count_ - k, 0);
    return norm_ ? v * scale_ * load_some(norm_ + k, count_ - k, 0) : v;
  }

  // Returns the inputs order[k], order[k + 1] and so on.
  INLINE Vec gather(const int32_t* order, int k) const {
    Vec v = {}, weights = {};
    for (int lane = 0; lane < std::min(kLanes, count_ - k); ++lane) {
      v[lane] = x_[order[k + lane]];
      if (norm_) weights[lane] = norm_[order[k + lane]];
    }
    return norm_ ? v * scale_ * weights : v;
  }

 private:
  const float *x_, *norm_;
  int count_;
  Vec scale_;
};

INLINE Vec squared_relu(Vec x) { return x < 0 ? Vec{} : x * x; }  // NaN stays NaN

inline void write_outputs(const Operands& op, int row, int panel, Vec low, Vec high) {
  const int outputs = op.matrix.outputs;
  if (op.deltas.values) {
    const float* deltas = op.deltas.of(row, panel);
    low += load(deltas);
    high += load(deltas + kLanes);
  }
  const auto biased = [&](Vec v, int first_row, int column) {
    return op.bias ? v + load_some(op.bias + first_row + column, outputs - column, 0) : v;
  };
  const auto write = [&](int column, Vec v) {
    float* to = op.out + size_t(row) * op.out_width + column;
    store_some(to, outputs - column, op.accumulate ? v + load_some(to, outputs - column, 0) : v);
  };
  if (op.matrix.gated) {
    const int column = panel * kLanes;
    const Vec gate = biased(low, 0, column), up = biased(high, outputs, column);
    return write(column, op.glu ? (*op.glu)(gate, up) : silu(gate) * up);
  }
  const int column = panel * kPanel;
  low = biased(low, 0, column);
  high = biased(high, 0, column + kLanes);
  if (op.squared_relu) {
    low = squared_relu(low);
    high = squared_relu(high);
  }
  write(column, low);
  write(column + kLanes, high);
}

// Weights to fetch from memory while a tile computes: `lines` cache lines for each stride of inputs.
struct Prefetch {
  INLINE void fetch() {
    for (int line = 0; line < lines; ++line, from += kLineBytes) prefetch(from);
  }

  const char* from;
  int lines;
};

// Asks for the weights a little way beyond these bytes. Prefetching whole panels ahead
// would compete with the loads, when those alone keep memory busy.
INLINE void prefetch_stream(const void* weights, size_t bytes) {
  constexpr int kAheadBytes = 512;
  const char* ahead = static_cast<const char*>(weights) + kAheadBytes;
  UNROLL for (size_t i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(ahead + i);
}

}  // namespace kvbaton::ISA
