// All that differs between instruction sets: the vector width, FMA, and conversions of 8 and 16 bits.
// Every lane is rounded as IEEE 754 says, so the width never shows in a result.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "interface.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace kvbaton::ISA {

// A tile keeps two accumulators for each of its rows in registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6;
#else
constexpr int kLanes = 4, kTileRows = 6;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));  // two to a lane
typedef int16_t SignedShorts __attribute__((vector_size(4 * kLanes)));

// An FP8 number's bits make a float16 if a zero is put after its sign. That float16 is smaller by
// kE4M3Scale, and it is what `widen` and `load` return. They take NaN for a number, which `narrow` never gives.
struct E4M3 { uint8_t bits; };
constexpr E4M3 kE4M3Nan{0x7f};
constexpr float kE4M3Scale = 256;
constexpr uint16_t kE4M3InFloat16 = 0xbf80;

struct F16 { uint16_t bits; };
struct BF16 { uint16_t bits; };
struct Pair { BF16 of[2]; };  // two consecutive inputs
struct EmulatedPair : Pair {};

INLINE float widen(float x) { return x; }
INLINE float widen(int8_t x) { return x; }
INLINE float widen(BF16 x) { return std::bit_cast<float>(uint32_t{x.bits} << 16); }
INLINE float widen(F16 x) {
  const uint32_t sign = uint32_t{x.bits & 0x8000u} << 16, rest = uint32_t{x.bits & 0x7fffu} << 13;
  if (rest >= 0x0f800000) return std::bit_cast<float>(sign | rest | 0x7f800000);
  return std::bit_cast<float>(sign | rest) * 0x1p112f;
}
INLINE float widen(E4M3 x) { return widen(F16{uint16_t(int8_t(x.bits) << 7 & kE4M3InFloat16)}); }

// Narrowing rounds to nearest, ties to even. float16 and FP8 saturate: an infinite key would give NaN.
INLINE void narrow(float x, float& to) { to = x; }
INLINE void narrow(float x, BF16& to) {
  const auto bits = std::bit_cast<uint32_t>(x);
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE void narrow(float x, F16& to) {
  x = std::clamp(x, -65504.0f, 65504.0f);
#if defined(__AVX2__)
  to.bits = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
  const uint32_t bits = std::bit_cast<uint32_t>(x) & 0x7fffffff;
  const uint32_t normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // In [0.5, 1) a float's last bit is worth 2^-24, as a subnormal float16's is.
  const uint32_t subnormal = std::bit_cast<uint32_t>(std::fabs(x) + 0.5f) & 0x7ff;
  to.bits = x != x ? 0x7e00 : (std::signbit(x) << 15) | (bits < 113u << 23 ? subnormal : normal);
#endif
}
INLINE void narrow(float x, E4M3& to) {
  const float magnitude = std::min(448.0f, std::fabs(x));
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  const uint32_t normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  // From 2^14 on a float's last bit is worth 2^-9, as a subnormal FP8 number's is.
  const uint32_t subnormal = std::bit_cast<uint32_t>(magnitude + 0x1p14f) & 15;
  to.bits = (std::bit_cast<uint32_t>(x) >> 24 & 0x80) | (bits < 121u << 23 ? subnormal : normal);
}

INLINE Vec load(const float* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

#if defined(__AVX512F__)
INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool any_equal(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
INLINE __m256i load_halves(const void* from) { return _mm256_loadu_si256((const __m256i*)from); }
INLINE Vec load(const F16* from) { return _mm512_maskz_cvtph_ps(0xffff, load_halves(from)); }
INLINE Vec load(const BF16* from) {
  return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, load_halves(from)) << 16);
}
INLINE Vec load(const int8_t* from) {
  const __m512i integers = _mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128((const __m128i*)from));
  return _mm512_maskz_cvtepi32_ps(0xffff, integers);
}
INLINE Vec load(const E4M3* from) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from)), 7);
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_and_si256(shifted, _mm256_set1_epi16(kE4M3InFloat16)));
}
#elif defined(__AVX2__)
INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE bool any_equal(Vec a, Vec b) { return _mm256_movemask_ps((Vec)(a == b)); }
INLINE __m128i load_halves(const void* from) { return _mm_loadu_si128((const __m128i*)from); }
INLINE Vec load(const F16* from) { return _mm256_cvtph_ps(load_halves(from)); }
INLINE Vec load(const BF16* from) { return (Vec)((Bits)_mm256_cvtepu16_epi32(load_halves(from)) << 16); }
INLINE Vec load(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}
INLINE Vec load(const E4M3* from) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from)), 7);
  return _mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(kE4M3InFloat16)));
}
#else
INLINE Vec splat(float x) { return Vec{x, x, x, x}; }
INLINE Vec fma(Vec a, Vec b, Vec c) {
  return Vec{std::fma(a[0], b[0], c[0]), std::fma(a[1], b[1], c[1]), std::fma(a[2], b[2], c[2]),
             std::fma(a[3], b[3], c[3])};
}
INLINE bool any_equal(Vec a, Vec b) { return a[0] == b[0] || a[1] == b[1] || a[2] == b[2] || a[3] == b[3]; }
template <class T>
INLINE Vec load(const T* from) {
  return Vec{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
}
#endif

// An FMA that stays in its sum's register and in program order. A tile has no register to spare, and
// left to itself GCC reorders the FMAs and keeps some of the sums in memory.
INLINE Vec tile_fma(Vec a, Vec b, Vec sum) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return fma(a, b, sum);
#endif
}

// Makes the compiler read anew through this pointer, where it has no registers to keep what it read.
template <class T>
INLINE void load_again(T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// Tails go through the same vector code as bodies, with the missing lanes filled in.
INLINE Vec load_some(const float* from, int count, float missing) {
  if (count >= kLanes) return load(from);
  Vec v = splat(missing);
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}
INLINE void store_some(float* to, int count, Vec v) {
  if (count >= kLanes) return store(to, v);
  for (int i = 0; i < count; ++i) to[i] = v[i];
}

constexpr int kLineBytes = 64;
INLINE void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }  // into the L2 cache

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Calls body with a value of the element type that `dtype` names.
template <class Body>
INLINE void with_dtype(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kBFloat16) body(BF16{});
  else if (dtype == Dtype::kFloat16) body(F16{});
  else body(float{});
}

template <class Body>
INLINE void with_cache_dtype(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kE4M3) body(E4M3{});
  else with_dtype(dtype, body);
}

template <class Body>
INLINE void with_weight_dtype(Dtype dtype, const Body& body) {
#if defined(__AVX512F__)
  if (dtype == Dtype::kPairs) return body(Pair{});
#endif
  if (dtype == Dtype::kEmulatedPairs) body(EmulatedPair{});
  else if (dtype == Dtype::kInt8) body(int8_t{});
  else with_dtype(dtype, body);
}

// Calls body with `count`, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
INLINE void with_count(int count, const Body& body) {
  if (count == Most) body(std::integral_constant<int, Most>{});
  else if constexpr (Most > 1) with_count<Most - 1>(count, body);
}

// Splits `total` items into the fewest parts of at most `most`, as equal as they can be.
struct Parts {
  Parts(int total, int most) : total(total), count(ceil_div(total, most)) {}
  int first(int part) const { return int64_t{total} * part / count; }
  int size(int part) const { return first(part + 1) - first(part); }
  int total, count;
};

}  // namespace kvbaton::ISA
