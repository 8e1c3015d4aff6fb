// The matrix multiplication, with the norm before it and the gate, bias or residual after it fused in.
// Each output is one chain of FMAs over the inputs in a fixed order, however rows and panels are shared out.
#pragma once

#include "functions.h"
#include "matrix.h"

namespace kvbaton::ISA {

struct Operands {
  const float* x;
  Matrix matrix;
  float* out;
  Norm norm = {};  // of x
  const float* bias = nullptr;
  bool accumulate = false;  // add to `out`
};

// Activations that one pass over the weights serves; they should stay in a core's L2 cache.
constexpr int kPassBytes = 256 << 10;
constexpr int kStreamAheadBytes = 512;

// Few rows take several panels at once, or each FMA would wait for the one before.
constexpr int panels_at_once(int rows) { return rows == 1 ? 4 : 2 * rows <= kTileRows ? 2 : 1; }

// The floats of a packed row that go with one element of the weights, and with kStride of them.
template <class T>
constexpr int kFloatsPerElement = std::is_same_v<T, EmulatedPair> ? 2 : 1;
template <class T>
constexpr int kStrideFloats = kStride * kFloatsPerElement<T>;

inline int packed_row_floats(const Matrix& m) { return padded_inputs(m) * (m.dtype == Dtype::kEmulatedPairs ? 2 : 1); }

// Copies a row into its tile, [stride][row][kStrideFloats], normalising and rounding on the way.
template <class T>
void pack_row(const Operands& op, const float* x, float* to, int tile_rows) {
  const int inputs = op.matrix.inputs;
  const float* norm = op.norm.weights;
  const Vec scale = splat(norm ? rms_scale(x, inputs, op.norm.epsilon) : 1);
  const auto input = [&](int k) {
    const Vec v = load_some(x + k, inputs - k, 0);
    return norm ? v * scale * load_some(norm + k, inputs - k, 0) : v;
  };
  for (int k = 0, end = packed_row_floats(op.matrix); k < end; k += kLanes) {
    Vec v;
    if constexpr (std::is_same_v<T, Pair>) v = to_pairs(input(2 * k), input(2 * k + kLanes));
    else if constexpr (std::is_same_v<T, EmulatedPair>) v = round_to_bfloat16(input(k));
    else v = input(k);
    store(to + k / kStrideFloats<T> * kStrideFloats<T> * tile_rows + k % kStrideFloats<T>, v);
  }
}

INLINE void write_outputs(const Operands& op, int row, int panel, Vec low, Vec high) {
  const auto write = [&](int column, Vec v) {
    const int left = op.matrix.outputs - column;
    float* to = op.out + size_t(row) * op.matrix.outputs + column;
    if (op.bias) v += load_some(op.bias + column, left, 0);
    store_some(to, left, op.accumulate ? v + load_some(to, left, 0) : v);
  };
  if (op.matrix.gated) return write(panel * kLanes, silu(low) * high);
  write(panel * kPanel, low);
  write(panel * kPanel + kLanes, high);
}

// Weights to fetch from memory while a tile computes: `lines` cache lines for each stride of inputs.
struct Prefetch {
  const char* from;
  int lines;
};

// Asks for the weights a little way beyond those of this input. Prefetching whole panels ahead
// would compete with the loads, when those alone keep memory busy.
template <class T>
INLINE void prefetch_stream(const T* input) {
  const char* ahead = reinterpret_cast<const char*>(input) + kStreamAheadBytes;
  UNROLL for (size_t i = 0; i < kPanel * sizeof(T); i += kLineBytes) __builtin_prefetch(ahead + i);
}

template <class T>
INLINE Vec multiply_add(Vec x, Vec weights, Vec sum) {
  if constexpr (std::is_same_v<T, Pair>) return fma_pairs(x, weights, sum);
  else return tile_fma(x, weights, sum);
}

// Adds the products of one float of each packed row with a panel's two vectors.
template <class T, int Rows, int Width>
INLINE void accumulate(const float* x, Vec low, Vec high, Vec (&sums)[Rows][Width], int first) {
  UNROLL for (int r = 0; r < Rows; ++r) {
    const Vec value = splat(x[r * kStrideFloats<T>]);
    sums[r][first] = multiply_add<T>(value, low, sums[r][first]);
    sums[r][first + 1] = multiply_add<T>(value, high, sums[r][first + 1]);
  }
}

// Multiplies by `panel`, and if there are several, by those that follow it `spacing` apart.
// Several panels are read once, each as a stream from memory. One alone serves several tiles.
template <class T, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const Operands& op, const float* x, int first_row, int panel,
                                             int spacing, Prefetch ahead) {
  const size_t elements = panel_elements(op.matrix), apart = spacing * elements;
  const T* w = static_cast<const T*>(op.matrix.data) + panel * elements;
  Vec sums[Rows][2 * Panels] = {};
  for (const T* end = w + elements; w < end; x += Rows * kStrideFloats<T>) {
    for (int line = 0; line < ahead.lines; ++line, ahead.from += kLineBytes) prefetch(ahead.from);
    _Pragma("GCC unroll 2") for (int k = 0; k < kStride; ++k, w += kPanel) {
      UNROLL for (int p = 0; p < Panels; ++p) {
        if constexpr (Panels > 1) prefetch_stream(w + p * apart);
        const auto weights = [&](int half) { return load_panel(w + p * apart, half); };
        if constexpr (std::is_same_v<T, EmulatedPair>) {
          if constexpr (Rows > 2 && Panels > 1) load_again(x);
          accumulate<T>(x + 2 * k + 1, odd_of(weights(0)), odd_of(weights(1)), sums, 2 * p);
          load_again(w);
          accumulate<T>(x + 2 * k, even_of(weights(0)), even_of(weights(1)), sums, 2 * p);
        } else {
          accumulate<T>(x + k, weights(0), weights(1), sums, 2 * p);
        }
      }
    }
  }
  // Indexing `sums` by a variable would keep it in memory throughout the loop above.
  Vec done[Rows][2 * Panels];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < 2 * Panels; ++v) done[r][v] = sums[r][v];
  }
  _Pragma("GCC unroll 1") for (int i = 0; i < Rows * Panels; ++i) {
    const int r = i / Panels, p = i % Panels;
    if constexpr (std::is_same_v<T, int8_t>) {
      const float* scales = scales_of(op.matrix, panel + p * spacing);
      done[r][2 * p] *= load(scales);
      done[r][2 * p + 1] *= load(scales + kLanes);
    }
    write_outputs(op, first_row + r, panel + p * spacing, done[r][2 * p], done[r][2 * p + 1]);
  }
}

// Some rows times one matrix, as two rounds of independent tasks: pack each tile, then multiply.
struct Matmul {
  // Takes the rows of op.x that `rows` lists, or if that is null the first `count`.
  Matmul(const Operands& op, const int* rows, int count, float* packed)
      : op(op), rows(rows), packed(packed), row_floats(packed_row_floats(op.matrix)), panels(panel_count(op.matrix)),
        group(panels_at_once(count)), groups(group > 1 ? panels / group : 0), tiles(count, kTileRows),
        passes(tiles.count, std::max(4, kPassBytes / (kTileRows * row_floats * 4))),
        next(static_cast<const char*>(op.matrix.data) + matrix_bytes(op.matrix)) {}

  void pack(int tile) const {
    const int first = tiles.first(tile), size = tiles.size(tile);
    with_weight_dtype(op.matrix.dtype, [&]<class T>(T) {
      for (int r = 0; r < size; ++r) {
        const size_t row = rows ? rows[first + r] : first + r;
        float* to = packed + size_t(first) * row_floats + r * kStrideFloats<T>;
        pack_row<T>(op, op.x + row * op.matrix.inputs, to, size);
      }
    });
  }

  // A task is a group of panels, or one of the panels that no group has, for one pass.
  int tasks() const { return groups + passes.count * lone_panels(); }
  int lone_panels() const { return panels - groups * group; }

  void multiply(int task) const {
    with_weight_dtype(op.matrix.dtype, [&]<class T>(T) {
      std::optional<FlushSubnormals> flush;
      if constexpr (kIsPair<T>) flush.emplace();
      if (task < groups) return multiply_group<T>(task);
      const int lone = task - groups;
      multiply_panel<T>(lone / lone_panels(), groups * group + lone % lone_panels());
    });
  }

  // A group's panels lie far apart, so that each stream goes on without a jump in the next group.
  template <class T>
  void multiply_group(int first_panel) const {
    with_count<kTileRows / 2>(tiles.total, [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      multiply_tile<T, kRows, panels_at_once(kRows)>(op, packed, 0, first_panel, groups, {});
    });
  }

  template <class T>
  void multiply_panel(int pass, int panel) const {
    // The tiles share the fetching of the next panel, so that memory is never idle.
    const T* following = static_cast<const T*>(op.matrix.data) + (panel + 1) * panel_elements(op.matrix);
    Prefetch ahead{static_cast<const char*>(panel + 1 < panels ? following : next),
                   ceil_div(kStride * kPanel * sizeof(T) / kLineBytes, passes.size(pass))};
    for (int tile = passes.first(pass); tile < passes.first(pass + 1); ++tile) {
      const int row = tiles.first(tile);
      with_count<kTileRows>(tiles.size(tile), [&](auto count) {
        multiply_tile<T, decltype(count)::value, 1>(op, packed + size_t(row) * row_floats, row, panel, 0, ahead);
      });
      ahead.from += ahead.lines * kLineBytes * (row_floats / kStrideFloats<T>);
    }
  }

  Operands op;
  const int* rows;
  float* packed;
  int row_floats, panels;
  int group, groups;  // the panels in a group, and the number of those. Only a single small tile has any
  Parts tiles, passes;
  const void* next;  // the weights likely to be needed after these
};

}  // namespace kvbaton::ISA
