// How the ranks of a worker on one host exchange an activation through shared memory.
#pragma once

#include <stdexcept>

#include "fields.h"

namespace kvbaton {

// One rank's view of the memory that ops.SharedExchange describes.
// Rounds use its two copies in turn, so that one wait is enough for a round: nobody can write to a
// copy again before all ranks have begun the round after, and so have finished reading it.
class Exchange {
 public:
  Exchange(const Fields& fields, const Rows& whole)
      : rank_(fields.integer("exchange.rank")), timeout_(fields.number("exchange.timeout_s")) {
    const Rows signals = fields.rows("exchange.signals", sizeof(Signal) / sizeof(float));
    const Rows copies = fields.rows("exchange.copies", whole.width);
    fields.require(rank_ >= 0 && size_t(rank_) < signals.count, "the exchange has no signal for this rank");
    fields.require(copies.count == 2 * whole.count, "the exchange does not hold two copies of out");
    rounds_ = {reinterpret_cast<Signal*>(signals.data), signals.count};
    copies_ = copies.data;
    copy_floats_ = whole.count * whole.width;
  }

  // Calls write(copy), and returns that copy once every rank has written its part of it.
  template <class Write>
  const float* round(const Write& write) const {
    const uint32_t finished = rounds_[rank_].value();
    float* copy = copies_ + finished % 2 * copy_floats_;
    write(copy);
    rounds_[rank_].set(finished + 1);
    const auto deadline = Clock::now() + timeout_;
    const timespec nap{.tv_sec = 1, .tv_nsec = 0};
    for (Signal& other : rounds_) {
      while (other.value() == finished) {
        if (Clock::now() > deadline) throw std::runtime_error("another rank did not reach an all-gather in time");
        other.poll_then_sleep_while(finished, &nap);
      }
    }
    return copy;
  }

 private:
  int rank_;
  std::chrono::duration<double> timeout_;
  std::span<Signal> rounds_;  // how many each rank has written
  float* copies_;
  size_t copy_floats_;
};

// Where a rank's own columns lie within a whole row.
inline int read_first_column(const Fields& fields, const Rows& own, const Rows& whole) {
  const int first = fields.integer("first_column");
  fields.require(first >= 0 && first + own.width <= whole.width && own.count == whole.count, "own is no part of out");
  return first;
}

}  // namespace kvbaton
