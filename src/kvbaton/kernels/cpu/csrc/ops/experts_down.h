// The second half of a mixture of experts: from the slots back to each token's row.
#pragma once

#include "experts.h"

namespace kvbaton::ISA {

inline Op lower_experts_down(const Fields& fields) {
  const Router router(fields);
  const Experts experts(fields, router);
  fields.require(!experts.weight.gated, "the matrix is gated");
  fields.require(experts.weight.experts == router.experts(), "the matrix lacks some of the experts");
  const Rows x = fields.rows("x", experts.weight.inputs);
  const Rows out = fields.rows("out", experts.weight.outputs);
  const bool accumulate = fields.flag("accumulate");

  const auto accepts = [=](const Batch& batch) {
    const size_t rows = batch.rows();
    return x.hold(rows * router.top_k) && router.logits.hold(rows) && out.hold(rows) &&
           experts.lora.accepts(batch);
  };
  const auto run = [=](Context& context, const Batch& batch) {
    const Routing routing(context, router, batch.rows());
    const float* results = experts.multiply_down(context, batch, x.data, routing);
    const auto result_of = [&](int choice) { return results + size_t(routing.slots[choice]) * out.width; };
    context.threads.run(batch.rows(), [&](int row, int) {
      add_weighted(routing, router.top_k, result_of, row, out, accumulate);
    });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
