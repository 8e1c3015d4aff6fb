// Rope, the KV write and causal attention over cache blocks, read in place.
// A score is one FMA chain over dimensions and an output one chain over positions, both always
// from the rounded cache, so a token's result does not depend on which step computed its keys.
#pragma once

#include "fields.h"
#include "functions.h"

namespace kvbaton::ISA {

constexpr int kTaskQueries = 48;                  // queries that share one pass over a head's blocks
constexpr int kValueWindow = 4 * kBlockTokens;    // values that stay in L1 while all queries use them
constexpr int kLookahead = 4 * kBlockTokens;      // positions between a prefetch and its use

constexpr int vectors_at_once(int rows) { return 2 * rows <= kTileRows ? 4 : 2; }

// One layer of the cache is [block][KV head][keys, values]. A block's keys are [dimension][token], so
// that scores vectorise across keys, and its values are [token][dimension].
struct Attention {
  float* qkv;
  const float* cos_sin;
  void* cache;
  Dtype dtype;
  size_t block_stride, head_stride;
  int heads, kv_heads, head_dim;
  int rotary_dim;  // a head's first values, which are rotated
  float* out;
  Norm query_norm, key_norm;
  int window;  // the most keys that a token sees
  const float *key_scales, *value_scales;  // by KV head; only an FP8 cache has them
};

// Returns what a loaded key or value must be multiplied by.
inline float loaded_scale(const float* scales, int kv_head) { return scales ? scales[kv_head] * kE4M3Scale : 1; }

// One KV head of one sequence in one layer. Positions count from `origin`, the start of a block.
template <class T>
struct Head {
  Head(const Attention& op, const Span& span, int kv_head, int origin = 0, int context = 0)
      : blocks(span.blocks.data() + origin / kBlockTokens),
        end(round_up(context, kBlockTokens)),
        dim(op.head_dim),
        block_elements(op.block_stride),
        base(static_cast<T*>(op.cache) + kv_head * op.head_stride) {}

  T* block(int position) const { return base + blocks[position / kBlockTokens] * block_elements; }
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
  int end;  // of the last block that is read
  int dim;
  size_t block_elements;
  T* base;
};

template <class T>
void rotate_and_store(const Attention& op, const Batch& batch, int row) {
  const int dim = op.head_dim, pairs = op.rotary_dim / 2, position = batch.position(row);
  const float *cos = op.cos_sin + size_t(row) * op.rotary_dim, *sin = cos + pairs;
  float* qkv = op.qkv + size_t(row) * (op.heads + 2 * op.kv_heads) * dim;
  for (int head = 0; head < op.heads + op.kv_heads; ++head) {
    float* x = qkv + head * dim;
    if (const Norm& norm = head < op.heads ? op.query_norm : op.key_norm; norm.weights) {
      const float scale = rms_scale(x, dim, norm.epsilon);
      for (int d = 0; d < dim; ++d) x[d] = x[d] * scale * norm.weights[d];
    }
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
        narrow(k[d] / op.key_scales[kv_head], key[d * kBlockTokens]);
        narrow(v[d] / op.value_scales[kv_head], value[d]);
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

// Adds scalar(r) * vector(v) to each sum. The fewer of the two wait in registers.
template <int Rows, int Vectors, class Scalar, class Vector>
INLINE void add_products(Vec (&sums)[Rows][Vectors], const Scalar& scalar, const Vector& vector) {
  Vec held[std::min(Rows, Vectors)];
  if constexpr (Rows < Vectors) {
    UNROLL for (int r = 0; r < Rows; ++r) held[r] = splat(scalar(r));
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Vec passing = vector(v);
      UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = tile_fma(held[r], passing, sums[r][v]);
    }
  } else {
    UNROLL for (int v = 0; v < Vectors; ++v) held[v] = vector(v);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec passing = splat(scalar(r));
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = tile_fma(passing, held[v], sums[r][v]);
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

// Turns scores into unnormalised weights, and returns their sum. It may overwrite 15 floats after them.
inline float exponentiate(float* scores, int count) {
  const int padded = round_up(count, 16);
  std::fill(scores + count, scores + padded, -kInfinity);
  const Vec most = splat(max_of(scores, padded));
  return sum_of(padded, [&](int i) {
    const Vec weights = exp_up_to_88(load(scores + i) - most);
    store(scores + i, weights);
    return weights;
  });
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
      totals[i] = exponentiate(scores_ + i * stride_ + begin(i), end(i) - begin(i));
    }
    weigh_values();
    const float scale = loaded_scale(op_.value_scales, task_.kv_head);
    for (int i = 0; i < task_.count; ++i) {
      float* out = op_.out + offset(i, op_.heads);
      for (int d = 0; d < head_.dim; ++d) out[d] = sums_[i * head_.dim + d] / totals[i] * scale;
    }
  }

 private:
  int position(int i) const { return task_.span->start + (task_.first + i) / group_; }

  // Query i sees the keys [begin(i), end(i)).
  int end(int i) const { return position(i) + 1 - origin_; }
  int begin(int i) const { return std::max(0, end(i) - op_.window); }

  size_t offset(int i, int heads_per_row) const {
    const size_t row = task_.span->first_row + (task_.first + i) / group_;
    return (row * heads_per_row + task_.kv_head * group_ + (task_.first + i) % group_) * head_.dim;
  }

  void prefetch_first_keys() const {
    for (int p = 0; p < std::min(kLookahead, context_); p += kBlockTokens) {
      const T* keys = head_.key(p);
      for (int i = 0; i < kBlockTokens * head_.dim; i += kLineBytes / sizeof(T)) prefetch(keys + i);
    }
  }

  void pack_queries() {
    const float scale = loaded_scale(op_.key_scales, task_.kv_head) / std::sqrt(static_cast<float>(head_.dim));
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
  with_cache_dtype(op.dtype, [&]<class T>(T) {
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
  const Tensor& cache = fields.tensor("kv_cache");
  fields.require(cache.shape.size() == 4 && cache.shape[2] == 2 && cache.shape[3] % kBlockTokens == 0 &&
                     cache.strides[3] == 1 && cache.strides[2] == cache.shape[3],
                 "kv_cache is not [block, KV head, 2, tokens * head size]");
  const size_t blocks = cache.shape[0];
  const int kv_heads = static_cast<int>(cache.shape[1]);
  const int head_dim = static_cast<int>(cache.shape[3]) / kBlockTokens;
  const Rows out = fields.rows("out");
  fields.require(out.width % (kv_heads * head_dim) == 0, "out does not hold as many query heads for each KV head");
  const Rows qkv = fields.rows("qkv", out.width + 2 * kv_heads * head_dim);
  const Rows cos_sin = fields.rows("cos_sin");
  fields.require(cos_sin.width % 2 == 0 && cos_sin.width <= head_dim, "cos_sin does not fit a head");
  const bool is_fp8 = cache.dtype == Dtype::kE4M3;
  fields.require(fields.has("kv_scales") == is_fp8, "an FP8 cache needs kv_scales, and no other takes them");
  const Rows kv_scales = is_fp8 ? fields.rows("kv_scales", kv_heads) : Rows{};
  fields.require(!is_fp8 || kv_scales.count == 2, "kv_scales must have two rows");
  const Attention op{
      .qkv = qkv.data,
      .cos_sin = cos_sin.data,
      .cache = cache.data,
      .dtype = cache.dtype,
      .block_stride = cache.strides[0],
      .head_stride = cache.strides[1],
      .heads = out.width / head_dim,
      .kv_heads = kv_heads,
      .head_dim = head_dim,
      .rotary_dim = cos_sin.width,
      .out = out.data,
      .query_norm = fields.norm("query_norm", head_dim),
      .key_norm = fields.norm("key_norm", head_dim),
      .window = fields.has("window") ? fields.integer("window") : INT32_MAX,
      .key_scales = kv_scales.data,
      .value_scales = is_fp8 ? kv_scales.data + kv_heads : nullptr,
  };
  fields.require(op.window > 0, "the window is empty");

  const auto accepts = [=](const Batch& batch) {
    const auto in_pool = [&](const Span& span) { return all_below(span.blocks, blocks); };
    return qkv.hold(batch.rows()) && cos_sin.hold(batch.rows()) && out.hold(batch.rows()) &&
           std::all_of(batch.spans.begin(), batch.spans.end(), in_pool);
  };
  return {accepts, [=](Context& context, const Batch& batch) { attention(context, op, batch); }};
}

}  // namespace kvbaton::ISA
