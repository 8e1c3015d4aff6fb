// The down projections of the experts that this rank has, unsummed, for the other ranks.
#pragma once

#include "experts.h"

namespace kvbaton::ISA {

inline Op lower_experts_results(const Fields& fields) {
  const Router router(fields);
  const Experts experts(fields, router);
  fields.require(!experts.weight.gated, "the matrix is gated");
  const Rows x = fields.rows("x", experts.weight.inputs);
  const Rows out = fields.rows("out", experts.weight.outputs);

  const auto accepts = [=](const Batch& batch) {
    const size_t rows = batch.rows();
    return x.hold(rows * router.top_k) && router.logits.hold(rows) && out.hold(rows * router.top_k) &&
           experts.lora.accepts(batch);
  };
  const auto run = [=](Context& context, const Batch& batch) {
    const Routing routing(context, router, batch.rows());
    const float* results = experts.multiply_down(context, batch, x.data, routing);
    context.threads.run(batch.rows() * router.top_k, [&](size_t choice, int) {
      const float* result = results + size_t(routing.slots[choice]) * out.width;
      float* to = out.data + choice * out.width;
      if (experts.has(routing.experts[choice])) std::copy_n(result, out.width, to);
      else std::fill_n(to, out.width, 0.0f);
    });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
