// The indexer of sparse attention: it caches a small key for each token, scores all keys, and chooses the best.
// A task is one tile of one row's keys, with a key in each lane, so a single decoding row keeps every thread busy.
// A head's product is one FMA chain over dimensions, and a score is one chain over heads.
#pragma once

#include "cache.h"
#include "chosen.h"

namespace kvbaton::ISA {

// The sums of this many heads and vectors of keys fill the registers, and real models' heads leave no remainder.
constexpr int kIndexHeads = 2 * kTileRows / 3, kIndexVectors = 3;
constexpr int kIndexBlocks = 3, kIndexTile = kIndexBlocks * kBlockTokens;  // a tile's blocks, and its keys
constexpr int kMinSelectedKeys = 1024;  // a shorter part of a row is not worth another thread's selection

// A block of the cache is [dimension][token].
struct Indexer {
  CacheLayer cache;
  Rows queries, key, head_weights;
  const float *norm_weight, *norm_bias;
  float epsilon;
  Rotation rotation;
  Chosen out;

  int heads() const { return head_weights.width; }
  int dim() const { return cache.head_dim; }
  int block_values() const { return dim() * kBlockTokens; }

  void* block(const Span& span, int position) const {
    return static_cast<char*>(cache.data) + *cache.table(span, position) * cache.block_stride * dtype_bytes(cache.dtype);
  }

  // Rotates a head's first values in place. `spare` has room for them.
  void rotate(float* x, int row, float* spare) const {
    rotation.apply(x, row, [&](int d, float value) { spare[d] = value; });
    std::copy_n(spare, rotation.dim(), x);
  }
};

inline void normalize_index_key(const Indexer& op, int row, float* key) {
  const int dim = op.dim();
  const float* x = op.key.data + size_t(row) * dim;
  const float mean = sum_of(dim, [&](int i) { return load_some(x + i, dim - i, 0); }) / dim;
  for (int d = 0; d < dim; ++d) key[d] = x[d] - mean;
  const float scale = rms_scale(key, dim, op.epsilon);
  for (int d = 0; d < dim; ++d) key[d] = key[d] * scale * op.norm_weight[d] + op.norm_bias[d];
}

// Caches the row's key, and rotates its queries if it is to score. `scratch` has room for two keys.
inline void prepare_index_row(const Indexer& op, const Batch& batch, int row, float* scratch) {
  const int dim = op.dim(), position = batch.position(row);
  float *key = scratch, *spare = scratch + dim;
  normalize_index_key(op, row, key);
  op.rotate(key, row, spare);
  const float divisor = op.cache.key_scales ? op.cache.key_scales[0] : 1;
  with_cache_dtype(op.cache.dtype, [&]<class T>(T) {
    T* cached = static_cast<T*>(op.block(batch.spans[batch.span_of_row[row]], position)) + position % kBlockTokens;
    for (int d = 0; d < dim; ++d) narrow(key[d] / divisor, cached[d * kBlockTokens]);
    if constexpr (std::is_same_v<T, E4M3>) {
      const bool has_nan = std::any_of(key, key + dim, [](float value) { return std::isnan(value); });
      if (has_nan) cached[0] = kE4M3Nan;  // only here does widen_block look for it
    }
  });
  if (position < op.out.top_k) return;
  float* queries = op.queries.data + size_t(row) * op.queries.width;
  for (int head = 0; head < op.heads(); ++head) op.rotate(queries + head * dim, row, spare);
}

// Ranks one tile of a row's keys. A lane past the row's own key holds anything, and nobody reads its rank.
class IndexScorer {
 public:
  // `widened` has room for a tile's keys.
  IndexScorer(const Indexer& op, const Batch& batch, int row, int first_key, float* widened)
      : op_(op), span_(batch.spans[batch.span_of_row[row]]), position_(batch.position(row)), first_key_(first_key),
        queries_(op.queries.data + size_t(row) * op.queries.width),
        weights_(op.head_weights.data + size_t(row) * op.heads()), widened_(widened) {}

  void run(uint32_t* ranks) const {
    for (int b = 0; b < kIndexBlocks; ++b) {
      with_cache_dtype(op_.cache.dtype, [&]<class T>(T) { widen_block<T>(b); });
    }
    constexpr int kKeys = kIndexVectors * kLanes;
    const int passes = kIndexTile / kKeys * ceil_div(op_.heads(), kIndexHeads);
    int pass = 0;
    for (int key = 0; key < kIndexTile; key += kKeys) {
      Vec scores[kIndexVectors] = {};
      for (int head = 0; head < op_.heads(); head += kIndexHeads) {
        prefetch_next_tile(pass++, passes);
        add_heads(head, key, scores);
      }
      for (int v = 0; v < kIndexVectors; ++v) {
        const Bits rank = rank_of(scores[v]);
        std::memcpy(ranks + key + v * kLanes, &rank, sizeof rank);
      }
    }
  }

 private:
  // Counts from the tile's first block. The row's last block stands in for those beyond it.
  const void* block(int b) const { return op_.block(span_, std::min(first_key_ + b * kBlockTokens, position_)); }

  template <class T>
  void widen_block(int b) const {
    const T* from = static_cast<const T*>(block(b));
    const int values = op_.block_values();
    float* to = widened_ + b * values;
    for (int i = 0; i < values; i += kLanes) store(to + i, load(from + i));
    if constexpr (std::is_same_v<T, E4M3>) {
      for (int key = 0; key < kBlockTokens; ++key) {
        if (from[key].bits == kE4M3Nan.bits) to[key] = NAN;
      }
    }
  }

  // Each pass over the dimensions fetches a share, so that the arithmetic hides the wait.
  void prefetch_next_tile(int pass, int passes) const {
    const int lines = op_.block_values() * dtype_bytes(op_.cache.dtype) / kLineBytes;
    const int first = lines * pass / passes, end = lines * (pass + 1) / passes;
    for (int b = kIndexBlocks; b < 2 * kIndexBlocks; ++b) {
      const char* ahead = static_cast<const char*>(block(b));
      for (int line = first; line < end; ++line) prefetch(ahead + line * kLineBytes);
    }
  }

  __attribute__((noinline)) void add_heads(int first_head, int first_key, Vec* scores) const {
    const int dim = op_.dim(), heads = std::min(kIndexHeads, op_.heads() - first_head);
    const float *queries[kIndexHeads], *keys[kIndexVectors];
    UNROLL for (int h = 0; h < kIndexHeads; ++h) queries[h] = queries_ + (first_head + std::min(h, heads - 1)) * dim;
    UNROLL for (int v = 0; v < kIndexVectors; ++v) {
      const int key = first_key + v * kLanes;
      keys[v] = widened_ + key / kBlockTokens * op_.block_values() + key % kBlockTokens;
    }
    Vec products[kIndexHeads][kIndexVectors] = {};
    _Pragma("GCC unroll 2") for (ptrdiff_t d = 0; d < dim; ++d) {
      add_products(products, [&](int h) { return queries[h][d]; }, [&](int v) { return load(keys[v] + d * kBlockTokens); });
    }
    UNROLL for (int h = 0; h < kIndexHeads; ++h) {
      if (h >= heads) break;
      const Vec weight = splat(weights_[first_head + h]), zero = {};
      UNROLL for (int v = 0; v < kIndexVectors; ++v) {
        scores[v] = fma(weight, products[h][v] < zero ? zero : products[h][v], scores[v]);
      }
    }
  }

  const Indexer& op_;
  const Span& span_;
  const int position_, first_key_;
  const float *const queries_, *const weights_;
  float* const widened_;
};

// `ranks` has the tiles of all `rows`, and `first_tiles` says where each row's begin.
inline void select_keys(Threads& threads, const Indexer& op, const Batch& batch, std::span<const int> rows,
                        const uint32_t* ranks, std::span<const int> first_tiles) {
  struct Task { int index, part; };  // the index is among `rows`
  std::vector<TopK> selections;
  std::vector<Task> tasks;
  const int num_rows = static_cast<int>(rows.size());
  for (int i = 0; i < num_rows; ++i) {
    const int keys = batch.position(rows[i]) + 1;
    const int parts = std::min(threads.count() / num_rows, ceil_div(keys, kMinSelectedKeys));
    selections.emplace_back(ranks + size_t(first_tiles[i]) * kIndexTile, keys, op.out.top_k, parts);
    for (int part = 0; part < selections[i].parts(); ++part) tasks.push_back({i, part});
  }
  const int num_tasks = static_cast<int>(tasks.size());
  for (int bits = 0; bits < 32; bits += TopK::kDigitBits) {
    threads.run(num_tasks, [&](int task, int) { selections[tasks[task].index].count(tasks[task].part); });
    for (TopK& selection : selections) selection.settle();
  }
  threads.run(num_tasks, [&](int task, int) {
    const auto [index, part] = tasks[task];
    selections[index].write(part, op.out.of(rows[index]));
  });
}

// There are at most as many rows as threads, which bounds the memory that their scores take.
inline void choose_keys(Context& context, const Indexer& op, const Batch& batch, std::span<const int> rows) {
  std::vector<int> first_tiles = {0};
  for (const int row : rows) first_tiles.push_back(first_tiles.back() + ceil_div(batch.position(row) + 1, kIndexTile));
  const int tiles = first_tiles.back();
  const size_t tile_floats = kIndexBlocks * op.block_values(), all_widened = tile_floats * context.threads.count();
  float* widened = context.scratch.floats(all_widened + size_t(tiles) * kIndexTile);
  uint32_t* ranks = reinterpret_cast<uint32_t*>(widened + all_widened);
  context.threads.run(tiles, [&](int tile, int thread) {
    const size_t i = std::upper_bound(first_tiles.begin(), first_tiles.end(), tile) - first_tiles.begin() - 1;
    const IndexScorer scorer(op, batch, rows[i], (tile - first_tiles[i]) * kIndexTile, widened + thread * tile_floats);
    scorer.run(ranks + size_t(tile) * kIndexTile);
  });
  select_keys(context.threads, op, batch, rows, ranks, first_tiles);
}

inline void indexer(Context& context, const Indexer& op, const Batch& batch) {
  const size_t threads = context.threads.count(), floats = round_up(2 * op.dim(), kLineBytes / sizeof(float));
  float* scratch = context.scratch.floats(floats * threads);
  context.threads.run(batch.rows(), [&](int row, int thread) {
    prepare_index_row(op, batch, row, scratch + thread * floats);
  });

  std::vector<int> rows;  // those that have to choose
  for (int row = 0; row < batch.rows(); ++row) {
    if (batch.position(row) >= op.out.top_k) rows.push_back(row);
  }
  for (size_t first = 0; first < rows.size(); first += threads) {
    choose_keys(context, op, batch, std::span(rows).subspan(first, std::min(threads, rows.size() - first)));
  }
}

inline Op lower_indexer(const Fields& fields) {
  const CacheLayer cache(fields, 1);
  fields.require(cache.heads == 1, "the cache of index keys has one head");
  const Rows head_weights = fields.rows("head_weights");
  const Indexer op{
      .cache = cache,
      .queries = fields.rows("queries", head_weights.width * cache.head_dim),
      .key = fields.rows("key", cache.head_dim),
      .head_weights = head_weights,
      .norm_weight = fields.vector("norm_weight", cache.head_dim),
      .norm_bias = fields.vector("norm_bias", cache.head_dim),
      .epsilon = float(fields.number("epsilon")),
      .rotation = {fields.rows("cos_sin"), fields.flag("interleaved")},
      .out = Chosen::from(fields, "out"),
  };
  fields.require(op.rotation.dim() % 2 == 0 && op.rotation.dim() <= op.dim(), "cos_sin does not fit a key");

  const auto accepts = [=](const Batch& batch) {
    const size_t rows = batch.rows();
    return op.queries.hold(rows) && op.key.hold(rows) && head_weights.hold(rows) && op.rotation.cos_sin.hold(rows) &&
           op.out.hold(rows) && cache.holds(batch);
  };
  return {accepts, [=](Context& context, const Batch& batch) { indexer(context, op, batch); }};
}

}  // namespace kvbaton::ISA
