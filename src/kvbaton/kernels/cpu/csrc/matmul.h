// The matrix multiplication, with the norm before it and the gate, bias or residual after it fused in.
// This file shares out the rows and the panels, which changes no bit. The tiles' files define the sums.
#pragma once

#include "quantized_tiles.h"
#include "tiles.h"

namespace kvbaton::ISA {

// Activations that one pass over the weights serves; they should stay in a core's L2 cache.
constexpr int kPassBytes = 256 << 10;

// Few rows take several panels at once, or each FMA would wait for the one before.
constexpr int panels_at_once(int rows) { return rows == 1 ? 4 : 2 * rows <= kTileRows ? 2 : 1; }

inline int packed_row_floats(const Matrix& m) { return m.format ? quantized_row_words(m) : plain_row_floats(m); }

inline int tiles_in_pass(const Matrix& m) {
  const int tiles = std::max(4, kPassBytes / (kTileRows * packed_row_floats(m) * 4));
  return m.format ? std::min(tiles, kStagedRows / kTileRows) : tiles;
}

inline int panels_in_group(const Matrix& m, int rows) { return m.format && !has_direct_kernel(m) ? 1 : panels_at_once(rows); }

// Some rows times one matrix, as two rounds of independent tasks: pack each tile, then multiply.
struct Matmul {
  // Takes the rows of op.x that `rows` lists, or if that is null the first `count`.
  Matmul(const Operands& op, const int* rows, int count, float* packed)
      : op(op), rows(rows), packed(packed), row_floats(packed_row_floats(op.matrix)), panels(panel_count(op.matrix)),
        group(panels_in_group(op.matrix, count)), groups(group > 1 ? panels / group : 0), tiles(count, kTileRows),
        passes(tiles.count, tiles_in_pass(op.matrix)),
        next(static_cast<const char*>(op.matrix.data) + matrix_bytes(op.matrix)) {}

  const float* input(int row) const { return op.x + size_t(rows ? rows[row] : row) * op.x_width; }

  void pack(int tile) const {
    const int first = tiles.first(tile), size = tiles.size(tile);
    float* to = packed + size_t(first) * row_floats;
    for (int r = 0; r < size; ++r) {
      const float* x = input(first + r);
      if (op.matrix.format) with_input_form(op.matrix.dtype, [&]<class T>(T) { pack_quantized_row<T>(op, x, to, r, size); });
      else with_weight_dtype(op.matrix.dtype, [&]<class T>(T) { pack_row<T>(op, x, to + r * kStrideFloats<T>, size); });
    }
  }

  // A task is a group of panels, or one of the panels that no group has, for one pass.
  int tasks() const { return groups + passes.count * lone_panels(); }
  int lone_panels() const { return panels - groups * group; }
  int pass_of(int task) const { return task < groups ? 0 : (task - groups) / lone_panels(); }
  int first_panel_of(int task) const { return task < groups ? task : groups * group + (task - groups) % lone_panels(); }

  void multiply(int task) const {
    std::optional<FlushSubnormals> flush;
    if (op.matrix.has_pairs() && !op.matrix.format) flush.emplace();
    if (task < groups) return multiply_group(task);
    const int pass = pass_of(task), panel = first_panel_of(task);
    if (op.matrix.format) {
      with_input_form(op.matrix.dtype, [&]<class T>(T) {
        multiply_in_stages<T>(op, packed, row_floats, tiles, passes.first(pass), passes.size(pass), panel);
      });
    } else {
      with_weight_dtype(op.matrix.dtype, [&]<class T>(T) { multiply_panel<T>(pass, panel); });
    }
  }

  // A group's panels lie far apart, so that each stream goes on without a jump in the next group.
  void multiply_group(int first_panel) const {
    with_count<kTileRows / 2>(tiles.total, [&](auto count) {
      constexpr int kRows = decltype(count)::value, kPanels = panels_at_once(kRows);
      if (op.matrix.format) {
        with_encoding(op.matrix.format->encoding, [&](auto e) {
          with_input_form(op.matrix.dtype, [&]<class T>(T) {
            if constexpr (kHasDirectKernel<e, T>) multiply_directly<e, T, kRows, kPanels>(op, packed, first_panel, groups);
          });
        });
      } else {
        with_weight_dtype(op.matrix.dtype, [&]<class T>(T) {
          multiply_tile<T, kRows, kPanels>(op, packed, 0, first_panel, groups, {});
        });
      }
    });
  }

  template <class T>
  void multiply_panel(int pass, int panel) const {
    // The tiles share the fetching of the next panel, so that memory is never idle.
    const T* following = static_cast<const T*>(op.matrix.data) + (panel + 1) * panel_elements(op.matrix);
    Prefetch ahead{static_cast<const char*>(panel + 1 < panels ? following : next),
                   ceil_div(kStride * kPanel * sizeof(T) / kLineBytes, passes.size(pass))};
    for (int tile = passes.first(pass); tile < passes.first(pass + 1); ++tile) {
      const int row = tiles.first(tile);
      with_count<kTileRows>(tiles.size(tile), [&](auto count) {
        multiply_tile<T, decltype(count)::value, 1>(op, packed + size_t(row) * row_floats, row, panel, 0, ahead);
      });
      ahead.from += ahead.lines * kLineBytes * (row_floats / kStrideFloats<T>);
    }
  }

  Operands op;
  const int* rows;
  float* packed;
  int row_floats, panels;
  int group, groups;  // the panels in a group, and the number of those. Only a single small tile has any
  Parts tiles, passes;
  const void* next;  // the weights likely to be needed after these
  // These say which update each row needs.
  int expert = 0;               // the one of the operation's matrix that op.matrix is
  const int* tokens = nullptr;  // the batch's row for each row, unless they are the same
};

// Calls body(i, task, thread) for each of the count(matmuls[i]) tasks of every multiplication, as one job.
template <class Count, class Body>
void run_tasks(Context& context, std::span<Matmul> matmuls, const Count& count, const Body& body) {
  std::vector<int> firsts{0};
  for (const Matmul& matmul : matmuls) firsts.push_back(firsts.back() + count(matmul));
  context.threads.run(firsts.back(), [&](int task, int thread) {
    const auto i = std::upper_bound(firsts.begin(), firsts.end(), task) - firsts.begin() - 1;
    body(i, task - firsts[i], thread);
  });
}

// Has each multiplication fetch the next one's weights. After the last, anything else would be a wasted read.
inline void chain(std::span<Matmul> matmuls) {
  for (size_t i = 0; i < matmuls.size(); ++i) matmuls[i].next = matmuls[std::min(i + 1, matmuls.size() - 1)].op.matrix.data;
}

// Runs several multiplications as one: an expert or a head alone has too few tasks to keep every thread busy.
inline void multiply_together(Context& context, std::span<Matmul> matmuls) {
  const auto tiles = [](const Matmul& each) { return each.tiles.count; };
  run_tasks(context, matmuls, tiles, [&](int i, int tile, int) { matmuls[i].pack(tile); });
  run_tasks(context, matmuls, std::mem_fn(&Matmul::tasks), [&](int i, int task, int) { matmuls[i].multiply(task); });
}

}  // namespace kvbaton::ISA
