// How a quantised matrix is packed. An expert has its panels, and then its input order if it has one.
// A panel has its rows' scales, and then for each group the scales, any zero points, and the codes.
#pragma once

#include <numeric>

#include "codes.h"

namespace kvbaton::ISA {

// The products of a block of inputs are summed, and the sum is then scaled. A block lies within one group.
// This many products of 16-bit activations with 8-bit codes cannot overflow 32 bits.
constexpr int kMaxBlockInputs = 128;

struct QuantizedLayout {
  explicit QuantizedLayout(const Matrix& m)
      : format(*m.format), data(static_cast<uint8_t*>(m.data)), inputs(round_up(m.inputs, kStride)),
        group_inputs(format.group_size ? format.group_size : round_up(inputs, kMaxBlockInputs)),
        block_inputs(std::gcd(group_inputs, kMaxBlockInputs)), groups(ceil_div(inputs, group_inputs)),
        scales_bytes(kPanel * dtype_bytes(format.scale_dtype)),
        header_bytes(scales_bytes + (format.has_zero_points ? kPanel : 0)),
        panel_bytes(kRowScalesBytes + size_t(groups) * header_bytes + code_bytes(inputs)),
        panels_bytes(panel_count(m) * panel_bytes) {}

  static constexpr int kRowScalesBytes = kPanel * sizeof(float);

  size_t code_bytes(int count) const { return size_t(count) * kPanel * code_bits(format.encoding) / 8; }
  size_t expert_bytes() const { return panels_bytes + (format.is_reordered ? inputs * sizeof(int32_t) : 0); }
  int blocks() const { return ceil_div(inputs, block_inputs); }

  uint8_t* panel(int index) const { return data + index * panel_bytes; }
  float* row_scales(int index) const { return reinterpret_cast<float*>(panel(index)); }
  int32_t* input_order() const { return format.is_reordered ? reinterpret_cast<int32_t*>(data + panels_bytes) : nullptr; }

  Format format;
  uint8_t* data;
  int inputs;  // with their padding
  int group_inputs, block_inputs, groups;
  int scales_bytes, header_bytes;  // of one group in one panel; a header is its scales and zero points
  size_t panel_bytes, panels_bytes;
};

// Walks through a panel, block by block.
class BlockCursor {
 public:
  BlockCursor(const QuantizedLayout& layout, int panel)
      : layout_(layout), end_(layout.panel(panel) + QuantizedLayout::kRowScalesBytes) {}

  // Moves to the next block, or at first to the first one. Returns false if there is none.
  INLINE bool advance() {
    first_input += inputs;
    if (first_input == layout_.inputs) return false;
    if (first_input == group_end_) {
      header = end_;
      end_ += layout_.header_bytes;
      group_end_ += layout_.group_inputs;
    }
    inputs = std::min(layout_.block_inputs, layout_.inputs - first_input);
    codes = end_;
    end_ += layout_.code_bytes(inputs);
    return true;
  }

  const uint8_t* end() const { return end_; }

  uint8_t *header = nullptr, *codes = nullptr;
  int first_input = 0, inputs = 0;

 private:
  const QuantizedLayout& layout_;
  uint8_t* end_;  // of this block
  int group_end_ = 0;
};

// Loads the scales of `Panels` headers that lie `apart` bytes from one another.
template <int Panels>
INLINE void load_scales(Dtype dtype, const uint8_t* header, size_t apart, Vec* scales) {
  const auto each = [&]<class T>(T, const auto& widened) {
    UNROLL for (int v = 0; v < 2 * Panels; ++v) {
      scales[v] = widened(reinterpret_cast<const T*>(header + v / 2 * apart) + v % 2 * kLanes);
    }
  };
  const auto plain = [](const auto* from) { return load(from); };
  if (dtype == Dtype::kBFloat16) each(BF16{}, plain);
  else if (dtype == Dtype::kFloat16) each(F16{}, plain);
  else if (dtype == Dtype::kFloat32) each(float{}, plain);
  else if (dtype == Dtype::kE4M3) each(E4M3{}, [](const E4M3* from) { return load(from) * kE4M3Scale; });
  else each(uint8_t{}, [](const uint8_t* exponents) { return (Vec)(load_bytes(exponents) << 23); });
}

template <Encoding E>
void fill_quantized_row(const Matrix& expert, int own_row, const QuantizedRows& rows, size_t row) {
  const QuantizedLayout layout(expert);
  const RowPlace place(expert, own_row);
  const int scale_bytes = dtype_bytes(layout.format.scale_dtype);
  layout.row_scales(place.panel)[place.slot()] = rows.row_scales[row] * value_scale(E);
  for (BlockCursor block(layout, place.panel); block.advance();) {
    const size_t group = row * layout.groups + block.first_input / layout.group_inputs;
    std::memcpy(block.header + place.slot() * scale_bytes, rows.scales + group * scale_bytes, scale_bytes);
    if (rows.zero_points) block.header[layout.scales_bytes + place.slot()] = rows.zero_points[group];

    uint8_t padded[kMaxBlockInputs] = {};
    const int count = std::min(block.inputs, expert.inputs - block.first_input);
    std::memcpy(padded, rows.codes + row * expert.inputs + block.first_input, count);
    for (int unit = 0; unit < block.inputs / kUnitInputs<E>; ++unit) {
      pack_unit<E>(padded + unit * kUnitInputs<E>, place.slot(), block.codes + unit * kUnitBytes);
    }
  }
}

}  // namespace kvbaton::ISA
