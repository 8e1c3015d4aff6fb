// The cosines and sines of each row's position, which every layer's attention then reads.
#pragma once

#include "fields.h"
#include "functions.h"

namespace kvbaton::ISA {

inline Op lower_rotary_table(const Fields& fields) {
  const Rows out = fields.rows("out");
  fields.require(out.width % 2 == 0, "out must have an even number of columns");
  const int pairs = out.width / 2;
  const float* frequencies = fields.vector("frequencies", pairs);
  const float scale = fields.number("scale");

  const auto accepts = [=](const Batch& batch) { return out.hold(batch.rows()); };
  const auto run = [=](Context& context, const Batch& batch) {
    context.threads.run(batch.rows(), [&](int row, int) {
      float* to = out.data + size_t(row) * out.width;
      for (int i = 0; i < pairs; ++i) {
        // The angle is rounded to float32, as it was when the model was trained.
        const float angle = static_cast<float>(batch.position(row)) * frequencies[i];
        cos_sin(angle, to[i], to[pairs + i]);
      }
      for (int i = 0; i < out.width; ++i) to[i] *= scale;
    });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
