// Separates attention's output gates from the queries that they were projected with.
#pragma once

#include <algorithm>

#include "fields.h"

namespace kvbaton::ISA {

inline Op lower_split_gates(const Fields& fields) {
  const Rows out = fields.rows("out");
  const Rows gates = fields.rows("gates");
  const Rows x = fields.rows("x", out.width + gates.width);
  const int head_dim = fields.integer("head_dim");
  fields.require(head_dim > 0 && gates.width % head_dim == 0 && gates.width <= out.width,
                 "gates does not have the columns of the query heads");

  const auto accepts = [=](const Batch& batch) {
    return x.hold(batch.rows()) && gates.hold(batch.rows()) && out.hold(batch.rows());
  };
  const auto run = [=](Context& context, const Batch& batch) {
    context.threads.run(batch.rows(), [&](size_t row, int) {
      const float* from = x.data + row * x.width;
      float* qkv = out.data + row * out.width;
      for (int column = 0; column < gates.width; column += head_dim) {
        std::copy_n(from + 2 * column, head_dim, qkv + column);
        std::copy_n(from + 2 * column + head_dim, head_dim, gates.data + row * gates.width + column);
      }
      std::copy(from + 2 * gates.width, from + x.width, qkv + gates.width);  // keys and values
    });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
