// Logits to a token: logprobs, penalties, temperature, min-p, top-k, top-p and the draw.
// Tokens are ranked by logit, then id. The draw walks that ranking, summing integer masses, so
// neither the order of additions nor the way that the ranking is found can change the token.
#pragma once

#include <climits>

#include "functions.h"

namespace kvbaton::ISA {

// Bounds an adjusted logit, so that differences between logits stay finite.
constexpr float kLargestLogit = 1e30f;

inline bool all_finite(const float* x, int count) {
  return sum_of(count, [&](int i) { return load_some(x + i, count - i, 0) * splat(0.0f); }) == 0;
}

inline int argmax(const float* x, int count) {
  return static_cast<int>(std::find(x, x + count, max_of(x, count)) - x);
}

inline void report_logprobs(const float* logits, int vocab, int alternatives, Sample& sample) {
  const float most = max_of(logits, vocab);
  const double log_total = log(sum_of(vocab, [&](int i) {
    return exp(load_some(logits + i, vocab - i, -kInfinity) - splat(most));
  }));
  const auto logprob = [&](int token) -> float {
    return std::min(0.0, double{logits[token]} - most - log_total);
  };
  sample.logprob = logprob(sample.token);
  auto& top = sample.top;
  for (int token = 0; alternatives > 0 && token < vocab; ++token) {
    if (std::ssize(top) == alternatives) {
      if (logits[token] <= top.back().second) continue;
      top.pop_back();
    }
    const auto lower = [&](const auto& entry) { return entry.second < logits[token]; };
    top.insert(std::find_if(top.begin(), top.end(), lower), {token, logits[token]});
  }
  for (auto& [token, value] : top) value = logprob(token);
}

// Returns the logits after mask, bias and penalties: `logits` itself if there are none, else `copy`.
inline const float* adjust(const float* logits, int vocab, const SampleParams& params, float* copy) {
  const bool penalised = !params.prompt.empty() || !params.output.empty();
  if (params.allowed.empty() && params.bias.empty() && !penalised) return logits;
  std::copy_n(logits, vocab, copy);
  for (int token = 0; token < vocab && !params.allowed.empty(); ++token) {
    copy[token] = params.allowed[token / 8] >> token % 8 & 1 ? copy[token] : -kInfinity;
  }
  for (const auto& [token, bias] : params.bias) copy[token] += bias;
  if (!penalised) return copy;

  std::vector<int32_t> counts(vocab, -1);  // -1: unseen; 0: only in the prompt
  for (int token : params.prompt) counts[token] = 0;
  for (int token : params.output) counts[token] = std::max(counts[token], 0) + 1;
  for (const auto* tokens : {&params.prompt, &params.output}) {
    for (int token : *tokens) {
      const int count = std::exchange(counts[token], -1);
      float& x = copy[token];
      if (count < 0 || x == -kInfinity) continue;
      x = x > 0 ? x / params.repetition_penalty : x * params.repetition_penalty;
      if (count > 0) x = x - params.frequency_penalty * count - params.presence_penalty;
      x = std::clamp(x, -kLargestLogit, kLargestLogit);
    }
  }
  return copy;
}

// Finds places in the ranking without sorting the vocabulary: tokens are counted into buckets by
// their distance from the best, and only the bucket that holds the place is sorted.
class Ranking {
 public:
  struct Place {
    int token;
    uint64_t mass;  // of this token and all before it
  };

  Ranking(const float* logits, int vocab, const SampleParams& params, float* weights, float* buckets)
      : logits_(logits), weights_(weights), buckets_(buckets) {
    const Vec most = splat(max_of(logits, vocab)), last = splat(kBuckets - 1);
    const Vec shift = splat(0x1p23f);  // floats this large have no fraction, so `x + shift - shift` rounds x
    for (int i = 0; i < vocab; i += kLanes) {
      const Vec gap = (most - load_some(logits + i, vocab - i, -kInfinity)) / splat(params.temperature);
      const Vec weight = exp(-gap), bucket = gap * splat(kBucketsPerNat);
      store(weights + i, weight < splat(params.min_p) ? splat(0.0f) : weight * splat(kFullMass));
      store(buckets + i, (bucket < last ? bucket : last) + shift - shift);
    }
    for (int token = 0; token < vocab; ++token) {
      Bucket& bucket = histogram_[static_cast<int>(buckets[token])];
      bucket.mass += mass(token);
      bucket.count += 1;
    }
    for (const Bucket& bucket : histogram_) total_ += bucket.mass;
  }

  uint64_t total() const { return total_; }

  // The first place with `count` tokens or `wanted` mass up to and including it; wanted <= total().
  Place find(int count, uint64_t wanted) const {
    uint64_t before = 0;
    int bucket = 0;
    for (; histogram_[bucket].count < count && before + histogram_[bucket].mass < wanted; ++bucket) {
      count -= histogram_[bucket].count;
      before += histogram_[bucket].mass;
    }
    std::vector<int> members = members_of(bucket);
    std::stable_sort(members.begin(), members.end(), [&](int a, int b) { return logits_[a] > logits_[b]; });
    for (int i = 0;; ++i) {
      before += mass(members[i]);
      if (i + 1 >= count || before >= wanted) return {members[i], before};
    }
  }

 private:
  static constexpr int kBuckets = 1024;
  static constexpr float kBucketsPerNat = 36, kFullMass = 0x1p40f;

  struct Bucket {
    uint64_t mass = 0;
    int count = 0;
  };

  uint64_t mass(int token) const { return static_cast<int64_t>(weights_[token]); }

  // In the order of their ids. Most vectors hold none, and are passed over whole.
  std::vector<int> members_of(int bucket) const {
    std::vector<int> members;
    const size_t count = histogram_[bucket].count;
    const float id = bucket;
    for (int first = 0; members.size() < count; first += kLanes) {
      if (!any_equal(load(buckets_ + first), splat(id))) continue;
      for (int token = first; token < first + kLanes && members.size() < count; ++token) {
        if (buckets_[token] == id) members.push_back(token);
      }
    }
    return members;
  }

  const float* logits_;
  const float *weights_, *buckets_;
  Bucket histogram_[kBuckets];
  uint64_t total_ = 0;
};

inline int draw_token(const float* logits, int vocab, const SampleParams& params, float* weights, float* buckets) {
  const Ranking ranking(logits, vocab, params, weights, buckets);
  uint64_t kept = ranking.total();
  const auto share = [&](double fraction) { return std::min(kept, static_cast<uint64_t>(fraction * kept) + 1); };
  if (params.top_k > 0) kept = ranking.find(params.top_k, kept).mass;
  if (params.top_p < 1) kept = ranking.find(INT_MAX, share(params.top_p)).mass;
  return ranking.find(INT_MAX, share(params.uniform)).token;
}

inline std::vector<Sample> sample(Context& context, const float* logits, int vocab, const std::vector<SampleParams>& all_params) {
  std::vector<Sample> samples(all_params.size());
  const size_t padded = round_up(vocab, 16);
  float* scratch = context.scratch.floats(3 * padded * context.threads.count());
  context.threads.run(static_cast<int>(all_params.size()), [&](int row, int thread) {
    const SampleParams& params = all_params[row];
    const float* raw = logits + size_t(row) * vocab;
    float* mine = scratch + 3 * padded * thread;
    if (!all_finite(raw, vocab)) return;
    const float* adjusted = adjust(raw, vocab, params, mine);
    // A bias can rule out every token; then there is nothing to rank.
    const bool greedy = params.temperature == 0 || max_of(adjusted, vocab) == -kInfinity;
    samples[row].token =
        greedy ? argmax(adjusted, vocab) : draw_token(adjusted, vocab, params, mine + padded, mine + 2 * padded);
    if (params.logprobs >= 0) report_logprobs(raw, vocab, params.logprobs, samples[row]);
  });
  return samples;
}

}  // namespace kvbaton::ISA
