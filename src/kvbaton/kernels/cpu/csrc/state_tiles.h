// The inner loop of the recurrent layers. A value head's matrix is cut into tiles of 16 columns, which do not depend
// on one another. A tile is [key][column] on every instruction set, and stays in the L1 cache from token to token.
#pragma once

#include "paged_state.h"

namespace kvbaton::ISA {

constexpr int kStateColumns = 16;  // VALUE_TILE in Python
constexpr int kStateVectors = kStateColumns / kLanes;
constexpr int kKeysPerRun = kStateRun / kStateColumns;
constexpr int kMaxKeyDim = 512;

using StateRow = Vec[kStateVectors];

// A tile may lie in several pages, so it has an address for each run.
struct StateTile {
  float* runs[kMaxKeyDim / kKeysPerRun];
};

inline void copy_state_tile(const StateTile& from, const StateTile& to, int num_runs) {
  for (int run = 0; run < num_runs; ++run) {
    if (from.runs[run] != to.runs[run]) std::copy_n(from.runs[run], kStateRun, to.runs[run]);
  }
}

// A product of a vector with a tile. Key i always goes to partial sum i % Chains, so that FMAs need not wait.
template <int Chains>
struct StateProduct {
  INLINE void add(int key, float factor, const StateRow& row) {
    StateRow& sum = sums[key % Chains];
    UNROLL for (int v = 0; v < kStateVectors; ++v) sum[v] = fma(splat(factor), row[v], sum[v]);
  }

  INLINE void total(StateRow& to) const {
    UNROLL for (int v = 0; v < kStateVectors; ++v) {
      to[v] = sums[0][v];
      UNROLL for (int chain = 1; chain < Chains; ++chain) to[v] += sums[chain][v];
    }
  }

  StateRow sums[Chains] = {};
};

constexpr int kRecallChains = 2;

// Computes key @ tile, which the delta rule needs before it can update the tile.
inline void recall(const StateTile& tile, int num_runs, const float* key, StateRow& recalled) {
  StateProduct<kRecallChains> product;
  for (int run = 0; run < num_runs; ++run, key += kKeysPerRun) {
    const float* rows = tile.runs[run];
    UNROLL for (int k = 0; k < kKeysPerRun; ++k) {
      StateRow row;
      UNROLL for (int v = 0; v < kStateVectors; ++v) row[v] = load(rows + k * kStateColumns + v * kLanes);
      product.add(k, key[k], row);
    }
  }
  product.total(recalled);
}

struct StateUpdate {
  const float *query, *key;
  const float* next_key;  // the next token's; it is null for a span's last token
  float decay;
  StateRow values;
};

// In one pass, sets `to` to decay * from + outer(key, values), and `result` to query @ to. With Recalls it also
// gives the bits of `recall` for the next key. A span's last token fetches the memory of the following tile.
template <int Chains, bool Recalls>
INLINE void update_state_tile(const StateTile& from, const StateTile& to, int num_runs, const StateUpdate& update,
                              StateRow& result, StateRow& recalled) {
  StateProduct<Chains> by_query;
  StateProduct<kRecallChains> by_next_key;
  const Vec decay = splat(update.decay);
  for (int run = 0; run < num_runs; ++run) {
    const float* old_rows = from.runs[run];
    float* new_rows = to.runs[run];
    if (!Recalls && !update.next_key) {
      UNROLL for (int k = 0; k < kKeysPerRun; ++k) prefetch(old_rows + num_runs * kStateRun + k * kStateColumns);
    }
    UNROLL for (int k = 0; k < kKeysPerRun; ++k) {
      const int index = run * kKeysPerRun + k;
      StateRow row;
      UNROLL for (int v = 0; v < kStateVectors; ++v) {
        // The decayed value is never rounded by itself, since it could be a subnormal number, which is slow.
        row[v] = fma(decay, load(old_rows + k * kStateColumns + v * kLanes), update.key[index] * update.values[v]);
      }
      by_query.add(k, update.query[index], row);
      if constexpr (Recalls) by_next_key.add(k, update.next_key[index], row);
      UNROLL for (int v = 0; v < kStateVectors; ++v) store(new_rows + k * kStateColumns + v * kLanes, row[v]);
    }
  }
  by_query.total(result);
  if constexpr (Recalls) by_next_key.total(recalled);
}

}  // namespace kvbaton::ISA
