// Vectors of small integers, on each instruction set. Only quantised matrices need them.
#pragma once

#include "vec.h"

namespace kvbaton::ISA {

// - load_bytes puts one byte into each lane.
// - look_up_bytes replaces each byte, which must be under 16, with that entry of a table.
// - add_integer_products takes `a` and `b` as signed shorts, and adds a lane's two products to its sum.
#if defined(__AVX512F__)
INLINE Bits load_bytes(const uint8_t* from) {
  return (Bits)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i*)from));
}
INLINE Shorts look_up_bytes(const uint8_t (&table)[16], Shorts bytes) {
  const __m512i tables = _mm512_maskz_broadcast_i32x4(0xffff, _mm_loadu_si128((const __m128i*)table));
  return (Shorts)_mm512_shuffle_epi8(tables, (__m512i)bytes);
}
#elif defined(__AVX2__)
INLINE Bits load_bytes(const uint8_t* from) { return (Bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
INLINE Shorts look_up_bytes(const uint8_t (&table)[16], Shorts bytes) {
  const __m256i tables = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return (Shorts)_mm256_shuffle_epi8(tables, (__m256i)bytes);
}
#else
INLINE Bits load_bytes(const uint8_t* from) { return Bits{from[0], from[1], from[2], from[3]}; }
INLINE Shorts look_up_bytes(const uint8_t (&table)[16], Shorts bytes) {
  for (int i = 0; i < 2 * kLanes; ++i) bytes[i] = table[bytes[i] & 15] | table[bytes[i] >> 8] << 8;
  return bytes;
}
#endif

// In assembly for the same reason as tile_fma.
INLINE Vec add_integer_products(Vec a, Vec b, Vec sum) {
#if defined(__AVX2__)
  Vec products;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  return sum;
#else
  const auto even = [](Vec pairs) { return (Ints)((Bits)pairs << 16) >> 16; };
  const auto odd = [](Vec pairs) { return (Ints)pairs >> 16; };
  return (Vec)((Bits)sum + (Bits)(even(a) * even(b)) + (Bits)(odd(a) * odd(b)));
#endif
}

INLINE Shorts load_shorts(const uint8_t* from) {
  Shorts shorts;
  std::memcpy(&shorts, from, sizeof shorts);
  return shorts;
}

INLINE Vec to_floats(Ints integers) { return __builtin_convertvector(integers, Vec); }

// Stores the lower 16 bits of each lane.
INLINE void store_low_halves(void* to, Bits lanes) {
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  const Halves halves = __builtin_convertvector(lanes, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

// Combines all lanes, in an order that depends on their number.
template <int Distance = kLanes / 2, class Combine>
INLINE uint32_t reduce_lanes(Bits lanes, const Combine& combine) {
  const auto partners = [&]<size_t... Lane>(std::index_sequence<Lane...>) { return Bits{lanes[Lane ^ Distance]...}; };
  lanes = combine(lanes, partners(std::make_index_sequence<kLanes>{}));
  if constexpr (Distance > 1) return reduce_lanes<Distance / 2>(lanes, combine);
  else return lanes[0];
}

}  // namespace kvbaton::ISA
