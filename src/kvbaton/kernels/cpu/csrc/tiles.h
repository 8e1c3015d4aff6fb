// Multiplies by a matrix that has no format. Each output is one chain of FMAs over the inputs, in a fixed order.
#pragma once

#include "matrix.h"
#include "operands.h"

namespace kvbaton::ISA {

// The floats of a packed row that go with one element of the weights, and with kStride of them.
template <class T>
constexpr int kFloatsPerElement = std::is_same_v<T, EmulatedPair> ? 2 : 1;
template <class T>
constexpr int kStrideFloats = kStride * kFloatsPerElement<T>;

inline int plain_row_floats(const Matrix& m) { return padded_inputs(m) * (m.dtype == Dtype::kEmulatedPairs ? 2 : 1); }

// Copies a row into its tile, [stride][row][kStrideFloats], normalising and rounding on the way.
template <class T>
void pack_row(const Operands& op, const float* x, float* to, int tile_rows) {
  const InputRow row(op, x);
  for (int k = 0, end = plain_row_floats(op.matrix); k < end; k += kLanes) {
    Vec v;
    if constexpr (std::is_same_v<T, Pair>) v = to_pairs(row.at(2 * k), row.at(2 * k + kLanes));
    else if constexpr (std::is_same_v<T, EmulatedPair>) v = round_to_bfloat16(row.at(k));
    else v = row.at(k);
    store(to + k / kStrideFloats<T> * kStrideFloats<T> * tile_rows + k % kStrideFloats<T>, v);
  }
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
    ahead.fetch();
    _Pragma("GCC unroll 2") for (int k = 0; k < kStride; ++k, w += kPanel) {
      UNROLL for (int p = 0; p < Panels; ++p) {
        if constexpr (Panels > 1) prefetch_stream(w + p * apart, kPanel * sizeof(T));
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

}  // namespace kvbaton::ISA
