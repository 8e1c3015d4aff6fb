// Mamba-2's selective scan. This file finds the inputs' columns, and ../linear_attention.h computes.
#pragma once

#include "linear_attention.h"

namespace kvbaton::ISA {

inline Op lower_mamba2(const Fields& fields) {
  LinearAttention op(fields);
  const int heads = op.heads, key_dim = op.head.key_dim, values = op.head.values(), value_heads = op.head.value_heads;
  const Rows x = fields.rows("x", heads * (values + op.head.channels() + value_heads));
  // The convolution's channels follow the gates, and are in the order of their columns.
  const auto conv_input = [&](int first_channel, int size) {
    return ConvInput{{x, heads * values + first_channel, size}, first_channel, size};
  };
  op.gate = {x, 0, values};
  op.value = conv_input(0, values);
  op.key = conv_input(heads * values, key_dim);
  op.query = conv_input(heads * (values + key_dim), key_dim);
  op.dt = {x, heads * (values + op.head.channels()), value_heads};
  op.norm = fields.norm("norm", op.out.width);
  op.skip = fields.vector("skip", heads * value_heads);
  op.min_dt = fields.number("min_dt");
  op.max_dt = fields.number("max_dt");
  return lowered_linear_attention<Recurrence::kMamba2>(op);
}

}  // namespace kvbaton::ISA
