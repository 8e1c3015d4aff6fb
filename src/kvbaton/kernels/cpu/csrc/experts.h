// Multiplies the slots of a mixture of experts by those experts that this rank has.
#pragma once

#include "lora.h"
#include "routing.h"

namespace kvbaton::ISA {

struct Experts {
  Experts(const Fields& fields, const Router& router)
      : weight(fields.matrix("weight")), first(fields.has("first_expert") ? fields.integer("first_expert") : 0),
        bias(fields.has("bias") ? fields.vector("bias", weight.experts * weight.expert_rows()) : nullptr),
        lora(fields, weight) {
    fields.require(first >= 0 && first + weight.experts <= router.experts(), "router_logits lacks some of the experts");
  }

  bool has(int expert) const { return expert >= first && expert < first + weight.experts; }
  size_t packed_floats(const Routing& routing) const { return routing.slots.size() * packed_row_floats(weight); }

  // A slot's input is its row of `rows`, or without those the row of its own number. `op` needs no bias.
  void multiply(Context& context, const Batch& batch, const Operands& op, const Routing& routing, const int* rows,
                float* packed) const {
    std::vector<Matmul> matmuls;
    for (int i = 0; i < weight.experts; ++i) {
      const size_t slot = routing.first_slots[first + i];
      const int count = routing.first_slots[first + i + 1] - slot;
      if (count == 0) continue;
      Operands own = op;
      own.matrix = expert_of(weight, i);
      own.out += slot * weight.outputs;
      if (bias) own.bias = bias + size_t(i) * weight.expert_rows();
      if (!rows) own.x += slot * weight.inputs;
      Matmul& matmul =
          matmuls.emplace_back(own, rows ? rows + slot : nullptr, count, packed + slot * packed_row_floats(weight));
      matmul.expert = i;
      matmul.tokens = &routing.row_of_slot[slot];
    }
    chain(matmuls);
    lora.multiply(context, batch, matmuls);
  }

  // Returns the down projections' results by slot. They lie in the scratch space.
  const float* multiply_down(Context& context, const Batch& batch, const float* x, const Routing& routing) const {
    float* packed = context.scratch.floats(packed_floats(routing) + routing.slots.size() * weight.outputs);
    float* results = packed + packed_floats(routing);
    multiply(context, batch, {.x = x, .matrix = weight, .out = results}, routing, nullptr, packed);
    return results;
  }

  Matrix weight;
  int first;  // the model's number for the matrix's first expert
  const float* bias;
  Lora lora;
};

}  // namespace kvbaton::ISA
