// One layer's part of the sequences' recurrent states, in blocks of the KV pool. See RecurrentOp in Python.
#pragma once

#include "fields.h"
#include "vec.h"

namespace kvbaton::ISA {

constexpr int kStateRun = 128;  // STATE_RUN in Python: no page ends within an aligned run of this many values

class PagedState {
 public:
  using Blocks = std::vector<int32_t>;

  // The operation uses the first `head_size` values of each of its `heads` state heads.
  PagedState(const Fields& fields, int heads, size_t head_size) {
    const Tensor& pool = fields.tensor("state");
    fields.require(pool.dtype == Dtype::kFloat32 && pool.shape.size() == 2 && pool.strides[1] == 1,
                   "state is not rows of float32");
    const int offset = fields.integer("state_offset"), stride = fields.integer("state_stride");
    fields.require(offset >= 0 && stride > 0 && offset + head_size <= size_t(stride), "a head's state exceeds its stride");
    fields.require(pool.shape[1] > 0 && pool.shape[1] % kStateRun == 0 && offset % kStateRun == 0 && stride % kStateRun == 0,
                   "the state's page, offset and stride are not all whole runs");
    data_ = static_cast<float*>(pool.data);
    num_blocks_ = pool.shape[0];
    page_ = pool.shape[1];
    block_stride_ = pool.strides[0];
    offset_ = offset;
    stride_ = stride;
    end_ = (heads - 1) * stride_ + offset_ + head_size;
  }

  bool holds(const Batch& batch) const {
    const size_t first_page = offset_ / page_, end_page = (end_ - 1) / page_ + 1;
    const auto fits = [&](const Blocks& blocks) {
      return blocks.size() >= end_page && all_below({blocks.data() + first_page, end_page - first_page}, num_blocks_);
    };
    const auto all_fit = [&](const SpanState& state) {
      return fits(state.blocks) && (state.initial.empty() || fits(state.initial)) &&
             (state.checkpoint.empty() || fits(state.checkpoint));
    };
    return batch.states.size() == batch.spans.size() && std::all_of(batch.states.begin(), batch.states.end(), all_fit);
  }

  // Returns the blocks with the state before a span, or null if that state is all zeros.
  static const Blocks* source(const Span& span, const SpanState& state) {
    if (span.start == 0) return nullptr;
    return state.initial.empty() ? &state.blocks : &state.initial;
  }

  // Calls body(piece, values before it, its size) for each contiguous piece of a head's values [first, first + count).
  template <class Body>
  void for_each_piece(const Blocks& blocks, int head, size_t first, int count, const Body& body) const {
    const size_t number = head * stride_ + offset_ + first;
    size_t page = number / page_, within = number % page_;
    for (int done = 0; done < count; ++page, within = 0) {
      const int size = std::min<size_t>(count - done, page_ - within);
      body(data_ + blocks[page] * block_stride_ + within, done, size);
      done += size;
    }
  }

  void read(const Blocks& blocks, int head, size_t first, int count, float* to) const {
    for_each_piece(blocks, head, first, count, [&](const float* piece, int done, int size) {
      std::copy_n(piece, size, to + done);
    });
  }

  void write(const Blocks& blocks, int head, size_t first, int count, const float* from) const {
    for_each_piece(blocks, head, first, count, [&](float* piece, int done, int size) {
      std::copy_n(from + done, size, piece);
    });
  }

 private:
  float* data_;
  size_t num_blocks_, page_, block_stride_, offset_, stride_;
  size_t end_;  // the number after that of the last value in use
};

}  // namespace kvbaton::ISA
