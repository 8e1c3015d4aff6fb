// How the codes of a quantised panel are packed, and how they are widened. Widening is exact.
// A unit is the codes that two vectors hold: those of a few consecutive inputs, for all of a panel's rows.
#pragma once

#include "e4m3_codes.h"
#include "integers.h"
#include "panels.h"

namespace kvbaton::ISA {

constexpr int kUnitBytes = 2 * sizeof(Vec);

constexpr int code_bits(Encoding e) { return e == Encoding::kUint4 || e == Encoding::kE2M1 ? 4 : 8; }
template <Encoding E>
constexpr int kUnitInputs = 32 / code_bits(E);

// FP4's values are integers once they are doubled, and so it is multiplied as integers are.
constexpr int default_zero_point(Encoding e) { return e == Encoding::kE2M1 ? 12 : 1 << (code_bits(e) - 1); }
constexpr uint8_t kE2M1Integers[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// What a row's finished sum must be multiplied by, to undo the scaling of codes and inputs.
constexpr float value_scale(Encoding e) { return e == Encoding::kE2M1 ? 0.5f : e == Encoding::kE4M3 ? 1 / kE4M3Product : 1; }

// Calls body with the encoding as a compile-time constant.
template <class Body>
INLINE void with_encoding(Encoding e, const Body& body) {
  if (e == Encoding::kUint4) body(std::integral_constant<Encoding, Encoding::kUint4>{});
  else if (e == Encoding::kUint8) body(std::integral_constant<Encoding, Encoding::kUint8>{});
  else if (e == Encoding::kE2M1) body(std::integral_constant<Encoding, Encoding::kE2M1>{});
  else body(std::integral_constant<Encoding, Encoding::kE4M3>{});
}

// Writes one row's codes into a unit.
// For integers a row has 32 bits, with its even inputs in the lower 16 and its odd ones in the upper.
template <Encoding E>
INLINE void pack_unit(const uint8_t* codes, int slot, uint8_t* unit) {
  if constexpr (E == Encoding::kE4M3) {
    pack_e4m3(codes, slot, unit);
  } else {
    constexpr int kBits = code_bits(E);
    uint32_t word = 0;
    UNROLL for (int k = 0; k < kUnitInputs<E>; ++k) {
      word |= (codes[k] & ((1u << kBits) - 1)) << (k % 2 * 16 + k / 2 * kBits);
    }
    std::memcpy(unit + 4 * slot, &word, 4);
  }
}

// Returns a unit's inputs 2 * pair and 2 * pair + 1 as 16-bit integers, given one of its two vectors.
template <Encoding E>
INLINE Shorts integer_pair(Shorts codes, int pair) {
  if constexpr (E == Encoding::kUint4) {
    return pair == 3 ? codes >> 12 : codes >> (4 * pair) & 15;
  } else if constexpr (E == Encoding::kE2M1) {
    const Shorts bytes = look_up_bytes(kE2M1Integers, codes >> (pair % 2 * 4) & 0x0f0f);
    return pair < 2 ? bytes & 0xff : bytes >> 8;
  } else {
    return pair == 0 ? codes & 0xff : codes >> 8;
  }
}

}  // namespace kvbaton::ISA
