// The all-gather that joins the ranks' columns of an activation, through shared memory.
#pragma once

#include "exchange.h"

namespace kvbaton::ISA {

inline Op lower_gather_columns(const Fields& fields) {
  const Rows own = fields.rows("own");
  const Rows out = fields.rows("out");
  const int first_column = read_first_column(fields, own, out);
  const size_t rows_per_token = fields.integer("rows_per_token");
  const bool logits_only = fields.flag("logits_only");
  const Exchange exchange(fields, out);

  const auto accepts = [=](const Batch& batch) { return out.hold(batch.rows(logits_only) * rows_per_token); };
  const auto run = [=](Context& context, const Batch& batch) {
    const int rows = batch.rows(logits_only) * rows_per_token;
    if (rows == 0) return;
    const float* whole = exchange.round([&](float* copy) {
      context.threads.run(rows, [&](size_t row, int) {
        std::copy_n(own.data + row * own.width, own.width, copy + row * out.width + first_column);
      });
    });
    context.threads.run(rows, [&](size_t row, int) {
      std::copy_n(whole + row * out.width, out.width, out.data + row * out.width);
    });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
