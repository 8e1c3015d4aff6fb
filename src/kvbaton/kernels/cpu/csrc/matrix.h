// How weights are packed. A panel holds two vectors' worth of rows, input by input, so that a
// multiplication reads it front to back. A gated panel pairs gate rows with their up rows.
#pragma once

#include "pairs.h"

namespace kvbaton::ISA {

constexpr int kPanel = 2 * kLanes;
constexpr int kStride = 16;  // inputs are padded with zeros to a multiple of this

inline int panel_outputs(const Matrix& m) { return m.gated ? kLanes : kPanel; }
inline int panel_count(const Matrix& m) { return ceil_div(m.outputs, panel_outputs(m)); }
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
  if (m.dtype == Dtype::kInt8) return panel_count(m) * (panel_elements(m) + kPanel * sizeof(float));
  return panel_count(m) * panel_elements(m) * (m.dtype == Dtype::kFloat32 || m.has_pairs() ? 4 : 2);
}
inline size_t matrix_bytes(const Matrix& m) { return m.experts * expert_bytes(m); }

inline Matrix expert_of(const Matrix& m, int expert) {
  return {static_cast<char*>(m.data) + expert * expert_bytes(m), m.outputs, m.inputs, m.dtype, m.gated, 1};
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
  const int output = row % m.outputs, lane = output % kLanes;
  const int half = m.gated ? row / m.outputs : output / kLanes % 2;
  const int slot = std::is_same_v<T, BF16> ? 2 * lane + half : half * kLanes + lane;
  return static_cast<T*>(m.data) + output / panel_outputs(m) * panel_elements(m) + slot;
}

inline float& row_scale(const Matrix& m, int row) {
  const size_t offset = row_start<int8_t>(m, row) - static_cast<int8_t*>(m.data);
  return scales_of(m, offset / panel_elements(m))[offset % kPanel];
}

// Returns the scale. It is not finite if a weight is not, so that the fault stays visible.
inline float quantize(const float* from, int count, int8_t* to) {
  float most = 0, poison = 0;
  for (int k = 0; k < count; ++k) {
    most = std::max(most, std::fabs(from[k]));
    poison += from[k] * 0;  // stays 0 unless a weight is NaN or infinite
  }
  const float scale = std::max(most / 127, 1e-30f);
  for (int k = 0; k < count && poison == 0; ++k) to[k * kPanel] = std::lrint(from[k] / scale);
  return scale + poison;
}

inline void fill(Context& context, const Matrix& m, int first_row, int rows, const void* source) {
  with_weight_dtype(m.dtype, [&]<class T>(T) {
    context.threads.run(rows, [&](int row, int) {
      const Matrix expert = expert_of(m, (first_row + row) / m.expert_rows());
      const int own_row = (first_row + row) % m.expert_rows();
      T* to = row_start<T>(expert, own_row);
      if constexpr (std::is_same_v<T, int8_t>) {
        const float* from = static_cast<const float*>(source) + size_t(row) * m.inputs;
        row_scale(expert, own_row) = quantize(from, m.inputs, to);
      } else if constexpr (kIsPair<T>) {
        const BF16* from = static_cast<const BF16*>(source) + size_t(row) * m.inputs;
        for (int k = 0; k < m.inputs; ++k) to[k / 2 * kPanel].of[k % 2] = from[k];
      } else {
        const T* from = static_cast<const T*>(source) + size_t(row) * m.inputs;
        for (int k = 0; k < m.inputs; ++k) to[k * kPanel] = from[k];
      }
    });
  });
}

}  // namespace kvbaton::ISA
