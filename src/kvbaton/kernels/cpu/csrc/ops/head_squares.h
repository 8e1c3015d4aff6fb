// Each head's sum of squares, for an RMS norm over the heads of all ranks.
#pragma once

#include "fields.h"
#include "functions.h"

namespace kvbaton::ISA {

inline Op lower_head_squares(const Fields& fields) {
  const Rows qkv = fields.rows("qkv");
  const Rows out = fields.rows("out");
  const int head_dim = fields.integer("head_dim");
  const int heads = out.width / 2;
  const int kv_heads = head_dim > 0 ? (qkv.width / head_dim - heads) / 2 : 0;
  fields.require(kv_heads > 0 && heads % kv_heads == 0 && qkv.width == (heads + 2 * kv_heads) * head_dim &&
                     out.width == 2 * heads,
                 "out does not have two columns for each query head of qkv");

  const auto accepts = [=](const Batch& batch) { return qkv.hold(batch.rows()) && out.hold(batch.rows()); };
  const auto run = [=](Context& context, const Batch& batch) {
    context.threads.run(batch.rows(), [&](size_t row, int) {
      const auto squares = [&](int head) { return sum_of_squares(qkv.data + row * qkv.width + head * head_dim, head_dim); };
      float* to = out.data + row * out.width;
      for (int head = 0; head < heads; ++head) {
        to[2 * head] = squares(head);
        to[2 * head + 1] = squares(heads + head / (heads / kv_heads));
      }
    });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
