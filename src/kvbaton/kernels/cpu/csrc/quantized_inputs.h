// The activations that a quantised matrix multiplies, in one of three forms.
// - IntegerPair: each block of a row is scaled to 16-bit integers. Their products and sums are exact.
// - Pair: bfloat16, for vdpbf16ps.
// - float: float32, which is rounded to bfloat16 first if the matrix's pairs are emulated.
// A tile of them is [stride][row][kStrideWords]. For integers, [block][row] of BlockScale follow.
#pragma once

#include "operands.h"
#include "pairs.h"
#include "quantized_matrix.h"

namespace kvbaton::ISA {

struct IntegerPair { int16_t of[2]; };

struct BlockScale {
  float scale;
  uint32_t sum;  // of the block's integers. A zero point times this is what the zero point takes off
};

// The 32-bit words that one row has for kStride inputs.
template <class T>
constexpr int kStrideWords = std::is_same_v<T, float> ? kStride : kStride / 2;

// Calls body with a value of the form that a quantised matrix's `dtype` names.
template <class Body>
INLINE void with_input_form(Dtype dtype, const Body& body) {
#if defined(__AVX512F__)
  if (dtype == Dtype::kPairs) return body(Pair{});
#endif
  if (dtype == Dtype::kInt16) body(IntegerPair{});
  else body(float{});
}

inline int quantized_row_words(const Matrix& m) {
  const QuantizedLayout layout(m);
  if (m.dtype == Dtype::kInt16) return layout.inputs / 2 + 2 * layout.blocks();
  return m.dtype == Dtype::kPairs ? layout.inputs / 2 : layout.inputs;
}

template <class Word>
INLINE auto* block_scales(const QuantizedLayout& layout, Word* tile, int tile_rows) {
  using Scale = std::conditional_t<std::is_const_v<Word>, const BlockScale, BlockScale>;
  return reinterpret_cast<Scale*>(tile + layout.inputs / 2 * tile_rows);
}

// Replaces a block's values with integers, of which the largest is 32,767 either way.
// The scale is not finite if a value is not, so that the fault stays visible.
INLINE BlockScale to_integers(Vec* values, int count) {
  Bits largest = (Bits)splat(1e-30f);  // as integers, magnitudes keep their order, and NaN is the largest
  for (int i = 0; i < count; ++i) {
    const Bits magnitude = (Bits)values[i] & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  const auto larger = [](Bits a, Bits b) { return a > b ? a : b; };
  const float most = std::bit_cast<float>(reduce_lanes(largest, larger));

  const Vec factor = splat(32767 / most), integers = splat(0x1.8p23f);  // adding that leaves no fraction
  Bits sums = {};
  for (int i = 0; i < count; ++i) {
    const Bits rounded = (Bits)fma(values[i], factor, integers) - (Bits)integers;
    sums += rounded;
    values[i] = (Vec)rounded;
  }
  return {most / 32767, reduce_lanes(sums, [](Bits a, Bits b) { return a + b; })};
}

// Copies a row of x into row `tile_row` of a tile.
template <class T>
void pack_quantized_row(const Operands& op, const float* x, float* tile, int tile_row, int tile_rows) {
  const QuantizedLayout layout(op.matrix);
  const InputRow row(op, x);
  const int32_t* order = layout.input_order();
  for (int block = 0; block < layout.blocks(); ++block) {
    const int first = block * layout.block_inputs;
    const int count = std::min(layout.block_inputs, layout.inputs - first) / kLanes;
    Vec values[kMaxBlockInputs / kLanes];
    for (int i = 0; i < count; ++i) {
      values[i] = order ? row.gather(order, first + i * kLanes) : row.at(first + i * kLanes);
      if (op.matrix.has_pairs()) values[i] = round_to_bfloat16(values[i]);
      if (layout.format.encoding == Encoding::kE4M3) values[i] = scale_for_e4m3(values[i]);
    }
    if constexpr (std::is_same_v<T, IntegerPair>) {
      block_scales(layout, tile, tile_rows)[block * tile_rows + tile_row] = to_integers(values, count);
    }
    for (int i = 0; i < count; ++i) {
      const unsigned k = first + i * kLanes;
      float* stride = tile + (k / kStride * tile_rows + tile_row) * kStrideWords<T>;
      if constexpr (std::is_same_v<T, float>) store(stride + k % kStride, values[i]);
      else if constexpr (std::is_same_v<T, Pair>) store_low_halves(stride + k % kStride / 2, (Bits)values[i] >> 16);
      else store_low_halves(stride + k % kStride / 2, (Bits)values[i]);
    }
  }
}

}  // namespace kvbaton::ISA
