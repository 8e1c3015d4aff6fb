// One matrix multiplication of a batch's rows, or of those that need logits.
#pragma once

#include "fields.h"
#include "lora.h"

namespace kvbaton::ISA {

inline Op lower_linear(const Fields& fields) {
  const Matrix weight = fields.matrix("weight");
  fields.require(weight.experts == 1, "the matrix has several experts");
  fields.require(!(weight.gated && fields.has("bias")), "a gated matrix takes no bias");
  fields.require(!(weight.gated && fields.flag("squared_relu")), "a gated matrix takes no squared_relu");
  const Rows x = fields.rows("x", weight.inputs);
  const Rows out = fields.rows("out", weight.outputs);
  const bool logits_only = fields.flag("logits_only");
  const Operands operands{
      .x = x.data,
      .matrix = weight,
      .out = out.data,
      .norm = fields.norm("norm", weight.inputs),
      .bias = fields.has("bias") ? fields.vector("bias", weight.outputs) : nullptr,
      .glu = weight.gated ? read_glu(fields) : std::nullopt,
      .squared_relu = fields.flag("squared_relu"),
      .accumulate = fields.flag("accumulate"),
  };
  const Lora lora(fields, weight);
  fields.require(!(logits_only && fields.has("lora.values")), "the logits take no adapter");

  const auto accepts = [=](const Batch& batch) {
    return x.hold(batch.rows()) && out.hold(batch.rows(logits_only)) && lora.accepts(batch);
  };
  const auto run = [=](Context& context, const Batch& batch) {
    const int rows = batch.rows(logits_only);
    if (rows == 0) return;
    float* packed = context.scratch.floats(size_t(rows) * packed_row_floats(weight));
    Matmul matmul(operands, logits_only ? batch.logits_indices.data() : nullptr, rows, packed);
    if (lora.applies_to(batch)) return lora.multiply(context, batch, {&matmul, 1});
    context.threads.run(matmul.tiles.count, [&](int tile, int) { matmul.pack(tile); });
    context.threads.run(matmul.tasks(), [&](int task, int) { matmul.multiply(task); });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
