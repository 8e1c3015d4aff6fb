// Multiplies by a quantised matrix. For each block of inputs, in order, an output gains the block's
// sum of products times its scale. A sum of floats is one chain of FMAs, with the odd input of each
// pair first, as in pairs.h. There are two kernels, which give the same bits:
// - Few rows are bound by memory, so they widen each code in a register, as it arrives.
// - Many rows share the work of widening, through a stage in the L1 cache.
#pragma once

#include "quantized_inputs.h"

namespace kvbaton::ISA {

constexpr int kStageInputs = 256;
constexpr int kStagedRows = 144;  // the most rows that share a stage
// A stage's floats are larger by this, so that none is subnormal. Each block's sum is divided by it again.
constexpr float kStageGain = 8;

// Whether an encoding has a kernel for few rows with this form of activations.
template <Encoding E, class T>
constexpr bool kHasDirectKernel = (E == Encoding::kE4M3) != std::is_same_v<T, IntegerPair>;

inline bool has_direct_kernel(const Matrix& m) { return m.dtype == Dtype::kInt16 || m.format->encoding == Encoding::kE4M3; }

// A Vec holds only the bits of pairs, and of sums of integers.
template <class T>
INLINE Vec add_product(Vec x, Vec weights, Vec sum) {
  if constexpr (std::is_same_v<T, IntegerPair>) return add_integer_products(x, weights, sum);
  else if constexpr (std::is_same_v<T, Pair>) return fma_pairs(x, weights, sum);
  else return tile_fma(x, weights, sum);
}

template <class T>
INLINE Vec add_block(Vec sum, Vec scales, const BlockScale* x_scale, Vec total) {
  if constexpr (std::is_same_v<T, IntegerPair>) return fma(to_floats((Ints)sum), scales * x_scale->scale, total);
  else return fma(sum, scales, total);
}

inline void write_scaled(const Operands& op, const QuantizedLayout& layout, int row, int panel, const Vec* totals) {
  const float* scales = layout.row_scales(panel);
  write_outputs(op, row, panel, totals[0] * load(scales), totals[1] * load(scales + kLanes));
}

// Adds the products of one unit in each panel. `x` points at the unit's inputs in the first row.
template <Encoding E, class T, int Rows, int Width>
INLINE void accumulate_unit(const float* x, const uint8_t* unit, size_t apart, Vec (&sums)[Rows][Width]) {
  const auto add = [&](int word, int v, Vec weights) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      sums[r][v] = add_product<T>(splat(x[r * kStrideWords<T> + word]), weights, sums[r][v]);
    }
  };
  UNROLL for (int p = 0; p < Width / 2; ++p) prefetch_stream(unit + p * apart, kUnitBytes);
  if constexpr (std::is_same_v<T, Pair>) {
    UNROLL for (int pair = 0; pair < kUnitInputs<E> / 2; ++pair) {
      load_again(unit);
      UNROLL for (int v = 0; v < Width; ++v) add(pair, v, widen_e4m3_pairs<1>(unit + v / 2 * apart, pair, v % 2));
    }
  } else if constexpr (E == Encoding::kE4M3) {
    UNROLL for (int even = 0; even < kUnitInputs<E>; even += 2) {
      load_again(unit);
      UNROLL for (int v = 0; v < Width; ++v) {
        const Vec first = widen_e4m3(unit + v / 2 * apart, even + 1, v % 2);
        const Vec second = widen_e4m3(unit + v / 2 * apart, even, v % 2);
        add(even + 1, v, first);
        add(even, v, second);
      }
    }
  } else {
    UNROLL for (int v = 0; v < Width; ++v) {
      if constexpr (Rows > 1) load_again(x);
      const Shorts codes = load_shorts(unit + v / 2 * apart + v % 2 * sizeof(Vec));
      UNROLL for (int pair = 0; pair < kUnitInputs<E> / 2; ++pair) add(pair, v, (Vec)integer_pair<E>(codes, pair));
    }
  }
}

// Multiplies all rows of one small tile by `panel`, and by those that follow it `spacing` apart.
template <Encoding E, class T, int Rows, int Panels>
__attribute__((noinline)) void multiply_directly(const Operands& op, const float* x, int panel, int spacing) {
  constexpr int kUnits = kStride / kUnitInputs<E>;  // in a stride
  const QuantizedLayout layout(op.matrix);
  const size_t apart = spacing * layout.panel_bytes;
  const BlockScale* x_scales = block_scales(layout, x, Rows);
  Vec totals[Rows][2 * Panels] = {};
  for (BlockCursor block(layout, panel); block.advance(); x_scales += Rows) {
    Vec sums[Rows][2 * Panels] = {};
    UNROLL for (int p = 0; p < Panels; ++p) prefetch_stream(block.header + p * apart, 1);
    const uint8_t* unit = block.codes;
    for (int k = 0; k < block.inputs; k += kStride, x += Rows * kStrideWords<T>) {
      _Pragma("GCC unroll 1") for (int u = 0; u < kUnits; ++u, unit += kUnitBytes) {
        accumulate_unit<E, T>(x + u * kStrideWords<T> / kUnits, unit, apart, sums);
      }
    }
    if constexpr (std::is_same_v<T, IntegerPair>) {
      const auto subtract = [&](const auto& zero_points) {
        UNROLL for (int v = 0; v < 2 * Panels; ++v) {
          UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = (Vec)((Bits)sums[r][v] - zero_points(v) * x_scales[r].sum);
        }
      };
      const uint8_t* stored = block.header + layout.scales_bytes;
      if (layout.format.has_zero_points) subtract([&](int v) { return load_bytes(stored + v / 2 * apart + v % 2 * kLanes); });
      else subtract([](int) { return uint32_t{default_zero_point(E)}; });
    }
    Vec scales[2 * Panels];
    load_scales<Panels>(layout.format.scale_dtype, block.header, apart, scales);
    UNROLL for (int v = 0; v < 2 * Panels; ++v) {
      UNROLL for (int r = 0; r < Rows; ++r) totals[r][v] = add_block<T>(sums[r][v], scales[v], x_scales + r, totals[r][v]);
    }
  }
  _Pragma("GCC unroll 1") for (int i = 0; i < Rows * Panels; ++i) {
    const int r = i / Panels, p = i % Panels;
    write_scaled(op, layout, r, panel + p * spacing, totals[r] + 2 * p);
  }
}

// Some consecutive blocks of one panel, widened to the form of the activations, less their zero points.
template <class T>
struct Stage {
  static constexpr int kInputsPerWord = kStride / kStrideWords<T>;

  // Takes the next blocks, and returns false if there are none.
  template <Encoding E>
  __attribute__((noinline)) bool widen(const QuantizedLayout& layout, BlockCursor& block) {
    first_input += inputs;
    inputs = std::min(kStageInputs, layout.inputs - first_input);
    for (int k = 0, index = 0; k < inputs; k += block.inputs, ++index) {
      block.advance();
      load_scales<1>(layout.format.scale_dtype, block.header, 0, scales[index]);
      Shorts zero_points[2] = {};
      if constexpr (E != Encoding::kE4M3) {
        UNROLL for (int half = 0; half < 2; ++half) {
          Bits each = Bits{} + default_zero_point(E);
          if (layout.format.has_zero_points) each = load_bytes(block.header + layout.scales_bytes + half * kLanes);
          zero_points[half] = (Shorts)(each | each << 16);
        }
      }
      const uint8_t* unit = block.codes;
      for (int at = k, end = k + block.inputs; at < end; at += kUnitInputs<E>, unit += kUnitBytes) {
        widen_unit<E>(unit, zero_points, weights + at / kInputsPerWord);
      }
    }
    return inputs > 0;
  }

  template <Encoding E>
  static INLINE void widen_unit(const uint8_t* unit, const Shorts* zero_points, Vec (*to)[2]) {
    const auto keep = [&](int pair, int half, Vec even, Vec odd) {
      if constexpr (std::is_same_v<T, Pair>) {
        to[pair][half] = (Vec)((Bits)even >> 16 | (Bits)odd);
      } else {
        to[2 * pair][half] = even;
        to[2 * pair + 1][half] = odd;
      }
    };
    if constexpr (E == Encoding::kE4M3 && std::is_same_v<T, Pair>) {
      UNROLL for (int i = 0; i < 4; ++i) to[i / 2][i % 2] = widen_e4m3_pairs<int(kStageGain)>(unit, i / 2, i % 2);
    } else if constexpr (E == Encoding::kE4M3) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const auto widened = [&](int input) { return widen_e4m3(unit, input, half) * kStageGain; };
        const Vec inputs[] = {widened(0), widened(1), widened(2), widened(3)};
        keep(0, half, inputs[0], inputs[1]);
        keep(1, half, inputs[2], inputs[3]);
      }
    } else {
      const auto upper_as_float = [](Bits pairs) { return to_floats((Ints)pairs >> 16) * kStageGain; };
      UNROLL for (int half = 0; half < 2; ++half) {
        const Shorts codes = load_shorts(unit + half * sizeof(Vec));
        UNROLL for (int pair = 0; pair < kUnitInputs<E> / 2; ++pair) {
          const Bits both = (Bits)(integer_pair<E>(codes, pair) - zero_points[half]);
          if constexpr (std::is_same_v<T, IntegerPair>) to[pair][half] = (Vec)both;
          else keep(pair, half, upper_as_float(both << 16), upper_as_float(both));
        }
      }
    }
  }

  Vec weights[kStageInputs / kInputsPerWord][2];
  Vec scales[kStageInputs / kStride][2];  // by block
  int first_input = 0, inputs = 0;
};

template <class T, int Rows>
__attribute__((noinline)) void multiply_stage(const QuantizedLayout& layout, const Stage<T>& stage, const float* tile,
                                              Vec (*totals)[2], Prefetch ahead) {
  const float* x = tile + stage.first_input / kStride * Rows * kStrideWords<T>;
  const BlockScale* x_scales = block_scales(layout, tile, Rows) + stage.first_input / layout.block_inputs * Rows;
  const Vec(*weights)[2] = stage.weights;
  const Vec(*scales)[2] = stage.scales;
  for (int left = stage.inputs; left > 0; left -= layout.block_inputs, x_scales += Rows, ++scales) {
    Vec sums[Rows][2] = {};
    const auto* end = weights + std::min(left, layout.block_inputs) / Stage<T>::kInputsPerWord;
    for (; weights < end; weights += kStrideWords<T>, x += Rows * kStrideWords<T>) {
      ahead.fetch();
      UNROLL for (int i = 0; i < kStrideWords<T>; ++i) {
        const int word = std::is_same_v<T, float> ? i ^ 1 : i;
        load_again(x);
        load_again(weights);
        const Vec low = weights[word][0], high = weights[word][1];
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Vec value = splat(x[r * kStrideWords<T> + word]);
          sums[r][0] = add_product<T>(value, low, sums[r][0]);
          sums[r][1] = add_product<T>(value, high, sums[r][1]);
        }
      }
    }
    load_again(totals);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int half = 0; half < 2; ++half) {
        if constexpr (!std::is_same_v<T, IntegerPair>) sums[r][half] *= 1 / kStageGain;
        totals[r][half] = add_block<T>(sums[r][half], (*scales)[half], x_scales + r, totals[r][half]);
      }
    }
  }
}

// Multiplies `count` tiles, which have at most kStagedRows rows, by one panel.
template <class T>
void multiply_in_stages(const Operands& op, const float* packed, int row_words, const Parts& tiles, int first_tile,
                        int count, int panel) {
  const QuantizedLayout layout(op.matrix);
  int first_rows[kStagedRows + 1];
  for (int i = 0; i <= count; ++i) first_rows[i] = tiles.first(first_tile + i);
  const int first_row = first_rows[0], rows = first_rows[count] - first_row;
  Vec totals[kStagedRows][2];
  std::memset(totals, 0, rows * sizeof *totals);

  Stage<T> stage;
  BlockCursor block(layout, panel);
  const auto widen_next = [&] {
    bool found = false;
    with_encoding(layout.format.encoding, [&](auto e) { found = stage.template widen<e>(layout, block); });
    return found;
  };
  // The tiles share the fetching of the next stage's codes, so that memory is never idle.
  const int lines = ceil_div(layout.panel_bytes / kLineBytes, layout.inputs / kStride * count);
  while (widen_next()) {
    Prefetch ahead{reinterpret_cast<const char*>(block.end()), lines};
    for (int i = 0; i < count; ++i, ahead.from += stage.inputs / kStride * lines * kLineBytes) {
      const int row = first_rows[i];
      with_count<kTileRows>(first_rows[i + 1] - row, [&](auto size) {
        multiply_stage<T, size>(layout, stage, packed + size_t(row) * row_words, totals + (row - first_row), ahead);
      });
    }
  }
  for (int r = 0; r < rows; ++r) write_scaled(op, layout, first_row + r, panel, totals[r]);
}

}  // namespace kvbaton::ISA
