// Products of bfloat16 operands, with the bits of AVX-512's vdpbf16ps on every processor.
// That instruction multiplies two consecutive inputs at once. It equals two float32 FMAs, the odd
// input first, in which subnormal operands and results count as zero.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "vec.h"

namespace kvbaton::ISA {

template <class T>
constexpr bool kIsPair = std::is_base_of_v<Pair, T>;

// While it lives, this thread's arithmetic treats subnormal numbers as zero. The compiler does not
// know that, so the arithmetic must be in a function that is not inlined.
class FlushSubnormals {
 public:
  FlushSubnormals() : before_(read()) { write(before_ | kFlush); }
  ~FlushSubnormals() { write(before_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // MXCSR's FTZ and DAZ
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR's FZ
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else  // The check at start-up then refuses bfloat16 operands.
  static constexpr uint64_t kFlush = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif

  const uint64_t before_;
};

// Rounds as vcvtne2ps2bf16 does: to nearest with ties to even, and a subnormal number to zero.
INLINE Vec round_to_bfloat16(Vec x) {
  const Bits bits = (Bits)x;
  Bits rounded = bits + 0x7fff + (bits >> 16 & 1);
  rounded = (bits & 0x7f800000) == 0 ? bits & 0x80000000 : rounded;
  rounded = x != x ? bits | 0x00400000 : rounded;
  return (Vec)(rounded & 0xffff0000);
}

// Here a Vec only holds the pairs' bits.
INLINE Vec load_pairs(const Pair* from) {
  Vec pairs;
  std::memcpy(&pairs, from, sizeof pairs);
  return pairs;
}
INLINE Vec odd_of(Vec pairs) { return (Vec)((Bits)pairs & 0xffff0000); }
INLINE Vec even_of(Vec pairs) { return (Vec)((Bits)pairs << 16); }

#if defined(__AVX512F__)
// In assembly, so that the compiler uses AVX512-BF16 nowhere else.
INLINE Vec to_pairs(Vec first, Vec second) {
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
  return first;
}
INLINE Vec fma_pairs(Vec a, Vec b, Vec c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
#else
Vec to_pairs(Vec first, Vec second);  // only named, by templates that are never used here
Vec fma_pairs(Vec a, Vec b, Vec c);
#endif

}  // namespace kvbaton::ISA
