// A matrix is cut into panels. A panel holds two vectors' worth of rows, input by input, so that a
// multiplication reads it front to back. A gated panel pairs gate rows with their up rows.
#pragma once

#include "vec.h"

namespace kvbaton::ISA {

constexpr int kPanel = 2 * kLanes;
constexpr int kStride = 16;  // inputs are padded with zeros to a multiple of this

inline int panel_outputs(const Matrix& m) { return m.gated ? kLanes : kPanel; }
inline int panel_count(const Matrix& m) { return ceil_div(m.outputs, panel_outputs(m)); }

// Where one of an expert's rows lies.
struct RowPlace {
  RowPlace(const Matrix& m, int row)
      : panel(row % m.outputs / panel_outputs(m)), half(m.gated ? row / m.outputs : row / kLanes % 2),
        lane(row % m.outputs % kLanes) {}

  int slot() const { return half * kLanes + lane; }

  int panel, half, lane;
};

}  // namespace kvbaton::ISA
