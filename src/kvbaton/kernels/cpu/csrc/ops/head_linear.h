// A matrix multiplication for each head, as latent attention has before and after it.
#pragma once

#include "fields.h"
#include "lora.h"

namespace kvbaton::ISA {

inline Op lower_head_linear(const Fields& fields) {
  const Matrix weight = fields.matrix("weight");
  fields.require(!weight.gated, "the matrix is gated");
  const int heads = weight.experts;
  const Rows x = fields.rows("x");
  fields.require(x.width % heads == 0 && x.width / heads >= weight.inputs, "x does not hold each head's inputs");
  const Rows out = fields.rows("out", heads * weight.outputs);
  const Lora lora(fields, weight);

  const auto accepts = [=](const Batch& batch) {
    return x.hold(batch.rows()) && out.hold(batch.rows()) && lora.accepts(batch);
  };
  const auto run = [=](Context& context, const Batch& batch) {
    if (batch.rows() == 0) return;
    const size_t head_floats = size_t(batch.rows()) * packed_row_floats(weight);
    float* packed = context.scratch.floats(heads * head_floats);
    std::vector<Matmul> matmuls;
    for (int head = 0; head < heads; ++head) {
      const Operands operands{
          .x = x.data + head * (x.width / heads),
          .matrix = expert_of(weight, head),
          .out = out.data + head * weight.outputs,
          .x_width = x.width,
          .out_width = out.width,
      };
      matmuls.emplace_back(operands, nullptr, batch.rows(), packed + head * head_floats).expert = head;
    }
    chain(matmuls);
    lora.multiply(context, batch, matmuls);
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
