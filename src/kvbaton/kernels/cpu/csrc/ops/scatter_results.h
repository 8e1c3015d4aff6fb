// Gives each rank its columns of every expert's results, through shared memory.
#pragma once

#include "exchange.h"
#include "routing.h"

namespace kvbaton::ISA {

inline Op lower_scatter_results(const Fields& fields) {
  const Router router(fields);
  const Rows results = fields.rows("results");
  const Rows out = fields.rows("out");
  const int first_column = read_first_column(fields, out, results);
  const int first_expert = fields.integer("first_expert");
  const int end_expert = fields.integer("end_expert");
  const Exchange exchange(fields, results);

  const auto accepts = [=](const Batch& batch) {
    const size_t rows = batch.rows();
    return router.logits.hold(rows) && out.hold(rows * router.top_k);
  };
  const auto run = [=](Context& context, const Batch& batch) {
    const int choices = batch.rows() * router.top_k;
    if (choices == 0) return;
    const Routing routing(context, router, batch.rows());
    const float* whole = exchange.round([&](float* copy) {
      context.threads.run(choices, [&](size_t choice, int) {
        const int expert = routing.experts[choice];
        if (expert < first_expert || expert >= end_expert) return;
        std::copy_n(results.data + choice * results.width, results.width, copy + choice * results.width);
      });
    });
    context.threads.run(choices, [&](size_t choice, int) {
      std::copy_n(whole + choice * results.width + first_column, out.width, out.data + choice * out.width);
    });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
