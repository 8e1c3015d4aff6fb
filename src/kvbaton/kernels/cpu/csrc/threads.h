// A pool that runs the tasks of one job at a time, on the calling thread and its helpers.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

#include "core_board.h"
#include "waiting.h"

namespace kvbaton {

// With a board, each job runs on as many of the threads as the board allows just then. A helper on
// a lent core leaves the job after its current task once the owner is back. No result depends on that.
class Threads {
 public:
  Threads(int count, std::optional<CoreBoard> board);
  ~Threads();

  int count() const { return static_cast<int>(shares_.size()); }
  int allowed() const;  // how many of them a job would use now

  // While it lives, the board shows this rank as busy.
  class Busy {
   public:
    explicit Busy(Threads& threads) : board_(threads.board_) {
      if (board_) board_->begin_work();
    }
    ~Busy() {
      if (board_) board_->end_work();
    }

   private:
    std::optional<CoreBoard>& board_;
  };

  // Calls body(task, thread) for every task in [0, tasks), and returns when all have ended.
  template <class Body>
  void run(int tasks, const Body& body) {
    dispatch(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);

  // Each thread starts on consecutive tasks, so that it streams consecutive memory.
  struct alignas(64) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  void dispatch(int tasks, const void* body, Call call);
  void work(int thread);
  void help(int thread);
  void stop();

  std::optional<CoreBoard> board_;
  std::vector<Share> shares_;
  int num_shares_ = 0;  // of the open job
  std::vector<std::thread> helpers_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  // Bit 0: the job is open. The rest counts helpers inside it. A job never waits for a helper
  // that has not entered, so one that lost its core to another process delays nothing.
  alignas(64) std::atomic<uint32_t> gate_{0};
  Signal jobs_;   // counts them
  Signal width_;  // the threads of the latest job; the others sleep on this
  std::atomic<bool> stopping_{false};
};

}  // namespace kvbaton
