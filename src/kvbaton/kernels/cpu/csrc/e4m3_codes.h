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

// Returns inputs 2 * pair and 2 * pair + 1 as bfloat16 pairs: what widen_e4m3 gives, times Gain.
// A normal code needs only another exponent bias. What a subnormal one needs instead is in a table.
template <int Gain>
INLINE Vec widen_e4m3_pairs(const uint8_t* unit, int pair, int half) {
  constexpr auto as_bfloat16 = [](float x) { return uint16_t(std::bit_cast<uint32_t>(x * kE4M3Widened * Gain) >> 16); };
  constexpr uint16_t kBias = as_bfloat16(0x1p-7f);
  constexpr auto entry = [=](int code) { return uint16_t(as_bfloat16(code * 0x1p-9f) - (code << 4)); };
  constexpr Shorts kOfSubnormals = {entry(0), entry(1), entry(2), entry(3), entry(4), entry(5), entry(6), entry(7)};

  const auto* bytes = reinterpret_cast<const __m256i*>(unit + pair * sizeof(Vec)) + half;
  const __m512i codes = _mm512_maskz_cvtepi8_epi16(-1, _mm256_loadu_si256(bytes));
  const __mmask32 is_subnormal = _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(0x78));
  const __m512i added = _mm512_mask_permutexvar_epi16(_mm512_set1_epi16(kBias), is_subnormal, codes, (__m512i)kOfSubnormals);
  return (Vec)(((Shorts)codes << 4 & 0x87f0) + (Shorts)added);
}
#else
template <int Gain>
Vec widen_e4m3_pairs(const uint8_t* unit, int pair, int half);  // only named, by templates that are never used here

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
