// The all-gather that takes each token's embedding from the rank that has it, through shared memory.
#pragma once

#include "exchange.h"

namespace kvbaton::ISA {

inline Op lower_gather_embeddings(const Fields& fields) {
  const Rows own = fields.rows("own");
  const Rows out = fields.rows("out");
  const int first_column = read_first_column(fields, own, out);
  const int first_token = fields.integer("first_token");
  const int end_token = fields.integer("end_token");
  const size_t vocab_size = fields.integer("vocab_size");
  const Exchange exchange(fields, out);

  const auto accepts = [=](const Batch& batch) { return out.hold(batch.rows()) && all_below(batch.tokens, vocab_size); };
  const auto run = [=](Context& context, const Batch& batch) {
    if (batch.rows() == 0) return;
    const float* whole = exchange.round([&](float* copy) {
      context.threads.run(batch.rows(), [&](size_t row, int) {
        const int token = batch.tokens[row];
        if (token < first_token || token >= end_token) return;
        std::copy_n(out.data + row * out.width, out.width, copy + row * out.width);
      });
    });
    context.threads.run(batch.rows(), [&](size_t row, int) {
      std::copy_n(whole + row * out.width, out.width, out.data + row * out.width);
      std::copy_n(whole + row * out.width + first_column, own.width, own.data + row * own.width);
    });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
