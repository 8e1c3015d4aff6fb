// How the ranks of a host's workers divide its cores: equally among those that are computing.
#pragma once

#include <algorithm>
#include <span>

#include "waiting.h"

namespace kvbaton {

// One rank's view of a board in shared memory, on which each rank says until when it is busy.
// A rank writes only its own entry and never waits for another. So the worst that a dead or frozen
// rank can do is keep its share of the cores, until its successor takes over its entry.
class CoreBoard {
 public:
  using Entry = std::atomic<Clock::rep>;

  CoreBoard(std::span<Entry> entries, int own, int num_cores) : entries_(entries), own_(own), num_cores_(num_cores) {
    entries_[own_] = 0;
  }

  void begin_work() { entries_[own_] = std::numeric_limits<Clock::rep>::max(); }
  void end_work() { entries_[own_] = (Clock::now() + kBetweenSteps).time_since_epoch().count(); }

  // The cores that this rank has at the least, when all ranks are busy.
  int fair_share() const { return std::max(1, num_cores_ / static_cast<int>(entries_.size())); }

  // The cores that it may use now. Those left over by the division go to the first busy ranks.
  int share() const {
    const Clock::rep now = Clock::now().time_since_epoch().count();
    int num_busy = 1, num_busy_before = 0;
    for (int rank = 0; rank < std::ssize(entries_); ++rank) {
      if (rank == own_ || entries_[rank].load(std::memory_order_relaxed) <= now) continue;
      ++num_busy;
      if (rank < own_) ++num_busy_before;
    }
    const int extra = num_busy_before < num_cores_ % num_busy ? 1 : 0;
    return std::max(1, num_cores_ / num_busy + extra);
  }

 private:
  // A rank keeps its cores while Python prepares its next step.
  static constexpr std::chrono::milliseconds kBetweenSteps{1};

  std::span<Entry> entries_;
  int own_, num_cores_;
};

}  // namespace kvbaton
