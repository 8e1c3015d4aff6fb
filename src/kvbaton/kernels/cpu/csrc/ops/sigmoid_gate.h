// Scales a buffer by the sigmoids of its gates.
#pragma once

#include "fields.h"
#include "functions.h"

namespace kvbaton::ISA {

inline Op lower_sigmoid_gate(const Fields& fields) {
  const Rows out = fields.rows("out");
  const Rows gate = fields.rows("gate");
  fields.require(gate.width == 1 || gate.width == out.width, "gate has neither one column nor those of out");

  const auto accepts = [=](const Batch& batch) { return gate.hold(batch.rows()) && out.hold(batch.rows()); };
  const auto run = [=](Context& context, const Batch& batch) {
    context.threads.run(batch.rows(), [&](size_t row, int) {
      const float* gates = gate.data + row * gate.width;
      float* values = out.data + row * out.width;
      Vec factors = sigmoid(splat(gates[0]));
      for (int k = 0; k < out.width; k += kLanes) {
        const int left = out.width - k;
        if (gate.width > 1) factors = sigmoid(load_some(gates + k, left, 0));
        store_some(values + k, left, load_some(values + k, left, 0) * factors);
      }
    });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
