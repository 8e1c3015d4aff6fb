// The adapters' low-rank updates, as Lora in ops.py defines them. They are computed before their matrix
// multiplication, which adds them to its sums. Each is summed in one order, whatever shares its tile.
#pragma once

#include <numeric>

#include "matmul.h"

namespace kvbaton::ISA {

constexpr int kLoraBlock = 16;  // LORA_BLOCK in Python
constexpr int kBlockVectors = kLoraBlock / kLanes;
constexpr int kLoraTileRows = kLanes == 16 ? 8 : 3;  // a tile's sums must stay in registers
constexpr int kBlocksInTask = 128;                   // of outputs

class Lora {
 public:
  // An operation that has no `lora` gives one that changes nothing.
  Lora(const Fields& fields, const Matrix& matrix) : inputs_(matrix.inputs) {
    if (!fields.has("lora.values")) return;
    const Tensor &values = fields.tensor("lora.values"), &table = fields.tensor("lora.table");
    for (int part = 0; fields.has(size_field(part)); ++part) {
      first_rows_.push_back(first_rows_.back() + fields.integer(size_field(part)));
    }
    fields.require(first_rows_.back() == matrix.expert_rows(), "the parts of lora are not those of the matrix");
    const size_t first_entry = fields.integer("lora.first_entry");
    fields.require(table.dtype == Dtype::kInt32 && table.shape.size() == 3 && table.strides[1] == 4 &&
                       first_entry + size_t(matrix.experts) * parts() <= table.shape[1],
                   "lora.table lacks this matrix");
    values_ = values.data;
    dtype_ = values.dtype;
    entries_ = static_cast<const Entry*>(table.data) + first_entry;
    slots_ = table.shape[0];
    entries_apart_ = table.shape[1];
  }

  bool accepts(const Batch& batch) const { return !entries_ || batch.adapter_slots <= slots_; }

  // The multiplications of one operation point into this, so it must outlive their run.
  using Deltas = std::vector<const float*>;

  // Computes the updates of the multiplications' rows, and sets their `deltas`.
  Deltas update(Context& context, const Batch& batch, std::span<Matmul> matmuls) const {
    if (!entries_ || !batch.adapter_slots) return {};
    const auto add_rows = [](size_t sum, const Matmul& each) { return sum + each.tiles.total; };
    Deltas deltas(std::accumulate(matmuls.begin(), matmuls.end(), size_t{0}, add_rows));
    std::vector<Tile> tiles;
    const float** own_deltas = deltas.data();
    for (Matmul& matmul : matmuls) {
      matmul.op.deltas = own_deltas;
      add_tiles(batch, matmul, own_deltas, tiles);
      own_deltas += matmul.tiles.total;
    }
    float* normalised = place(context, tiles);

    const int tasks_in_part = ceil_div(ceil_div(widest_part(), kLoraBlock), kBlocksInTask);
    const int tasks_in_tile = parts() * tasks_in_part, count = tiles.size();
    with_dtype(dtype_, [&]<class T>(T) {
      context.threads.run(count, [&](int tile, int thread) {
        shrink<T>(tiles[tile], normalised + size_t(thread) * kLoraTileRows * padded_inputs());
      });
      context.threads.run(count * tasks_in_tile, [&](int task, int) {
        const int within = task % tasks_in_tile;
        expand<T>(tiles[task / tasks_in_tile], within / tasks_in_part, within % tasks_in_part * kBlocksInTask);
      });
    });
    return deltas;
  }

 private:
  struct Entry {
    int32_t down, up, rank_blocks;
    float scale;
  };

  // A few rows of one multiplication that have the same adapter.
  struct Tile {
    const Matmul* matmul;
    const float** row_deltas;  // the multiplication's
    const Entry* entries;      // by part
    int count;
    int rows[kLoraTileRows];
    float* shrunk;  // [block of ranks of any part][row][rank in the block]
    float* deltas;  // [row][row of the matrix]
  };

  static std::string size_field(int part) { return "lora.part_sizes." + std::to_string(part); }
  int parts() const { return first_rows_.size() - 1; }
  int part_size(int part) const { return first_rows_[part + 1] - first_rows_[part]; }
  int padded_inputs() const { return round_up(inputs_, kLoraBlock); }
  int padded_outputs() const { return round_up(first_rows_.back(), kLoraBlock); }

  int widest_part() const {
    int widest = 0;
    for (int part = 0; part < parts(); ++part) widest = std::max(widest, part_size(part));
    return widest;
  }

  static int rank_blocks_before(const Entry* entries, int part) {
    return std::accumulate(entries, entries + part, 0, [](int sum, const Entry& each) { return sum + each.rank_blocks; });
  }

  void add_tiles(const Batch& batch, const Matmul& matmul, const float** row_deltas, std::vector<Tile>& tiles) const {
    std::vector<std::pair<int, int>> adapted;  // each row, after its slot
    for (int row = 0; row < matmul.tiles.total; ++row) {
      const int slot = batch.adapter_slot(matmul.tokens ? matmul.tokens[row] : row);
      if (slot >= 0) adapted.emplace_back(slot, row);
    }
    std::sort(adapted.begin(), adapted.end());
    for (auto first = adapted.begin(), end = first; first != adapted.end(); first = end) {
      const int slot = first->first;
      end = std::find_if(first, adapted.end(), [&](const auto& each) { return each.first != slot; });
      const Entry* entries = entries_ + slot * entries_apart_ + matmul.expert * parts();
      if (rank_blocks_before(entries, parts()) == 0) continue;
      const Parts runs(end - first, kLoraTileRows);
      for (int run = 0; run < runs.count; ++run) {
        Tile& tile = tiles.emplace_back(Tile{&matmul, row_deltas, entries, runs.size(run), {}, nullptr, nullptr});
        for (int r = 0; r < tile.count; ++r) tile.rows[r] = first[runs.first(run) + r].second;
      }
    }
  }

  // Gives each tile its scratch space. Returns more of that, where each thread can keep a tile's inputs.
  float* place(Context& context, std::vector<Tile>& tiles) const {
    const auto shrunk_floats = [&](const Tile& tile) {
      return tile.count * rank_blocks_before(tile.entries, parts()) * kLoraBlock;
    };
    size_t floats = size_t(context.threads.count()) * kLoraTileRows * padded_inputs();
    for (const Tile& tile : tiles) floats += shrunk_floats(tile) + size_t(tile.count) * padded_outputs();
    float* free = context.lora_scratch.floats(floats);
    for (Tile& tile : tiles) {
      tile.shrunk = free;
      tile.deltas = tile.shrunk + shrunk_floats(tile);
      free = tile.deltas;
      for (int r = 0; r < tile.count; ++r, free += padded_outputs()) tile.row_deltas[tile.rows[r]] = free;
    }
    return free;
  }

  template <class T>
  const T* values_at(int32_t start) const {
    return static_cast<const T*>(values_) + size_t(start) * kLoraBlock;
  }

  // Computes `scale * down @ x` for every part.
  template <class T>
  void shrink(const Tile& tile, float* x) const {
    const Matmul& matmul = *tile.matmul;
    for (int r = 0; r < tile.count; ++r) {
      const InputRow row(matmul.op, matmul.input(tile.rows[r]));
      for (int k = 0; k < padded_inputs(); k += kLanes) {
        store(x + (k / kLoraBlock * tile.count + r) * kLoraBlock + k % kLoraBlock, row.at(k));
      }
    }
    float* to = tile.shrunk;
    with_count<kLoraTileRows>(tile.count, [&](auto rows) {
      for (const Entry& entry : std::span(tile.entries, parts())) {
        for (int block = 0; block < entry.rank_blocks; ++block, to += rows * kLoraBlock) {
          Vec sums[rows][kBlockVectors];
          multiply_block<rows>(x, values_at<T>(entry.down + block * inputs_), inputs_, sums);
          for (int r = 0; r < rows; ++r) {
            for (int v = 0; v < kBlockVectors; ++v) store(to + r * kLoraBlock + v * kLanes, sums[r][v] * entry.scale);
          }
        }
      }
    });
  }

  // Computes some blocks of one part's outputs from the result of `shrink`. Without an update they are zeros.
  template <class T>
  void expand(const Tile& tile, int part, int first_block) const {
    const Entry& entry = tile.entries[part];
    const int rank = entry.rank_blocks * kLoraBlock, size = part_size(part);
    const int end_block = std::min(first_block + kBlocksInTask, ceil_div(size, kLoraBlock));
    const float* shrunk = tile.shrunk + rank_blocks_before(tile.entries, part) * tile.count * kLoraBlock;
    float* const deltas = tile.deltas + first_rows_[part];
    const size_t rows_apart = padded_outputs();
    const T* const up = values_at<T>(entry.up);
    with_count<kLoraTileRows>(tile.count, [&](auto count) {
      constexpr int rows = decltype(count)::value;
      for (int block = first_block; block < end_block; ++block) {
        Vec sums[rows][kBlockVectors];
        multiply_block<rows>(shrunk, up + size_t(block) * rank * kLoraBlock, rank, sums);
        UNROLL for (int r = 0; r < rows; ++r) {
          UNROLL for (int v = 0; v < kBlockVectors; ++v) {
            const int column = block * kLoraBlock + v * kLanes;
            if (column < size) store_some(deltas + r * rows_apart + column, size - column, sums[r][v]);
          }
        }
      }
    });
  }

  // Multiplies x, as [block of inputs][row][input in the block], by weights that are [input][kLoraBlock].
  // Even and odd inputs have a sum each, or few rows would leave each FMA waiting for the one before.
  template <int Rows, class T>
  static INLINE void multiply_block(const float* x, const T* weights, int inputs, Vec (&sums)[Rows][kBlockVectors]) {
    Vec halves[2][Rows][kBlockVectors] = {};
    const auto add = [&](int k, Vec (&half)[Rows][kBlockVectors]) {
      Vec loaded[kBlockVectors];
      UNROLL for (int v = 0; v < kBlockVectors; ++v) loaded[v] = load(weights + k * kLoraBlock + v * kLanes);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec value = splat(x[r * kLoraBlock + k]);
        UNROLL for (int v = 0; v < kBlockVectors; ++v) half[r][v] = tile_fma(value, loaded[v], half[r][v]);
      }
    };
    for (; inputs >= kLoraBlock; inputs -= kLoraBlock, x += Rows * kLoraBlock, weights += kLoraBlock * kLoraBlock) {
      const char* ahead = reinterpret_cast<const char*>(weights) + kPrefetchBytes;
      UNROLL for (size_t at = 0; at < kLoraBlock * kLoraBlock * sizeof(T); at += kLineBytes) __builtin_prefetch(ahead + at);
      UNROLL for (int k = 0; k < kLoraBlock; k += 2) {
        add(k, halves[0]);
        add(k + 1, halves[1]);
      }
    }
    for (int k = 0; k < inputs; ++k) add(k, halves[0]);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kBlockVectors; ++v) sums[r][v] = halves[0][r][v] + halves[1][r][v];
    }
  }

  static constexpr int kPrefetchBytes = 4096;

  int inputs_;
  std::vector<int> first_rows_{0};  // of each part, and one more for the end
  const void* values_ = nullptr;
  Dtype dtype_ = Dtype::kFloat32;
  const Entry* entries_ = nullptr;  // this matrix's, for slot 0
  int slots_ = 0;
  size_t entries_apart_ = 0;  // from one slot to the next
};

}  // namespace kvbaton::ISA
