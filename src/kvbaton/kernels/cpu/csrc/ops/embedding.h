// The embedding lookup. It reads a packed matrix, so that tied embeddings are stored once.
#pragma once

#include "fields.h"
#include "matrix.h"

namespace kvbaton::ISA {

template <class T>
void unpack_row(const Matrix& table, int row, float* to) {
  const T* from = row_start<T>(table, row);
  for (int k = 0; k < table.inputs; ++k) {
    if constexpr (kIsPair<T>) to[k] = widen(from[k / 2 * kPanel].of[k % 2]);
    else to[k] = widen(from[k * kPanel]);
  }
  if constexpr (std::is_same_v<T, int8_t>) {
    const float scale = row_scale(table, row);
    for (int k = 0; k < table.inputs; ++k) to[k] *= scale;
  }
}

inline Op lower_embedding(const Fields& fields) {
  const Matrix table = fields.matrix("table");
  const Rows out = fields.rows("out", table.inputs);
  fields.require(!table.gated, "the table is gated");
  fields.require(!table.format, "the table has a format");
  const bool is_whole_table = !fields.has("first_token");
  const int first_token = is_whole_table ? 0 : fields.integer("first_token");
  const float scale = fields.number("scale");
  const size_t token_limit = is_whole_table ? table.outputs : INT32_MAX;

  const auto accepts = [=](const Batch& batch) { return out.hold(batch.rows()) && all_below(batch.tokens, token_limit); };
  const auto run = [=](Context& context, const Batch& batch) {
    with_weight_dtype(table.dtype, [&]<class T>(T) {
      context.threads.run(batch.rows(), [&](int row, int) {
        const int table_row = batch.tokens[row] - first_token;
        float* to = out.data + size_t(row) * out.width;
        if (table_row >= 0 && table_row < table.outputs) unpack_row<T>(table, table_row, to);
        else std::fill_n(to, out.width, 0.0f);
        for (int k = 0; k < out.width; ++k) to[k] *= scale;
      });
    });
  };
  return {accepts, run};
}

}  // namespace kvbaton::ISA
