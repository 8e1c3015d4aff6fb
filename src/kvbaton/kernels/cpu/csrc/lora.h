// Matrix multiplications with the adapters' low-rank updates, as Lora in ops.py defines them.
// `down` is applied beside the packing of the rows. `up` is applied panel by panel, just before the task that
// adds the result, so that this stays in the cache. Each sum has one order, whatever rows share its loop.
#pragma once

#include <algorithm>

#include "matmul.h"

namespace kvbaton::ISA {

constexpr int kLoraBlock = 16;  // LORA_BLOCK in Python
constexpr int kBlockVectors = kLoraBlock / kLanes;
constexpr int kRunRows = kLanes == 16 ? 12 : 3;  // a run's sums must stay in registers
constexpr int kDownAheadBytes = 4096;

// With bfloat16 activations, both factors are multiplied as pairs.h says, two inputs in each step.
template <class T>
constexpr int kLoraSteps = kIsPair<T> ? kLoraBlock / 2 : kLoraBlock;  // for a block of inputs

// Returns inputs as `add_lora_step` reads them. Pairs fill only the first half of the vector.
template <class T>
INLINE Vec lora_operand(Vec x) {
  if constexpr (std::is_same_v<T, Pair>) return to_pairs(x, Vec{});
  else if constexpr (std::is_same_v<T, EmulatedPair>) return round_to_bfloat16(x);
  else return x;
}

// `x` is one block of inputs, as [row][kLoraBlock], and `factor` is [step][kLoraBlock].
template <int Rows, int Vectors, class T>
INLINE void add_lora_step(const float* x, const T* factor, int step, Vec (&sums)[Rows][Vectors]) {
  UNROLL for (int v = 0; v < Vectors; ++v) {
    const auto add = [&](int k, Vec weights) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = multiply_add<T>(splat(x[r * kLoraBlock + k]), weights, sums[r][v]);
    };
    const T* from = factor + step * kLoraBlock + v * kLanes;
    if constexpr (std::is_same_v<T, EmulatedPair>) {
      add(2 * step + 1, odd_of(load_pairs(from)));
      add(2 * step, even_of(load_pairs(from)));
    } else if constexpr (std::is_same_v<T, Pair>) {
      add(step, load_pairs(from));
    } else {
      add(step, load(from));
    }
  }
}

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
    if (fields.flag("lora.in_pairs")) dtype_ = fields.flag("has_pair_instruction") ? Dtype::kPairs : Dtype::kEmulatedPairs;
    entries_ = static_cast<const Entry*>(table.data) + first_entry;
    slots_ = table.shape[0];
    entries_apart_ = table.shape[1];
  }

  bool accepts(const Batch& batch) const { return !entries_ || batch.adapter_slots <= slots_; }
  bool applies_to(const Batch& batch) const { return entries_ && batch.adapter_slots; }

  // Does what multiply_together does, and adds the updates.
  void multiply(Context& context, const Batch& batch, std::span<Matmul> matmuls) const {
    if (!applies_to(batch)) return multiply_together(context, matmuls);
    std::vector<std::vector<Run>> runs;
    std::vector<FirstTask> first_tasks;
    size_t shrunk_floats = 0, thread_floats = size_t(kRunRows) * padded_inputs();
    for (const Matmul& matmul : matmuls) {
      for (Run& run : runs.emplace_back(find_runs(batch, matmul))) {
        run.shrunk_at = shrunk_floats;
        shrunk_floats += run.count * rank_before(run.entries, parts());
      }
      add_first_tasks(matmul, runs.back(), first_tasks);
      thread_floats = std::max(thread_floats, size_t(matmul.group) * tiles_in_pass(matmul.op.matrix) * kTileRows * kPanel);
    }
    thread_floats = round_up(thread_floats, kLoraBlock);
    float* const shrunk = context.lora_scratch.floats(shrunk_floats + context.threads.count() * thread_floats);
    const auto scratch_of = [&](int thread) { return shrunk + shrunk_floats + thread * thread_floats; };

    with_factor_type([&]<class T>(T) {
      context.threads.run(first_tasks.size(), [&](int index, int thread) {
        const FirstTask& task = first_tasks[index];
        if (task.run) shrink<T>(*task.matmul, *task.run, scratch_of(thread), shrunk);
        else task.matmul->pack(task.tile);
      });
      run_tasks(context, matmuls, std::mem_fn(&Matmul::tasks), [&](int i, int task, int thread) {
        Matmul own = matmuls[i];
        if (!runs[i].empty()) own.op.deltas = expand<T>(own, task, runs[i], shrunk, scratch_of(thread));
        own.multiply(task);
      });
    });
  }

 private:
  struct Entry {
    int32_t down, up, rank_blocks;
    float scale;
  };

  // Consecutive rows of one tile that have the same adapter.
  struct Run {
    int tile, first_row, count;
    const Entry* entries;  // by part
    size_t shrunk_at = 0;  // its `scale * down @ x`, as [block of ranks of any part][row][rank in the block]
  };

  // It shrinks a run, or if it has none it packs a tile.
  struct FirstTask {
    const Matmul* matmul;
    int tile;
    const Run* run;
  };

  static std::string size_field(int part) { return "lora.part_sizes." + std::to_string(part); }
  int parts() const { return first_rows_.size() - 1; }
  int padded_inputs() const { return round_up(inputs_, kLoraBlock); }

  template <class Body>
  void with_factor_type(const Body& body) const {
    with_weight_dtype(dtype_, [&]<class T>(T type) {
      if constexpr (!std::is_same_v<T, int8_t>) body(type);
    });
  }

  static int rank_before(const Entry* entries, int part) {
    int blocks = 0;
    for (const Entry& entry : std::span(entries, part)) blocks += entry.rank_blocks;
    return blocks * kLoraBlock;
  }

  template <class T>
  const T* values_at(int32_t start) const {
    return static_cast<const T*>(values_) + size_t(start) * kLoraSteps<T>;
  }

  std::vector<Run> find_runs(const Batch& batch, const Matmul& matmul) const {
    std::vector<Run> runs;
    for (int tile = 0; tile < matmul.tiles.count; ++tile) {
      for (int row = matmul.tiles.first(tile), end = matmul.tiles.first(tile + 1); row < end; ++row) {
        const int slot = batch.adapter_slot(matmul.tokens ? matmul.tokens[row] : row);
        if (slot < 0) continue;
        const Entry* entries = entries_ + slot * entries_apart_ + matmul.expert * parts();
        Run* last = runs.empty() ? nullptr : &runs.back();
        const bool follows = last && last->tile == tile && last->first_row + last->count == row;
        if (follows && last->entries == entries && last->count < kRunRows) ++last->count;
        else if (rank_before(entries, parts()) > 0) runs.push_back({tile, row, 1, entries});
      }
    }
    return runs;
  }

  // A tile's runs follow it, so that the same thread is likely to read its rows for both.
  static void add_first_tasks(const Matmul& matmul, const std::vector<Run>& runs, std::vector<FirstTask>& tasks) {
    auto run = runs.begin();
    for (int tile = 0; tile < matmul.tiles.count; ++tile) {
      tasks.push_back({&matmul, tile, nullptr});
      for (; run != runs.end() && run->tile == tile; ++run) tasks.push_back({&matmul, tile, &*run});
    }
  }

  // `x` is scratch space for the run's normalised inputs.
  template <class T>
  void shrink(const Matmul& matmul, const Run& run, float* x, float* shrunk) const {
    for (int r = 0; r < run.count; ++r) {
      const InputRow row(matmul.op, matmul.input(run.first_row + r));
      for (int k = 0, end = padded_inputs(); k < end; k += kLanes) {
        store(x + (k / kLoraBlock * run.count + r) * kLoraBlock + k % kLoraBlock, lora_operand<T>(row.at(k)));
      }
    }
    std::optional<FlushSubnormals> flush;
    if (kIsPair<T>) flush.emplace();
    const int steps = kIsPair<T> ? ceil_div(inputs_, 2) : inputs_;
    float* to = shrunk + run.shrunk_at;
    for (const Entry& entry : std::span(run.entries, parts())) {
      for (int block = 0; block < entry.rank_blocks; ++block, to += run.count * kLoraBlock) {
        const T* down = values_at<T>(entry.down) + size_t(block) * steps * kLoraBlock;
        with_count<kRunRows>(run.count, [&](auto rows) { shrink_block<rows>(x, down, steps, entry.scale, to); });
      }
    }
  }

  // Even and odd steps have a sum each, or few rows would leave each FMA waiting for the one before.
  template <int Rows, class T>
  __attribute__((noinline)) static void shrink_block(const float* x, const T* down, int steps, float scale, float* to) {
    constexpr int kBlockElements = kLoraSteps<T> * kLoraBlock;
    Vec halves[2][Rows][kBlockVectors] = {};
    for (; steps >= kLoraSteps<T>; steps -= kLoraSteps<T>, x += Rows * kLoraBlock, down += kBlockElements) {
      const char* ahead = reinterpret_cast<const char*>(down) + kDownAheadBytes;
      UNROLL for (size_t at = 0; at < kBlockElements * sizeof(T); at += kLineBytes) __builtin_prefetch(ahead + at);
      _Pragma("GCC unroll 2") for (int step = 0; step < kLoraSteps<T>; step += 2) {
        add_lora_step(x, down, step, halves[0]);
        add_lora_step(x, down, step + 1, halves[1]);
      }
    }
    for (int step = 0; step < steps; ++step) add_lora_step(x, down, step, halves[0]);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kBlockVectors; ++v) {
        store(to + r * kLoraBlock + v * kLanes, lora_operand<T>((halves[0][r][v] + halves[1][r][v]) * scale));
      }
    }
  }

  // Computes the deltas of one task. A row with no update gets -0.0, whose addition changes no bit.
  template <class T>
  Deltas expand(const Matmul& matmul, int task, std::span<const Run> runs, const float* shrunk, float* values) const {
    const int pass = matmul.pass_of(task), first_tile = matmul.passes.first(pass), end_tile = matmul.passes.first(pass + 1);
    const int first_row = matmul.tiles.first(first_tile), rows = matmul.tiles.first(end_tile) - first_row;
    const bool is_group = task < matmul.groups;
    const Deltas deltas{values, first_row, rows, is_group ? matmul.groups : 0};
    const int panels = is_group ? matmul.group : 1;

    const auto tile_of = std::mem_fn(&Run::tile);
    const std::span own(std::ranges::lower_bound(runs, first_tile, {}, tile_of), std::ranges::lower_bound(runs, end_tile, {}, tile_of));
    int base_rows = rows;
    for (const Run& run : own) base_rows -= run.count;
    if (base_rows > 0) {
      for (int at = 0; at < panels * rows * kPanel; at += kLanes) store(values + at, splat(-0.0f));
    }

    const Matrix& m = matmul.op.matrix;
    std::optional<FlushSubnormals> flush;
    if (kIsPair<T>) flush.emplace();
    for (int p = 0; p < panels; ++p) {
      const int panel = matmul.first_panel_of(task) + p * deltas.spacing;
      for (int half = 0; half < 2; ++half) {
        const int column = m.gated ? panel * kLanes : panel * kPanel + half * kLanes;
        const int first_of_half = m.gated ? half * m.outputs : 0;
        float* to = values + p * rows * kPanel + half * kLanes;
        expand_vector<T>(own, shrunk, first_of_half + column, std::min(kLanes, m.outputs - column), to, first_row);
      }
    }
    return deltas;
  }

  // Computes `count` rows of the matrix, from `first` on. They straddle parts only if a part's size is odd.
  template <class T>
  __attribute__((noinline)) void expand_vector(std::span<const Run> runs, const float* shrunk, int first, int count,
                                               float* to, int first_row) const {
    for (int lane = 0, lanes; lane < count; lane += lanes) {
      const int part = std::ranges::upper_bound(first_rows_, first + lane) - first_rows_.begin() - 1;
      const int column = first + lane - first_rows_[part], skipped = column % kLanes;
      lanes = std::min({kLanes - skipped, first_rows_[part + 1] - first - lane, count - lane});
      const bool is_aligned = lane == 0 && skipped == 0;
      for (const Run& run : runs) {
        const Entry& entry = run.entries[part];
        const int rank = entry.rank_blocks * kLoraBlock;
        const T* up = values_at<T>(entry.up + column / kLoraBlock * rank) + (column - skipped) % kLoraBlock;
        const float* x = shrunk + run.shrunk_at + rank_before(run.entries, part) * run.count;
        float* own = to + (run.first_row - first_row) * kPanel;
        float shifted[kRunRows * kPanel];
        with_count<kRunRows>(run.count, [&](auto rows) { expand_run<rows>(x, up, rank, is_aligned ? own : shifted); });
        if (is_aligned) continue;
        for (int r = 0; r < run.count; ++r) std::copy_n(shifted + r * kPanel + skipped, lanes, own + r * kPanel + lane);
      }
    }
  }

  template <int Rows, class T>
  static void expand_run(const float* x, const T* up, int rank, float* to) {
    constexpr int kBlockElements = kLoraSteps<T> * kLoraBlock;
    const size_t next_panel = 2 * rank * kLoraSteps<T>;
    Vec sums[Rows][1] = {};
    for (; rank > 0; rank -= kLoraBlock, x += Rows * kLoraBlock, up += kBlockElements) {
      const char* ahead = reinterpret_cast<const char*>(up + next_panel);
      UNROLL for (size_t at = 0; at < kBlockElements * sizeof(T); at += kLineBytes) prefetch(ahead + at);
      UNROLL for (int step = 0; step < kLoraSteps<T>; ++step) add_lora_step(x, up, step, sums);
    }
    UNROLL for (int r = 0; r < Rows; ++r) store(to + r * kPanel, sums[r][0]);
  }

  int inputs_;
  std::vector<int> first_rows_{0};  // of each part, and one more for the end
  const void* values_ = nullptr;
  Dtype dtype_ = Dtype::kFloat32;
  const Entry* entries_ = nullptr;  // this matrix's, for slot 0
  int slots_ = 0;
  size_t entries_apart_ = 0;  // from one slot to the next
};

}  // namespace kvbaton::ISA
