// A residual connection with an RMS norm before it.
#pragma once

#include "fields.h"
#include "functions.h"

namespace kvbaton::ISA {

inline Op lower_add_norm(const Fields& fields) {
  const Rows out = fields.rows("out");
  const Rows x = fields.rows("x", out.width);
  const Norm norm = fields.norm("norm", out.width);
  fields.require(norm.weights, "norm is missing");

  const auto accepts = [=](const Batch& batch) { return x.hold(batch.rows()) && out.hold(batch.rows()); };
  const auto run = [=](Context& context, const Batch& batch) {
    context.threads.run(batch.rows(), [&](size_t row, int) {
      const float* from = x.data + row * x.width;
      float* to = out.data + row * out.width;
      const float scale = rms_scale(from, x.width, norm.epsilon);
      for (int k = 0; k < x.width; ++k) to[k] += from[k] * scale * norm.weights[k];
    });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
