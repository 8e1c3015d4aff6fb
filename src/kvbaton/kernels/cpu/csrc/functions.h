// Reductions and elementary functions with one result everywhere. libm's differ between versions
// and processors, so none of them is used.
#pragma once

#include <limits>

#include "vec.h"

namespace kvbaton::ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Sums term(i), the vector that starts at element i, over [0, count). Element i always goes to
// partial sum i % 16, whatever the vector width. Lanes past `count` must be zero.
template <class Term>
INLINE float sum_of(int count, const Term& term) {
  constexpr int kVectors = 16 / kLanes;
  Vec sums[kVectors] = {};
  for (int i = 0; i < count; i += 16) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      if (i + v * kLanes < count) sums[v] += term(i + v * kLanes);
    }
  }
  float partial[16];
  std::memcpy(partial, sums, sizeof partial);
  for (int half = 8; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) partial[i] += partial[i + half];
  }
  return partial[0];
}

INLINE float sum_of_squares(const float* x, int count) {
  return sum_of(count, [&](int i) {
    const Vec v = load_some(x + i, count - i, 0);
    return v * v;
  });
}

// What brings the root mean square of `count` values to one.
INLINE float rms_scale(float squares, int count, float epsilon) { return 1.0f / std::sqrt(squares / count + epsilon); }
INLINE float rms_scale(const float* x, int count, float epsilon) {
  return rms_scale(sum_of_squares(x, count), count, epsilon);
}

// Passes over NaN.
inline float max_of(const float* x, int count) {
  constexpr int kChains = 4;  // or each comparison would wait for the one before
  const auto larger = [](Vec v, Vec most) { return v > most ? v : most; };
  Vec chains[kChains];
  std::fill_n(chains, kChains, splat(-kInfinity));
  int i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    UNROLL for (int c = 0; c < kChains; ++c) chains[c] = larger(load(x + i + c * kLanes), chains[c]);
  }
  Vec most = larger(larger(chains[0], chains[1]), larger(chains[2], chains[3]));
  for (; i < count; i += kLanes) most = larger(load_some(x + i, count - i, -kInfinity), most);
  float result = most[0];
  for (int lane = 1; lane < kLanes; ++lane) result = std::max(result, most[lane]);
  return result;
}

// e^x = 2^n e^r with |r| <= ln(2)/2, and e^r by its series. Zero below -80, which keeps
// subnormal numbers and their slow paths out of what follows.
// It is right up to 88, so a caller that has subtracted the largest value needs no other bound.
INLINE Vec exp_up_to_88(Vec x) {
  const Vec low = splat(-80.0f), integers = splat(0x1.8p23f);
  const auto vanishes = x < low;
  x = low > x ? low : x;
  const Vec shifted = fma(x, splat(0x1.715476p0f), integers), n = shifted - integers;
  const Vec r = fma(n, splat(0x1.05c61p-29f), fma(n, splat(-0x1.62e43p-1f), x));
  Vec series = splat(1.0f / 5040);
  UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  const Vec result = series * (Vec)(((Bits)shifted + 127) << 23);
  return (Vec)((Bits)result & ~(Bits)vanishes);
}

INLINE Vec exp(Vec x) {
  const Vec high = splat(88.0f);
  return exp_up_to_88(high < x ? high : x);
}

INLINE Vec sigmoid(Vec x) { return splat(1.0f) / (splat(1.0f) + exp(-x)); }
INLINE Vec silu(Vec x) { return x / (splat(1.0f) + exp(-x)); }

// ln(1 + e^x) = max(x, 0) + 2 atanh(e / (2 + e)), where e is e^-|x|.
INLINE Vec softplus(Vec x) {
  const Vec e = exp_up_to_88(x > 0 ? -x : x), z = e / (2.0f + e);
  Vec series = splat(1.0f / 15);
  UNROLL for (int k = 13; k > 0; k -= 2) series = fma(series * z, z, splat(1.0f / k));
  return fma(z + z, series, x > 0 ? x : splat(0));
}

// For x > 0: ln(m 2^e) = e ln(2) + 2 atanh((m - 1) / (m + 1)).
inline double log(double x) {
  int exponent;
  const double m = std::frexp(x, &exponent), z = (m - 1) / (m + 1);
  double series = 0;
  for (int k = 35; k > 0; k -= 2) series = series * z * z + 1.0 / k;
  return exponent * 0x1.62e42fefa39efp-1 + 2 * z * series;
}

// By their series, once whole quarter turns are taken off.
inline void cos_sin(double angle, float& cos, float& sin) {
  const double quarters = std::floor(angle * 0x1.45f306dc9c883p-1 + 0.5);
  const double r = angle - quarters * 0x1.921fb54442d18p0;
  double c = 1, s = 1;
  UNROLL for (int k = 14; k > 0; k -= 2) {
    c = 1 - c * r * r * (1.0 / (k * (k - 1)));
    s = 1 - s * r * r * (1.0 / (k * (k + 1)));
  }
  const double turned[] = {c, -s * r, -c, s * r};
  const auto quarter = static_cast<int64_t>(quarters);
  cos = turned[quarter & 3];
  sin = turned[(quarter + 3) & 3];
}

}  // namespace kvbaton::ISA
