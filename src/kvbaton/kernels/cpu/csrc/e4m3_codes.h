// How FP8 codes are packed and widened. A code's bits are those of a wider float that is smaller by a power of
// two, kE4M3Widened. Inputs are scaled to match, so every product is the same on every instruction set.
#pragma once

#include "integers.h"

namespace kvbaton::ISA {

// Both functions work on a unit, which has four inputs for each of a panel's rows.
// - pack_e4m3 writes one row's codes.
// - widen_e4m3 returns one input, for the rows of one half of the panel.
#if defined(__AVX512F__)
// By way of float16. Each of the unit's two vectors has two inputs, and a row has 16 bits of it.
constexpr float kE4M3Widened = 1 / kE4M3Scale;

INLINE void pack_e4m3(const uint8_t* codes, int slot, uint8_t* unit) {
  std::memcpy(unit + 2 * slot, codes, 2);
  std::memcpy(unit + sizeof(Vec) + 2 * slot, codes + 2, 2);
}

INLINE Vec widen_e4m3(const uint8_t* unit, int input, int half) {
  const Shorts codes = load_shorts(unit + input / 2 * sizeof(Vec));
  const __m512i all = (__m512i)((Shorts)((SignedShorts)(input % 2 ? codes : codes << 8) >> 1) & kE4M3InFloat16);
  const __m256i chosen = half ? _mm512_maskz_extracti64x4_epi64(15, all, 1) : _mm512_maskz_extracti64x4_epi64(15, all, 0);
  return _mm512_maskz_cvtph_ps(0xffff, chosen);
}
#else
// Straight to float32, since AVX2 converts float16 more slowly than memory delivers the codes. A row has
// 32 bits. A subnormal code gives a subnormal float, which costs time on Intel's processors, but is rare.
constexpr float kE4M3Widened = 0x1p-120f;

INLINE void pack_e4m3(const uint8_t* codes, int slot, uint8_t* unit) {
  const uint8_t word[] = {codes[0], codes[2], codes[1], codes[3]};
  std::memcpy(unit + 4 * slot, word, 4);
}

INLINE Vec widen_e4m3(const uint8_t* unit, int input, int half) {
  const Shorts codes = load_shorts(unit + half * sizeof(Vec));
  const Bits upper_bytes = (Bits)((SignedShorts)codes >> 4);
#if defined(__AVX2__)
  const Bits lower_bytes = (Bits)_mm256_maddubs_epi16(_mm256_set1_epi16(16), (__m256i)codes);
#else
  const Bits lower_bytes = (Bits)((SignedShorts)(codes << 8) >> 4);
#endif
  const Bits pair = input < 2 ? lower_bytes : upper_bytes;
  return (Vec)((input % 2 ? pair : pair << 16) & 0x87f00000);
}
#endif

// A product of a widened code and a scaled input is the true product times this.
constexpr float kE4M3Product = 0x1p-24f;

// An input below 2^-60 becomes zero, so that no product or sum is subnormal, and vdpbf16ps agrees with FMAs.
// One of 2^32 or more becomes infinite, also where it would fit.
INLINE Vec scale_for_e4m3(Vec x) {
  const auto is_tiny = (Vec)((Bits)x & 0x7fffffff) < splat(0x1p-60f);
  const Vec largest_scale = (Vec)((Bits)x & ~(Bits)is_tiny) * 0x1p96f;
  return largest_scale * (kE4M3Product / kE4M3Widened / 0x1p96f);
}

}  // namespace kvbaton::ISA
