// The second half of a mixture of experts: from the slots back to each token's row.
// A row sums its slots from its best expert down, an order that no other row affects.
#pragma once

#include "routing.h"

namespace kvbaton::ISA {

inline void add_weighted_slots(const Routing& routing, int top_k, const float* results, int row, const Rows& out) {
  const int width = out.width;
  float* to = out.data + size_t(row) * width;
  for (int k = 0; k < width; k += kLanes) {
    Vec sum = {};
    for (int choice = row * top_k; choice < (row + 1) * top_k; ++choice) {
      const float* result = results + size_t(routing.slots[choice]) * width;
      sum = fma(splat(routing.weights[choice]), load_some(result + k, width - k, 0), sum);
    }
    store_some(to + k, width - k, sum + load_some(to + k, width - k, 0));
  }
}

inline Op lower_experts_down(const Fields& fields) {
  const Matrix weight = fields.matrix("weight");
  fields.require(!weight.gated, "the matrix is gated");
  const Router router = read_router(fields, weight.experts);
  const Rows x = fields.rows("x", weight.inputs);
  const Rows out = fields.rows("out", weight.outputs);

  const auto accepts = [=](const Batch& batch) {
    const size_t rows = batch.rows();
    return x.hold(rows * router.top_k) && router.logits.hold(rows) && out.hold(rows);
  };
  const auto run = [=](Context& context, const Batch& batch) {
    if (batch.rows() == 0) return;
    const Routing routing(context, router, batch.rows());
    const size_t slots = routing.slots.size();
    const size_t packed_floats = slots * packed_row_floats(weight);
    float* packed = context.scratch.floats(packed_floats + slots * out.width);
    float* results = packed + packed_floats;
    multiply_slots(context, {.x = x.data, .matrix = weight, .out = results}, routing, nullptr, packed);
    context.threads.run(batch.rows(), [&](int row, int) { add_weighted_slots(routing, router.top_k, results, row, out); });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
