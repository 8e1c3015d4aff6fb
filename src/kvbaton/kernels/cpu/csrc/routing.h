// Which experts a row chooses, and their weights, as ExpertsOp in ops.py defines them. Each pair of a row and one of
// its experts gets a slot, and an expert's slots lie together, so that its weights are read once for all of its rows.
#pragma once

#include <numeric>

#include "fields.h"
#include "functions.h"

namespace kvbaton::ISA {

struct Router {
  explicit Router(const Fields& fields)
      : logits(fields.rows("router_logits")), top_k(fields.integer("top_k")), groups(fields.integer("num_groups")),
        top_groups(fields.integer("top_groups")), renormalize(fields.flag("renormalize")),
        is_sigmoid(fields.flag("sigmoid")), scaling(fields.number("scaling")),
        bias(fields.has("correction_bias") ? fields.vector("correction_bias", experts()) : nullptr) {
    fields.require(groups == 1 || (groups > 1 && experts() % groups == 0 && experts() >= 2 * groups),
                   "the groups do not each have as many experts, and at least two");
    fields.require(top_groups > 0 && top_groups <= groups, "cannot choose that many groups");
    fields.require(top_k > 0 && top_k <= experts() / groups * top_groups, "cannot choose that many experts");
  }

  int experts() const { return logits.width; }

  Rows logits;  // a column for each expert
  int top_k, groups, top_groups;
  bool renormalize, is_sigmoid;
  float scaling;
  const float* bias;
};

// Fills `best` with the places of the `top` highest values, highest first. They are distinct even if some are NaN.
inline void choose_best(const float* values, int count, int top, int* best) {
  for (int i = 0; i < count; ++i) {
    int place = std::min(i, top);
    for (; place > 0 && values[i] > values[best[place - 1]]; --place) {
      if (place < top) best[place] = best[place - 1];
    }
    if (place < top) best[place] = i;
  }
}

// Writes e^logit over the sum of e^x for `among`. `most` is the largest of those.
inline void softmax(const float* logits, int count, std::span<const float> among, float most, float* out) {
  const auto term = [&](const float* x, int left) { return exp(load_some(x, left, -kInfinity) - splat(most)); };
  const int size = static_cast<int>(among.size());
  const Vec total = splat(sum_of(size, [&](int i) { return term(among.data() + i, size - i); }));
  for (int i = 0; i < count; i += kLanes) store_some(out + i, count - i, term(logits + i, count - i) / total);
}

// A plain softmax keeps the order of the logits, so only the chosen experts need a score.
inline void route_by_logits(const Router& router, const float* logits, int* best, float* weights) {
  choose_best(logits, router.experts(), router.top_k, best);
  for (int place = 0; place < router.top_k; ++place) weights[place] = logits[best[place]];
  const float* among = router.renormalize ? weights : logits;
  const size_t count = router.renormalize ? router.top_k : router.experts();
  softmax(weights, router.top_k, {among, count}, logits[best[0]], weights);
}

// Takes the experts of all but the best groups out of the choice.
inline void keep_best_groups(const Router& router, float* preferences) {
  const int size = router.experts() / router.groups;
  std::vector<float> sums(router.groups);
  for (int group = 0; group < router.groups; ++group) {
    const float* own = preferences + group * size;
    int best[2];
    choose_best(own, size, 2, best);
    sums[group] = own[best[0]] + own[best[1]];
  }
  std::vector<int> order(router.groups);
  choose_best(sums.data(), router.groups, router.groups, order.data());
  for (int place = router.top_groups; place < router.groups; ++place) {
    std::fill_n(preferences + order[place] * size, size, -kInfinity);
  }
}

inline void route_by_scores(const Router& router, const float* logits, int* best, float* weights) {
  const int count = router.experts();
  std::vector<float> scores(count);
  if (router.is_sigmoid) {
    for (int i = 0; i < count; i += kLanes) store_some(&scores[i], count - i, sigmoid(load_some(logits + i, count - i, 0)));
  } else {
    softmax(logits, count, {logits, size_t(count)}, max_of(logits, count), scores.data());
  }
  std::vector<float> preferences = scores;
  if (router.bias) {
    for (int i = 0; i < count; ++i) preferences[i] += router.bias[i];
  }
  if (router.groups > 1) keep_best_groups(router, preferences.data());
  choose_best(preferences.data(), count, router.top_k, best);

  float total = 0;
  for (int place = 0; place < router.top_k; ++place) total += scores[best[place]];
  const float divisor = router.renormalize ? total + 1e-20f : 1;
  for (int place = 0; place < router.top_k; ++place) weights[place] = scores[best[place]] / divisor;
}

inline void route(const Router& router, int row, int* best, float* weights) {
  const float* logits = router.logits.data + size_t(row) * router.experts();
  if (router.is_sigmoid || router.bias || router.groups > 1) route_by_scores(router, logits, best, weights);
  else route_by_logits(router, logits, best, weights);
  for (int place = 0; place < router.top_k; ++place) weights[place] *= router.scaling;
}

// Choice i belongs to row i / top_k, and is that row's best expert if i % top_k is 0.
struct Routing {
  Routing(Context& context, const Router& router, int rows)
      : experts(rows * router.top_k), weights(experts.size()), slots(experts.size()), row_of_slot(experts.size()),
        first_slots(router.experts() + 1) {
    context.threads.run(rows, [&](int row, int) {
      route(router, row, &experts[row * router.top_k], &weights[row * router.top_k]);
    });
    for (const int expert : experts) ++first_slots[expert + 1];
    std::partial_sum(first_slots.begin(), first_slots.end(), first_slots.begin());
    std::vector<int> next = first_slots;
    for (int i = 0; i < static_cast<int>(experts.size()); ++i) {
      slots[i] = next[experts[i]]++;
      row_of_slot[slots[i]] = i / router.top_k;
    }
  }

  std::vector<int> experts;      // by choice
  std::vector<float> weights;    // by choice
  std::vector<int> slots;        // by choice
  std::vector<int> row_of_slot;
  std::vector<int> first_slots;  // by expert, and one more for the end
};

// Adds up a row's weighted results, from its best expert down: an order that no other row affects.
template <class ResultOfChoice>
void add_weighted(const Routing& routing, int top_k, const ResultOfChoice& result_of, int row, const Rows& out,
                  bool accumulate) {
  const int width = out.width;
  float* to = out.data + size_t(row) * width;
  for (int k = 0; k < width; k += kLanes) {
    Vec sum = {};
    for (int choice = row * top_k; choice < (row + 1) * top_k; ++choice) {
      sum = fma(splat(routing.weights[choice]), load_some(result_of(choice) + k, width - k, 0), sum);
    }
    store_some(to + k, width - k, accumulate ? sum + load_some(to + k, width - k, 0) : sum);
  }
}

}  // namespace kvbaton::ISA
