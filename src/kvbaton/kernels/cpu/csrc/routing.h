// What both halves of a mixture of experts share. Each pair of a row and one of its experts gets a
// slot, and an expert's slots lie together, so that its weights are read once for all of its rows.
#pragma once

#include <numeric>

#include "fields.h"
#include "matmul.h"

namespace kvbaton::ISA {

struct Router {
  Rows logits;  // a column for each expert
  int top_k;
  bool renormalize;

  int experts() const { return logits.width; }
};

inline Router read_router(const Fields& fields, int experts) {
  const int top_k = fields.integer("top_k");
  fields.require(top_k > 0 && top_k <= experts, "cannot choose that many experts");
  return {fields.rows("router_logits", experts), top_k, fields.flag("renormalize")};
}

// Fills `best` with top_k experts, likeliest first. They are distinct even if the logits are NaN.
inline void choose_experts(const Router& router, const float* logits, int* best) {
  for (int expert = 0; expert < router.experts(); ++expert) {
    int place = std::min(expert, router.top_k);
    for (; place > 0 && logits[expert] > logits[best[place - 1]]; --place) {
      if (place < router.top_k) best[place] = best[place - 1];
    }
    if (place < router.top_k) best[place] = expert;
  }
}

// The softmax of the logits, over the chosen experts or over all.
inline void weigh_experts(const Router& router, const float* logits, const int* best, float* weights) {
  const Vec most = splat(logits[best[0]]);
  const float* among = router.renormalize ? weights : logits;
  const int count = router.renormalize ? router.top_k : router.experts();
  const auto term = [&](const float* x, int left) { return exp(load_some(x, left, -kInfinity) - most); };
  for (int place = 0; place < router.top_k; ++place) weights[place] = logits[best[place]];
  const Vec total = splat(sum_of(count, [&](int i) { return term(among + i, count - i); }));
  for (int i = 0; i < router.top_k; i += kLanes) {
    store_some(weights + i, router.top_k - i, term(weights + i, router.top_k - i) / total);
  }
}

// Choice i belongs to row i / top_k, and is that row's best expert if i % top_k is 0.
struct Routing {
  Routing(Context& context, const Router& router, int rows)
      : weights(rows * router.top_k), slots(weights.size()), row_of_slot(weights.size()),
        first_slots(router.experts() + 1) {
    std::vector<int> experts(weights.size());
    context.threads.run(rows, [&](int row, int) {
      const float* logits = router.logits.data + size_t(row) * router.experts();
      choose_experts(router, logits, &experts[row * router.top_k]);
      weigh_experts(router, logits, &experts[row * router.top_k], &weights[row * router.top_k]);
    });
    for (const int expert : experts) ++first_slots[expert + 1];
    std::partial_sum(first_slots.begin(), first_slots.end(), first_slots.begin());
    std::vector<int> next = first_slots;
    for (int i = 0; i < static_cast<int>(experts.size()); ++i) {
      slots[i] = next[experts[i]]++;
      row_of_slot[slots[i]] = i / router.top_k;
    }
  }

  std::vector<float> weights;    // by choice
  std::vector<int> slots;        // by choice
  std::vector<int> row_of_slot;
  std::vector<int> first_slots;  // by expert, and one more for the end
};

// Runs the tasks of all multiplications as one job: an expert alone has too few to keep every thread busy.
template <class Count, class Body>
void run_together(Context& context, const std::vector<Matmul>& matmuls, const Count& count, const Body& body) {
  std::vector<int> firsts{0};
  for (const Matmul& matmul : matmuls) firsts.push_back(firsts.back() + count(matmul));
  context.threads.run(firsts.back(), [&](int task, int) {
    const auto i = std::upper_bound(firsts.begin(), firsts.end(), task) - firsts.begin() - 1;
    body(matmuls[i], task - firsts[i]);
  });
}

// Multiplies each slot by its expert's matrix. A slot's input is its row of `rows`, or without
// those the row of its own number.
inline void multiply_slots(Context& context, const Operands& op, const Routing& routing, const int* rows,
                           float* packed) {
  std::vector<Matmul> matmuls;
  for (int expert = 0; expert < op.matrix.experts; ++expert) {
    const size_t first = routing.first_slots[expert];
    const int count = routing.first_slots[expert + 1] - first;
    if (count == 0) continue;
    Operands own = op;
    own.matrix = expert_of(op.matrix, expert);
    own.out += first * op.matrix.outputs;
    if (!rows) own.x += first * op.matrix.inputs;
    if (!matmuls.empty()) matmuls.back().next = own.matrix.data;
    matmuls.emplace_back(own, rows ? rows + first : nullptr, count, packed + first * packed_row_floats(op.matrix));
  }
  matmuls.back().next = matmuls.back().op.matrix.data;  // anything else would be a wasted read
  run_together(context, matmuls, [](const Matmul& p) { return p.tiles.count; },
               [](const Matmul& p, int tile) { p.pack(tile); });
  run_together(context, matmuls, [](const Matmul& p) { return p.tasks(); },
               [](const Matmul& p, int task) { p.multiply(task); });
}

}  // namespace kvbaton::ISA
