#include "threads.h"

namespace kvbaton {

Threads::Threads(int count, std::optional<CoreBoard> board) : board_(board), shares_(count) {
  try {
    for (int thread = 1; thread < count; ++thread) helpers_.emplace_back(&Threads::help, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Threads::~Threads() { stop(); }

void Threads::stop() {
  stopping_ = true;
  width_.set(INT_MAX);
  jobs_.set(jobs_.value() + 1);
  for (auto& helper : helpers_) helper.join();
}

int Threads::allowed() const { return board_ ? std::min(count(), board_->share()) : count(); }

void Threads::dispatch(int tasks, const void* body, Call call) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  const int width = allowed();
  body_ = body;
  call_ = call;
  num_shares_ = width;
  for (int thread = 0; thread < width; ++thread) {
    shares_[thread].next.store(int64_t{tasks} * thread / width, std::memory_order_relaxed);
    shares_[thread].end = int64_t{tasks} * (thread + 1) / width;
  }
  if (width_.value() != uint32_t(width)) width_.set(width);
  gate_ |= 1;
  jobs_.set(jobs_.value() + 1);
  work(0);
  gate_ &= ~1u;
  while (!poll([&] { return gate_ == 0; })) {
  }
}

void Threads::work(int thread) {
  const bool is_on_lent_core = board_ && thread >= board_->fair_share();
  for (int i = 0; i < num_shares_; ++i) {
    Share& share = shares_[(thread + i) % num_shares_];
    for (int task; (task = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) {
      call_(body_, task, thread);
      if (is_on_lent_core && thread >= allowed()) return;
    }
  }
}

void Threads::help(int thread) {
  for (uint32_t seen = 0;;) {
    // Read first: `stop` changes both after `stopping_`, so a sleep on these values cannot miss it.
    const uint32_t width = width_.value(), job = jobs_.value();
    if (stopping_) return;
    if (uint32_t(thread) >= width) {
      width_.sleep_while(width);
    } else if (job == seen) {
      jobs_.poll_then_sleep_while(seen);
    } else {
      seen = job;
      if (gate_.fetch_add(2) & 1) work(thread);
      gate_ -= 2;
    }
  }
}

}  // namespace kvbaton
