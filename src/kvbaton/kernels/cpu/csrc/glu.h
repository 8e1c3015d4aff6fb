// The gated linear units other than SwiGLU, as Glu in ops.py defines them.
#pragma once

#include "fields.h"
#include "functions.h"

namespace kvbaton::ISA {

struct Glu {
  INLINE Vec operator()(Vec gate, Vec up) const {
    // These comparisons leave NaN as it is.
    gate = gate > limit ? splat(limit) : gate;
    up = up > limit ? splat(limit) : up;
    up = up < -limit ? splat(-limit) : up;
    return gate * sigmoid(gate * fma(gate * cubic, gate, splat(alpha))) * (up + up_offset);
  }

  float alpha, cubic, up_offset, limit;
};

// Returns nothing for SwiGLU, which has a shorter formula.
inline std::optional<Glu> read_glu(const Fields& fields) {
  const Glu glu{
      .alpha = float(fields.number("glu.alpha")),
      .cubic = float(fields.number("glu.cubic")),
      .up_offset = float(fields.number("glu.up_offset")),
      .limit = fields.has("glu.limit") ? float(fields.number("glu.limit")) : kInfinity,
  };
  if (glu.alpha == 1 && glu.cubic == 0 && glu.up_offset == 0 && glu.limit == kInfinity) return std::nullopt;
  return glu;
}

}  // namespace kvbaton::ISA
