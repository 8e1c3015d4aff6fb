// The gated delta rule. This file finds the inputs' columns, and ../linear_attention.h computes.
#pragma once

#include "linear_attention.h"

namespace kvbaton::ISA {

inline Op lower_gated_delta_net(const Fields& fields) {
  LinearAttention op(fields);
  const int heads = op.heads, key_dim = op.head.key_dim, values = op.head.values(), value_heads = op.head.value_heads;
  const Rows x = fields.rows("x", heads * (op.head.channels() + values));
  const Rows ba = fields.rows("ba", heads * 2 * value_heads);
  const bool interleaved = fields.flag("interleaved");
  // One state head has `size` of these columns, and `before` of the columns of earlier inputs.
  const auto columns = [&](const Rows& rows, int before, int size) {
    return interleaved ? HeadColumns{rows, before, rows.width / heads} : HeadColumns{rows, heads * before, size};
  };
  op.query = {columns(x, 0, key_dim), 0, key_dim};
  op.key = {columns(x, key_dim, key_dim), heads * key_dim, key_dim};
  op.value = {columns(x, 2 * key_dim, values), heads * 2 * key_dim, values};
  op.gate = columns(x, op.head.channels(), values);
  op.beta = columns(ba, 0, value_heads);
  op.dt = columns(ba, value_heads, value_heads);
  op.norm = fields.norm("norm", op.head.value_dim);
  return lowered_linear_attention<Recurrence::kDeltaRule>(op);
}

}  // namespace kvbaton::ISA
