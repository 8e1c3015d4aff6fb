// Adds up the results of experts that several ranks have computed.
#pragma once

#include "routing.h"

namespace kvbaton::ISA {

inline Op lower_experts_sum(const Fields& fields) {
  const Router router(fields);
  const Rows out = fields.rows("out");
  const Rows results = fields.rows("results", out.width);
  const bool accumulate = fields.flag("accumulate");

  const auto accepts = [=](const Batch& batch) {
    const size_t rows = batch.rows();
    return results.hold(rows * router.top_k) && router.logits.hold(rows) && out.hold(rows);
  };
  const auto run = [=](Context& context, const Batch& batch) {
    const Routing routing(context, router, batch.rows());
    const auto result_of = [&](size_t choice) { return results.data + choice * out.width; };
    context.threads.run(batch.rows(), [&](int row, int) {
      add_weighted(routing, router.top_k, result_of, row, out, accumulate);
    });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
