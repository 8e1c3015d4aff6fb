// Rope, the KV write and causal attention over cache blocks, read in place.
// A score is one FMA chain over dimensions and an output one chain over positions, both always
// from the rounded cache, so a token's result does not depend on which step computed its keys.
#pragma once

#include "cache.h"

namespace kvbaton::ISA {

constexpr int kTaskQueries = 48;                  // queries that share one pass over a head's blocks
constexpr int kValueWindow = 4 * kBlockTokens;    // values that stay in L1 while all queries use them
constexpr int kLookahead = 4 * kBlockTokens;      // positions between a prefetch and its use

constexpr int vectors_at_once(int rows) { return 2 * rows <= kTileRows ? 4 : 2; }

// A block's keys are [dimension][token], so that scores vectorise across keys, and its values are [token][dimension].
struct Attention {
  float* qkv;
  const float* cos_sin;
  CacheLayer cache;
  int heads, kv_heads, head_dim;
  int rotary_dim;  // a head's first values, which are rotated
  float* out;
  Norm query_norm, key_norm;
  Rows head_squares;  // without data, each head is normalised by itself
  int window;         // the most keys that a token sees
  float score_divisor;
  const float* sinks;
};

// One KV head of one sequence in one layer. Positions count from `origin`, the start of a block.
template <class T>
struct Head {
  Head(const Attention& op, const Span& span, int kv_head, int origin = 0, int context = 0)
      : blocks(op.cache.table(span, origin)),
        groups(op.cache.groups),
        end(round_up(context, kBlockTokens)),
        dim(op.head_dim),
        block_elements(op.cache.block_stride),
        base(static_cast<T*>(op.cache.data) + kv_head * op.cache.head_stride) {}

  T* block(int position) const { return base + blocks[position / kBlockTokens * groups] * block_elements; }
  T* key(int position) const { return block(position) + position % kBlockTokens; }
  T* value(int position) const { return block(position) + (kBlockTokens + position % kBlockTokens) * dim; }

  // Attention reads all keys and then all values, and their blocks lie too far apart for the processor
  // to guess the next one. So while it reads a position, it prefetches what these two return.
  const T* after_key(int position) const {
    position += kLookahead;
    return position < end ? key(position) : value(std::min(position - end, end - kBlockTokens));
  }
  const T* after_value(int position) const {
    return value(position + kLookahead < end ? position + kLookahead : position);
  }

  const int32_t* blocks;
  int groups;
  int end;  // of the last block that is read
  int dim;
  size_t block_elements;
  T* base;
};

// Normalises `count` consecutive heads. `column` is 0 for queries, and 1 for keys.
inline void normalize_heads(const Attention& op, const Norm& norm, int row, int column, float* x, int count) {
  if (!norm.weights) return;
  const int dim = op.head_dim;
  if (op.head_squares.data) {
    const float* squares = op.head_squares.data + size_t(row) * op.head_squares.width;
    float total = 0;
    for (int i = column; i < op.head_squares.width; i += 2) total += squares[i];
    const float scale = rms_scale(total, op.head_squares.width / 2 * dim, norm.epsilon);
    for (int d = 0; d < count * dim; ++d) x[d] = x[d] * scale * norm.weights[d];
    return;
  }
  for (int head = 0; head < count; ++head, x += dim) {
    const float scale = rms_scale(x, dim, norm.epsilon);
    for (int d = 0; d < dim; ++d) x[d] = x[d] * scale * norm.weights[d];
  }
}

template <class T>
void rotate_and_store(const Attention& op, const Batch& batch, int row) {
  const int dim = op.head_dim, pairs = op.rotary_dim / 2, position = batch.position(row);
  const float *cos = op.cos_sin + size_t(row) * op.rotary_dim, *sin = cos + pairs;
  float* qkv = op.qkv + size_t(row) * (op.heads + 2 * op.kv_heads) * dim;
  normalize_heads(op, op.query_norm, row, 0, qkv, op.heads);
  normalize_heads(op, op.key_norm, row, 1, qkv + op.heads * dim, op.kv_heads);
  for (int head = 0; head < op.heads + op.kv_heads; ++head) {
    float* x = qkv + head * dim;
    for (int i = 0; i < pairs; ++i) {
      const float a = x[i], b = x[pairs + i];
      x[i] = a * cos[i] - b * sin[i];
      x[pairs + i] = b * cos[i] + a * sin[i];
    }
  }
  for (int kv_head = 0; kv_head < op.kv_heads; ++kv_head) {
    const Head<T> head(op, batch.spans[batch.span_of_row[row]], kv_head);
    const float *k = qkv + (op.heads + kv_head) * dim, *v = k + op.kv_heads * dim;
    T *key = head.key(position), *value = head.value(position);
    if constexpr (std::is_same_v<T, E4M3>) {
      bool has_nan = false;
      for (int d = 0; d < dim; ++d) {
        narrow(k[d] / op.cache.key_scales[kv_head], key[d * kBlockTokens]);
        narrow(v[d] / op.cache.value_scales[kv_head], value[d]);
        has_nan |= std::isunordered(k[d], v[d]);
      }
      if (has_nan) key[0] = kE4M3Nan;  // only here does score_tile look for it
    } else {
      for (int d = 0; d < dim; ++d) {
        narrow(k[d], key[d * kBlockTokens]);
        narrow(v[d], value[d]);
      }
    }
  }
}

// A lane is a key, so a slot past the sequence's end spoils only a score that nobody reads.
template <class T, int Rows, int Vectors>
void score_tile(const Head<T>& head, const float* queries, int position, float* scores, size_t stride) {
  constexpr int kBlocks = ceil_div(Vectors * kLanes, kBlockTokens);
  const T *keys[Vectors], *ahead[kBlocks];
  UNROLL for (int v = 0; v < Vectors; ++v) keys[v] = head.key(position + v * kLanes);
  UNROLL for (int b = 0; b < kBlocks; ++b) ahead[b] = head.after_key(position + b * kBlockTokens);
  Vec sums[Rows][Vectors] = {};
  if constexpr (std::is_same_v<T, E4M3>) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Vec zero_or_nan = load(keys[v]) == widen(kE4M3Nan) ? splat(NAN) : splat(0);
      UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = zero_or_nan;
    }
  }
  for (int d = 0, dim = head.dim; d < dim; ++d) {
    UNROLL for (int b = 0; b < kBlocks; ++b) prefetch(ahead[b] + d * kBlockTokens);
    const auto query = [&](int r) { return queries[d * Rows + r]; };
    add_products(sums, query, [&](int v) { return load(keys[v] + d * kBlockTokens); });
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(scores + r * stride + position + v * kLanes, sums[r][v]);
  }
}

template <class T, int Rows, int Vectors>
void value_tile(const Head<T>& head, const float* weights, size_t stride, int from, int to, int d, float* out) {
  Vec sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load(out + r * head.dim + d + v * kLanes);
  }
  for (int position = from; position < to;) {
    const T *value = head.value(position) + d, *ahead = head.after_value(position) + d;
    const int end = std::min(to, round_up(position + 1, kBlockTokens));
    for (const int dim = head.dim; position < end; ++position, value += dim, ahead += dim) {
      UNROLL for (size_t i = 0; i < Vectors * kLanes; i += kLineBytes / sizeof(T)) prefetch(ahead + i);
      const auto weight = [&](int r) { return weights[r * stride + position]; };
      add_products(sums, weight, [&](int v) { return load(value + v * kLanes); });
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(out + r * head.dim + d + v * kLanes, sums[r][v]);
  }
}

// Adds the weighted values of positions [from, to) to `Rows` outputs.
template <class T, int Rows>
void add_values(const Head<T>& head, const float* weights, size_t stride, int from, int to, float* out) {
  constexpr int kVectors = vectors_at_once(Rows);
  if (from >= to) return;
  int d = 0;
  for (; d + kVectors * kLanes <= head.dim; d += kVectors * kLanes) {
    value_tile<T, Rows, kVectors>(head, weights, stride, from, to, d, out);
  }
  for (; d + kLanes <= head.dim; d += kLanes) value_tile<T, Rows, 1>(head, weights, stride, from, to, d, out);
  if (const int last = head.dim - kLanes; d < head.dim && last > 0) {
    // The tail's vector reaches back over finished sums, which are then put back.
    Vec finished[Rows];
    for (int r = 0; r < Rows; ++r) finished[r] = load(out + r * head.dim + last);
    value_tile<T, Rows, 1>(head, weights, stride, from, to, last, out);
    for (int r = 0; r < Rows; ++r) store_some(out + r * head.dim + last, d - last, finished[r]);
    return;
  }
  for (; d < head.dim; ++d) {
    for (int r = 0; r < Rows; ++r) {
      float& sum = out[r * head.dim + d];
      for (int p = from; p < to; ++p) sum = std::fma(weights[r * stride + p], widen(head.value(p)[d]), sum);
    }
  }
}

// Turns scores into unnormalised weights, and returns their sum with the sink's, if there is one.
// It may overwrite 15 floats after them.
inline float exponentiate(float* scores, int count, const float* sink) {
  const int padded = round_up(count, 16);
  std::fill(scores + count, scores + padded, -kInfinity);
  const Vec most = splat(std::max(max_of(scores, padded), sink ? *sink : -kInfinity));
  const float total = sum_of(padded, [&](int i) {
    const Vec weights = exp_up_to_88(load(scores + i) - most);
    store(scores + i, weights);
    return weights;
  });
  return sink ? total + exp_up_to_88(splat(*sink) - most)[0] : total;
}

// Consecutive queries of one span and KV head. Query i belongs to token i / group.
struct Queries {
  const Span* span;
  int kv_head, first, count;
};

// Positions here count from the first block that a query sees, so earlier blocks cost nothing.
template <class T>
class Attender {
 public:
  static size_t score_stride(int context) { return round_up(context, 4 * 16) + 16; }
  static size_t scratch_floats(int queries, int dim, int context) {
    return queries * (2 * round_up(dim, 16) + score_stride(context));
  }

  Attender(const Attention& op, const Queries& task, float* scratch)
      : op_(op), task_(task), group_(op.heads / op.kv_heads),
        origin_(std::max(0, position(0) + 1 - op.window) / kBlockTokens * kBlockTokens),
        context_(end(task.count - 1)), head_(op, *task.span, task.kv_head, origin_, context_),
        tiles_(task.count, kTileRows), stride_(score_stride(context_)),
        queries_(scratch), sums_(queries_ + task.count * round_up(op.head_dim, 16)),
        scores_(sums_ + task.count * round_up(op.head_dim, 16)) {}

  void run() {
    prefetch_first_keys();
    pack_queries();
    score();
    float totals[kTaskQueries];
    for (int i = 0; i < task_.count; ++i) {
      const float* sink = op_.sinks ? op_.sinks + query_head(i) : nullptr;
      totals[i] = exponentiate(scores_ + i * stride_ + begin(i), end(i) - begin(i), sink);
    }
    weigh_values();
    const float scale = loaded_scale(op_.cache.value_scales, task_.kv_head);
    for (int i = 0; i < task_.count; ++i) {
      float* out = op_.out + offset(i, op_.heads);
      for (int d = 0; d < head_.dim; ++d) out[d] = sums_[i * head_.dim + d] / totals[i] * scale;
    }
  }

 private:
  int position(int i) const { return task_.span->start + (task_.first + i) / group_; }
  int query_head(int i) const { return task_.kv_head * group_ + (task_.first + i) % group_; }

  // Query i sees the keys [begin(i), end(i)).
  int end(int i) const { return position(i) + 1 - origin_; }
  int begin(int i) const { return std::max(0, end(i) - op_.window); }

  size_t offset(int i, int heads_per_row) const {
    const size_t row = task_.span->first_row + (task_.first + i) / group_;
    return (row * heads_per_row + query_head(i)) * head_.dim;
  }

  void prefetch_first_keys() const {
    for (int p = 0; p < std::min(kLookahead, context_); p += kBlockTokens) {
      const T* keys = head_.key(p);
      for (int i = 0; i < kBlockTokens * head_.dim; i += kLineBytes / sizeof(T)) prefetch(keys + i);
    }
  }

  void pack_queries() {
    const float scale = loaded_scale(op_.cache.key_scales, task_.kv_head) / op_.score_divisor;
    for (int tile = 0; tile < tiles_.count; ++tile) {
      const int first = tiles_.first(tile), rows = tiles_.size(tile);
      for (int r = 0; r < rows; ++r) {
        const float* q = op_.qkv + offset(first + r, op_.heads + 2 * op_.kv_heads);
        for (int d = 0; d < head_.dim; ++d) queries_[first * head_.dim + d * rows + r] = q[d] * scale;
      }
    }
  }

  void score() {
    constexpr int kWindow = 4 * kLanes;
    for (int from = 0; from < context_; from += kWindow) {
      const int to = std::min(from + kWindow, round_up(context_, kLanes));
      for (int tile = 0; tile < tiles_.count; ++tile) {
        const float* queries = queries_ + tiles_.first(tile) * head_.dim;
        float* scores = scores_ + tiles_.first(tile) * stride_;
        with_count<kTileRows>(tiles_.size(tile), [&](auto rows) {
          constexpr int kRows = decltype(rows)::value, kVectors = vectors_at_once(kRows);
          int p = from;
          for (; p + kVectors * kLanes <= to; p += kVectors * kLanes) {
            score_tile<T, kRows, kVectors>(head_, queries, p, scores, stride_);
          }
          for (; p < to; p += kLanes) score_tile<T, kRows, 1>(head_, queries, p, scores, stride_);
        });
      }
    }
  }

  // A tile takes the positions that all of its queries see; each takes its first and last few alone.
  // Masking by a zero weight would not do: zero times NaN is NaN.
  void weigh_values() {
    std::fill_n(sums_, task_.count * head_.dim, 0.0f);
    const auto alone = [&](int i, int from, int to) {
      add_values<T, 1>(head_, scores_ + i * stride_, stride_, from, to, sums_ + i * head_.dim);
    };
    int shared_from[kTaskQueries], shared_to[kTaskQueries];  // by tile
    for (int tile = 0; tile < tiles_.count; ++tile) {
      const int first = tiles_.first(tile), last = tiles_.first(tile + 1) - 1;
      shared_from[tile] = begin(last);
      shared_to[tile] = std::max(begin(last), end(first));
      for (int i = first; i < last; ++i) alone(i, begin(i), std::min(shared_from[tile], end(i)));
    }
    for (int from = 0; from < context_; from += kValueWindow) {
      for (int tile = 0; tile < tiles_.count; ++tile) {
        const int first = tiles_.first(tile), to = std::min(from + kValueWindow, shared_to[tile]);
        with_count<kTileRows>(tiles_.size(tile), [&](auto rows) {
          add_values<T, decltype(rows)::value>(head_, scores_ + first * stride_, stride_,
                                               std::max(from, shared_from[tile]), to, sums_ + first * head_.dim);
        });
      }
    }
    for (int tile = 0; tile < tiles_.count; ++tile) {
      for (int i = tiles_.first(tile); i < tiles_.first(tile + 1); ++i) alone(i, shared_to[tile], end(i));
    }
  }

  const Attention& op_;
  const Queries& task_;
  const int group_, origin_, context_;
  const Head<T> head_;
  const Parts tiles_;
  const size_t stride_;
  float *const queries_, *const sums_, *const scores_;
};

inline void attention(Context& context, const Attention& op, const Batch& batch) {
  with_cache_dtype(op.cache.dtype, [&]<class T>(T) {
    context.threads.run(batch.rows(), [&](int row, int) { rotate_and_store<T>(op, batch, row); });

    std::vector<Queries> tasks;
    size_t floats = 0;
    for (const Span& span : batch.spans) {
      const Parts parts(span.count * (op.heads / op.kv_heads), kTaskQueries);
      for (int kv_head = 0; kv_head < op.kv_heads; ++kv_head) {
        for (int i = 0; i < parts.count; ++i) tasks.push_back({&span, kv_head, parts.first(i), parts.size(i)});
      }
      const int queries = std::min(parts.total, kTaskQueries);
      const int length = span.start + span.count;
      const int keys = std::min(length, std::min(length, op.window) + kBlockTokens + queries);
      floats = std::max(floats, Attender<T>::scratch_floats(queries, op.head_dim, keys));
    }
    float* scratch = context.scratch.floats(floats * context.threads.count());
    context.threads.run(static_cast<int>(tasks.size()), [&](int task, int thread) {
      Attender<T>(op, tasks[task], scratch + thread * floats).run();
    });
  });
}

inline Op lower_attention(const Fields& fields) {
  const CacheLayer cache(fields, 2);
  const int kv_heads = cache.heads, head_dim = cache.head_dim;
  const Rows out = fields.rows("out");
  fields.require(out.width % (kv_heads * head_dim) == 0, "out does not hold as many query heads for each KV head");
  const Rows qkv = fields.rows("qkv", out.width + 2 * kv_heads * head_dim);
  const Rows cos_sin = fields.has("cos_sin") ? fields.rows("cos_sin") : Rows{nullptr, qkv.count, 0};
  fields.require(cos_sin.width % 2 == 0 && cos_sin.width <= head_dim, "cos_sin does not fit a head");
  const int heads = out.width / head_dim;
  const bool norms_span_heads = fields.has("head_squares");
  const Attention op{
      .qkv = qkv.data,
      .cos_sin = cos_sin.data,
      .cache = cache,
      .heads = heads,
      .kv_heads = kv_heads,
      .head_dim = head_dim,
      .rotary_dim = cos_sin.width,
      .out = out.data,
      .query_norm = fields.norm("query_norm", norms_span_heads ? heads * head_dim : head_dim),
      .key_norm = fields.norm("key_norm", norms_span_heads ? kv_heads * head_dim : head_dim),
      .head_squares = norms_span_heads ? fields.rows("head_squares") : Rows{},
      .window = fields.has("window") ? fields.integer("window") : INT32_MAX,
      .score_divisor = fields.has("scale") ? float(1 / fields.number("scale")) : std::sqrt(float(head_dim)),
      .sinks = fields.has("sinks") ? fields.vector("sinks", heads) : nullptr,
  };
  fields.require(op.window > 0, "the window is empty");

  const auto accepts = [=](const Batch& batch) {
    return qkv.hold(batch.rows()) && cos_sin.hold(batch.rows()) && out.hold(batch.rows()) && cache.holds(batch) &&
           (!norms_span_heads || op.head_squares.hold(batch.rows()));
  };
  return {accepts, [=](Context& context, const Batch& batch) { attention(context, op, batch); }};
}

}  // namespace kvbaton::ISA
