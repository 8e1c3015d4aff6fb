// The first half of a mixture of experts: from each token's row to one slot for each of its experts.
#pragma once

#include "experts.h"

namespace kvbaton::ISA {

inline Op lower_experts_gate_up(const Fields& fields) {
  const Router router(fields);
  const Experts experts(fields, router);
  fields.require(experts.weight.gated != fields.flag("squared_relu"), "either the matrix is gated, or it has squared_relu");
  const Rows x = fields.rows("x", experts.weight.inputs);
  const Rows out = fields.rows("out", experts.weight.outputs);
  const Operands operands{
      .x = x.data,
      .matrix = experts.weight,
      .out = out.data,
      .norm = fields.norm("norm", x.width),
      .glu = read_glu(fields),
      .squared_relu = fields.flag("squared_relu"),
  };

  const auto accepts = [=](const Batch& batch) {
    const size_t rows = batch.rows();
    return x.hold(rows) && router.logits.hold(rows) && out.hold(rows * router.top_k) &&
           experts.lora.accepts(batch);
  };
  const auto run = [=](Context& context, const Batch& batch) {
    const Routing routing(context, router, batch.rows());
    float* packed = context.scratch.floats(experts.packed_floats(routing));
    experts.multiply(context, batch, operands, routing, routing.row_of_slot.data(), packed);
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
