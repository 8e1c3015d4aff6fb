// One layer of the KV pool, as CacheOp in ops.py describes it, and what every kind of attention does with it.
#pragma once

#include "fields.h"
#include "functions.h"

namespace kvbaton::ISA {

// It is [block][KV head][keys, values][tokens * head size], and a latent cache has only keys.
struct CacheLayer {
  CacheLayer(const Fields& fields, size_t vectors_per_head)
      : group(fields.integer("cache_group")), groups(fields.integer("num_cache_groups")) {
    const Tensor& cache = fields.tensor("kv_cache");
    fields.require(cache.shape.size() == 4 && cache.shape[2] == vectors_per_head && cache.shape[3] % kBlockTokens == 0 &&
                       cache.strides[3] == 1 && (vectors_per_head == 1 || cache.strides[2] == cache.shape[3]),
                   "kv_cache is not [block, KV head, keys or values, tokens * head size]");
    fields.require(group >= 0 && group < groups, "there is no such cache group");
    data = cache.data;
    dtype = cache.dtype;
    blocks = cache.shape[0];
    block_stride = cache.strides[0];
    head_stride = cache.strides[1];
    heads = static_cast<int>(cache.shape[1]);
    head_dim = static_cast<int>(cache.shape[3]) / kBlockTokens;

    const bool is_fp8 = dtype == Dtype::kE4M3;
    fields.require(fields.has("kv_scales") == is_fp8, "an FP8 cache needs kv_scales, and no other takes them");
    if (!is_fp8) return;
    const Rows scales = fields.rows("kv_scales", heads);
    fields.require(scales.count == 2, "kv_scales must have two rows");
    key_scales = scales.data;
    value_scales = scales.data + heads;
  }

  // Says whether every span has this group's blocks, and they are in the pool.
  bool holds(const Batch& batch) const {
    return std::all_of(batch.spans.begin(), batch.spans.end(), [&](const Span& span) {
      const size_t needed = size_t(ceil_div(span.start + span.count, kBlockTokens)) * groups;
      return span.blocks.size() >= needed && all_below(span.blocks, blocks);
    });
  }

  // Returns the span's entry for the block of a position. The next block's is `groups` further on.
  const int32_t* table(const Span& span, int position) const {
    return span.blocks.data() + position / kBlockTokens * groups + group;
  }

  int group, groups;
  void* data;
  Dtype dtype;
  size_t blocks, block_stride, head_stride;
  int heads, head_dim;
  const float *key_scales = nullptr, *value_scales = nullptr;  // by KV head; only an FP8 cache has them
};

// Rope, with pairs as LatentAttention in ops.py describes them.
struct Rotation {
  Rows cos_sin;
  bool interleaved;

  int dim() const { return cos_sin.width; }

  // Calls write(d, value) for each rotated value.
  template <class Write>
  void apply(const float* x, int row, const Write& write) const {
    const int pairs = dim() / 2;
    const float *cos = cos_sin.data + size_t(row) * dim(), *sin = cos + pairs;
    for (int i = 0; i < pairs; ++i) {
      const float a = x[interleaved ? 2 * i : i], b = x[interleaved ? 2 * i + 1 : pairs + i];
      write(i, a * cos[i] - b * sin[i]);
      write(pairs + i, b * cos[i] + a * sin[i]);
    }
  }
};

// Returns what a loaded key or value must be multiplied by.
inline float loaded_scale(const float* scales, int kv_head) { return scales ? scales[kv_head] * kE4M3Scale : 1; }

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

}  // namespace kvbaton::ISA
