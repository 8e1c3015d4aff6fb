// The first half of a mixture of experts: from each token's row to one slot for each of its experts.
#pragma once

#include "routing.h"

namespace kvbaton::ISA {

inline Op lower_experts_gate_up(const Fields& fields) {
  const Matrix weight = fields.matrix("weight");
  fields.require(weight.gated, "the matrix is not gated");
  const Router router = read_router(fields, weight.experts);
  const Rows x = fields.rows("x", weight.inputs);
  const Rows out = fields.rows("out", weight.outputs);
  const Operands operands{.x = x.data, .matrix = weight, .out = out.data, .norm = fields.norm("norm", weight.inputs)};

  const auto accepts = [=](const Batch& batch) {
    const size_t rows = batch.rows();
    return x.hold(rows) && router.logits.hold(rows) && out.hold(rows * router.top_k);
  };
  const auto run = [=](Context& context, const Batch& batch) {
    if (batch.rows() == 0) return;
    const Routing routing(context, router, batch.rows());
    float* packed = context.scratch.floats(routing.slots.size() * packed_row_floats(weight));
    multiply_slots(context, operands, routing, routing.row_of_slot.data(), packed);
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
