// Multi-head latent attention in its absorbed form: all heads share one key, whose first values are also the value.
// A task is some heads of one token, with a head in each lane, so a prompt and a decode step run the same code.
// Tiles count from the first key that a token sees. A score is one FMA chain over dimensions, and an output one over keys.
#pragma once

#include "cache.h"
#include "chosen.h"

namespace kvbaton::ISA {

// A tile's keys are widened once, into squares of this many keys and dimensions, which fit the L1 cache.
constexpr int kSquare = 3 * kBlockTokens;

// A block of the cache is [token][dimension].
struct LatentAttention {
  CacheLayer cache;
  Rows absorbed, queries, latent, out;
  Norm norm;
  Rotation rotation;
  float scale;
  std::span<const float> position_scales;
  int positions_per_scale;
  Chosen chosen;

  int rotary_dim() const { return rotation.dim(); }
  int latent_dim() const { return cache.head_dim - rotary_dim(); }
  int heads() const { return out.width / latent_dim(); }

  float scale_at(int position) const {
    if (position_scales.empty()) return scale;
    return scale * position_scales[std::min<size_t>(position / positions_per_scale, position_scales.size() - 1)];
  }

  template <class T>
  T* key(const Span& span, int position) const {
    T* block = static_cast<T*>(cache.data) + *cache.table(span, position) * cache.block_stride;
    return block + position % kBlockTokens * cache.head_dim;
  }

  // Calls write(d, value) for each of the rotated values, which follow a latent.
  template <class Write>
  void rotate(const float* x, int row, const Write& write) const {
    rotation.apply(x, row, [&, first = latent_dim()](int d, float value) { write(first + d, value); });
  }
};

// The keys that one token attends to: all up to its own, or those that an indexer chose.
struct SeenKeys {
  SeenKeys(const Chosen& chosen, int row, int own)
      : positions(own < chosen.top_k ? nullptr : chosen.of(row)), own(own), count(std::min(own + 1, chosen.top_k)) {}

  // No check of the batch covers the list, so even a wrong entry must stay within the sequence.
  int position(int key) const { return positions ? std::min<uint32_t>(positions[key], own) : key; }

  const int32_t* positions;
  int own, count;
};

template <class T>
void store_latent(const LatentAttention& op, const Batch& batch, int row) {
  const float* latent = op.latent.data + size_t(row) * op.latent.width;
  T* key = op.key<T>(batch.spans[batch.span_of_row[row]], batch.position(row));
  const float divisor = op.cache.key_scales ? op.cache.key_scales[0] : 1;
  bool has_nan = false;
  const auto write = [&](int d, float value) {
    narrow(value / divisor, key[d]);
    has_nan |= std::isnan(value);
  };
  const int latent_dim = op.latent_dim();
  const float scale = rms_scale(latent, latent_dim, op.norm.epsilon);
  for (int d = 0; d < latent_dim; ++d) write(d, latent[d] * scale * op.norm.weights[d]);
  op.rotate(latent + latent_dim, row, write);
  if constexpr (std::is_same_v<T, E4M3>) {
    if (has_nan) key[0] = kE4M3Nan;  // only here does widen_keys look for it
  }
}

// Widens `count` keys into `squares`, which is [square][key][dimension].
template <class T>
void widen_keys(const LatentAttention& op, const Span& span, SeenKeys seen, int first, int count, float* squares) {
  const int dim = op.cache.head_dim;
  for (int k = 0; k < count; ++k) {
    const T* key = op.key<T>(span, seen.position(first + k));
    const T* ahead = op.key<T>(span, seen.position(std::min(first + k + kBlockTokens, seen.count - 1)));
    for (int d = 0; d < dim; d += kLineBytes / sizeof(T)) prefetch(ahead + d);
    float* to = squares + k * kSquare;
    int d = 0;
    for (; d + kSquare <= dim; d += kSquare, to += kSquare * kSquare) {
      UNROLL for (int i = 0; i < kSquare; i += kLanes) store(to + i, load(key + d + i));
    }
    for (; d + kLanes <= dim; d += kLanes, to += kLanes) store(to, load(key + d));
    for (; d < dim; ++d, ++to) *to = widen(key[d]);
    if constexpr (std::is_same_v<T, E4M3>) {
      if (key[0].bits == kE4M3Nan.bits) squares[k * kSquare] = NAN;
    }
  }
}

// Attends for up to Vectors * kLanes heads of one token, with an online softmax over the tiles.
template <int Vectors>
class LatentAttender {
 public:
  static constexpr int kHeads = Vectors * kLanes;

  static size_t scratch_floats(int dim) { return size_t(round_up(dim, kSquare)) * (kSquare + 2 * kHeads); }

  LatentAttender(const LatentAttention& op, const Batch& batch, int row, int first_head, float* scratch)
      : op_(op), span_(batch.spans[batch.span_of_row[row]]), row_(row), position_(batch.position(row)),
        first_head_(first_head), heads_(std::min(kHeads, op.heads() - first_head)), dim_(op.cache.head_dim),
        latent_dim_(op.latent_dim()), squares_(scratch),
        queries_(reinterpret_cast<Lanes*>(scratch + round_up(dim_, kSquare) * kSquare)),
        sums_(queries_ + round_up(dim_, kSquare)) {}

  void run() {
    pack_queries();
    std::memset(sums_, 0, round_up(latent_dim_, kSquare) * sizeof(Lanes));
    std::fill_n(best_, Vectors, splat(-kInfinity));
    const SeenKeys seen(op_.chosen, row_, position_);
    for (int first = 0; first < seen.count; first += kSquare) {
      const int count = std::min(kSquare, seen.count - first);
      with_cache_dtype(op_.cache.dtype, [&]<class T>(T) { widen_keys<T>(op_, span_, seen, first, count, squares_); });
      score(count);
      exponentiate(count);
      weigh_values(count);
    }
    write_out();
  }

 private:
  using Lanes = Vec[Vectors];  // a value for each head
  static constexpr int kRows = Vectors == 1 ? 12 : kTileRows;
  static_assert(kSquare % kRows == 0);

  // Sets sums[r] to sums[r] * factors + the sum over steps of square[r * RowStride + step * StepStride] * lanes[step].
  // Rows beyond the last key or dimension hold anything, and nobody reads their sums.
  template <int RowStride, int StepStride>
  static __attribute__((noinline)) void add_tile(const float* square, const Lanes* lanes, int steps, const Vec* factors,
                                                 Lanes* sums) {
    Vec held[kRows][Vectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) held[r][v] = factors ? sums[r][v] * factors[v] : sums[r][v];
    }
    // If GCC unrolls this loop, it stores `held` to the stack in every round.
    for (const Lanes* end = lanes + steps; lanes < end; ++lanes, square += StepStride) {
      add_products(held, [&](int r) { return square[r * RowStride]; }, [&](int v) { return (*lanes)[v]; });
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = held[r][v];
    }
  }

  void pack_queries() {
    if (heads_ < kHeads) std::memset(queries_, 0, dim_ * sizeof(Lanes));
    const float scale = op_.scale_at(position_) * loaded_scale(op_.cache.key_scales, 0);
    const int query_dim = op_.queries.width / op_.heads();
    for (int lane = 0; lane < heads_; ++lane) {
      const int head = first_head_ + lane;
      float* to = reinterpret_cast<float*>(queries_) + lane;
      const auto write = [&](int d, float value) { to[d * kHeads] = value * scale; };
      const float* absorbed = op_.absorbed.data + size_t(row_) * op_.absorbed.width + head * latent_dim_;
      for (int d = 0; d < latent_dim_; ++d) write(d, absorbed[d]);
      const float* query_end = op_.queries.data + size_t(row_) * op_.queries.width + (head + 1) * query_dim;
      op_.rotate(query_end - op_.rotary_dim(), row_, write);
    }
  }

  void score(int count) {
    std::memset(weights_, 0, sizeof weights_);
    for (int d = 0; d < dim_; d += kSquare) {
      const int steps = std::min(kSquare, dim_ - d);
      for (int k = 0; k < count; k += kRows) {
        add_tile<kSquare, 1>(squares_ + (d + k) * kSquare, queries_ + d, steps, nullptr, weights_ + k);
      }
    }
  }

  void exponentiate(int count) {
    for (int v = 0; v < Vectors; ++v) {
      Vec best = best_[v];
      for (int k = 0; k < count; ++k) best = weights_[k][v] > best ? weights_[k][v] : best;
      Vec total = {};
      for (int k = 0; k < count; ++k) {
        weights_[k][v] = exp_up_to_88(weights_[k][v] - best);
        total += weights_[k][v];
      }
      rescale_[v] = exp_up_to_88(best_[v] - best);
      totals_[v] = fma(totals_[v], rescale_[v], total);
      best_[v] = best;
    }
  }

  void weigh_values(int count) {
    for (int d = 0; d < latent_dim_; d += kRows) {
      const float* square = squares_ + d / kSquare * kSquare * kSquare;
      add_tile<1, kSquare>(square + d % kSquare, weights_, count, rescale_, sums_ + d);
    }
  }

  void write_out() {
    for (int v = 0; v < Vectors; ++v) {
      const Vec factor = loaded_scale(op_.cache.key_scales, 0) / totals_[v];
      for (int d = 0; d < latent_dim_; ++d) sums_[d][v] *= factor;
    }
    for (int lane = 0; lane < heads_; ++lane) {
      const float* from = reinterpret_cast<const float*>(sums_) + lane;
      float* to = op_.out.data + size_t(row_) * op_.out.width + (first_head_ + lane) * latent_dim_;
      for (int d = 0; d < latent_dim_; ++d) to[d] = from[d * kHeads];
    }
  }

  const LatentAttention& op_;
  const Span& span_;
  const int row_, position_, first_head_, heads_, dim_, latent_dim_;
  float* const squares_;
  Lanes *const queries_, *const sums_;  // by dimension
  Lanes weights_[kSquare];              // by key of the tile; they begin as scores
  Lanes best_, totals_ = {};
  Lanes rescale_;  // what the latest tile's best score does to the earlier sums
};

template <int Vectors>
void attend_to_latents(Context& context, const LatentAttention& op, const Batch& batch) {
  using Task = LatentAttender<Vectors>;
  const int tasks_per_row = ceil_div(op.heads(), Task::kHeads);
  const size_t floats = Task::scratch_floats(op.cache.head_dim);
  float* scratch = context.scratch.floats(floats * context.threads.count());
  context.threads.run(batch.rows() * tasks_per_row, [&](int task, int thread) {
    Task(op, batch, task / tasks_per_row, task % tasks_per_row * Task::kHeads, scratch + thread * floats).run();
  });
}

inline void latent_attention(Context& context, const LatentAttention& op, const Batch& batch) {
  with_cache_dtype(op.cache.dtype, [&]<class T>(T) {
    context.threads.run(batch.rows(), [&](int row, int) { store_latent<T>(op, batch, row); });
  });
  // Two vectors of heads share the widening of the keys, unless that would leave lanes or threads idle.
  const int vectors = ceil_div(op.heads(), kLanes);
  if (vectors % 2 == 0 && batch.rows() * vectors / 2 >= context.threads.count()) attend_to_latents<2>(context, op, batch);
  else attend_to_latents<1>(context, op, batch);
}

inline Op latent_attention_to(const Chosen& chosen, const Fields& fields) {
  const CacheLayer cache(fields, 1);
  fields.require(cache.heads == 1, "a latent cache has one head");
  const Rows cos_sin = fields.rows("cos_sin");
  const int latent_dim = cache.head_dim - cos_sin.width;
  fields.require(cos_sin.width % 2 == 0 && latent_dim > 0, "cos_sin does not fit a key");
  const Rows out = fields.rows("out");
  fields.require(out.width > 0 && out.width % latent_dim == 0, "out does not hold a latent for each head");
  std::span<const float> position_scales;
  if (fields.has("position_scales")) {
    const size_t count = fields.tensor("position_scales").shape.at(0);
    position_scales = {fields.vector("position_scales", count), count};
  }
  const LatentAttention op{
      .cache = cache,
      .absorbed = fields.rows("absorbed", out.width),
      .queries = fields.rows("queries"),
      .latent = fields.rows("latent", cache.head_dim),
      .out = out,
      .norm = fields.norm("norm", latent_dim),
      .rotation = {cos_sin, fields.flag("interleaved")},
      .scale = float(fields.number("scale")),
      .position_scales = position_scales,
      .positions_per_scale = fields.integer("positions_per_scale"),
      .chosen = chosen,
  };
  fields.require(op.norm.weights, "norm is missing");
  fields.require(op.positions_per_scale > 0, "positions_per_scale is not positive");
  fields.require(op.queries.width % op.heads() == 0 && op.queries.width / op.heads() >= cos_sin.width,
                 "queries does not hold each head's values to rotate");

  const auto accepts = [=](const Batch& batch) {
    const size_t rows = batch.rows();
    return op.absorbed.hold(rows) && op.queries.hold(rows) && op.latent.hold(rows) && cos_sin.hold(rows) &&
           out.hold(rows) && chosen.hold(rows) && cache.holds(batch);
  };
  return {accepts, [=](Context& context, const Batch& batch) { latent_attention(context, op, batch); }};
}

inline Op lower_latent_attention(const Fields& fields) { return latent_attention_to(Chosen{}, fields); }

}  // namespace kvbaton::ISA
