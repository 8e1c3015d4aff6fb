// How a matrix is packed if it has no format, and the sizes and the filling of every kind of matrix.
#pragma once

#include "pairs.h"
#include "quantized_matrix.h"

namespace kvbaton::ISA {

// A pair counts as one.
inline int padded_inputs(const Matrix& m) {
  return round_up(ceil_div(m.inputs, m.has_pairs() ? 2 : 1), kStride);
}
inline size_t panel_elements(const Matrix& m) { return size_t{kPanel} * padded_inputs(m); }

// After an int8 matrix's panels come their scales, one for each row.
inline float* scales_of(const Matrix& m, int panel) {
  char* end = static_cast<char*>(m.data) + panel_count(m) * panel_elements(m);
  return reinterpret_cast<float*>(end) + size_t(panel) * kPanel;
}

inline size_t expert_bytes(const Matrix& m) {
  if (m.format) return QuantizedLayout(m).expert_bytes();
  if (m.dtype == Dtype::kInt8) return panel_count(m) * (panel_elements(m) + kPanel * sizeof(float));
  return panel_count(m) * panel_elements(m) * dtype_bytes(m.dtype);
}
inline size_t matrix_bytes(const Matrix& m) { return m.experts * expert_bytes(m); }

inline Matrix expert_of(const Matrix& m, int expert) {
  Matrix one = m;
  one.data = static_cast<char*>(m.data) + expert * expert_bytes(m);
  one.experts = 1;
  return one;
}

// Two bfloat16 share a word, so that a shift widens one vector and a mask the other.
template <class T>
INLINE Vec load_panel(const T* from, int half) {
  if constexpr (std::is_same_v<T, BF16>) {
    Bits words;
    std::memcpy(&words, from, sizeof words);
    return (Vec)(half ? words & 0xffff0000 : words << 16);
  } else if constexpr (kIsPair<T>) {
    return load_pairs(from + half * kLanes);
  } else {
    return load(from + half * kLanes);
  }
}

// The first weight of a row. The others follow kPanel apart.
template <class T>
T* row_start(const Matrix& m, int row) {
  const RowPlace place(m, row);
  const int slot = std::is_same_v<T, BF16> ? 2 * place.lane + place.half : place.slot();
  return static_cast<T*>(m.data) + place.panel * panel_elements(m) + slot;
}

inline float& row_scale(const Matrix& m, int row) {
  const RowPlace place(m, row);
  return scales_of(m, place.panel)[place.slot()];
}

inline void fill(Context& context, const Matrix& m, int first_row, int rows, const void* source) {
  with_weight_dtype(m.dtype, [&]<class T>(T) {
    context.threads.run(rows, [&](int row, int) {
      const Matrix expert = expert_of(m, (first_row + row) / m.expert_rows());
      const int own_row = (first_row + row) % m.expert_rows();
      T* to = row_start<T>(expert, own_row);
      if constexpr (kIsPair<T>) {
        const BF16* from = static_cast<const BF16*>(source) + size_t(row) * m.inputs;
        for (int k = 0; k < m.inputs; ++k) to[k / 2 * kPanel].of[k % 2] = from[k];
      } else {
        const T* from = static_cast<const T*>(source) + size_t(row) * m.inputs;
        for (int k = 0; k < m.inputs; ++k) to[k * kPanel] = from[k];
      }
    });
  });
}

// The rows all belong to one expert.
inline void fill_quantized(Context& context, const Matrix& m, int first_row, const QuantizedRows& rows) {
  const Matrix expert = expert_of(m, first_row / m.expert_rows());
  const int first_own_row = first_row % m.expert_rows();
  if (m.dtype == Dtype::kInt8) {
    fill(context, expert, first_own_row, rows.count, rows.codes);
    for (int row = 0; row < rows.count; ++row) row_scale(expert, first_own_row + row) = rows.row_scales[row];
    return;
  }
  if (rows.input_order) std::copy_n(rows.input_order, m.inputs, QuantizedLayout(expert).input_order());
  with_encoding(m.format->encoding, [&](auto e) {
    context.threads.run(rows.count, [&](int row, int) { fill_quantized_row<e>(expert, first_own_row + row, rows, row); });
  });
}

}  // namespace kvbaton::ISA
