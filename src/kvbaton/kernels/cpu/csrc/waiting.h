// How a thread waits for another: it polls while that pays, and then sleeps.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <thread>

namespace kvbaton {

using Clock = std::chrono::steady_clock;  // all processes of a host read the same time from it

// Polls for a few microseconds, then offers the core to whoever else wants it.
template <class Done>
bool poll(const Done& done) {
  for (int i = 0; i < 128; ++i) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  std::this_thread::yield();
  return false;
}

// A number that one thread changes and others wait on. Zeroed memory is a Signal with the value 0,
// and that memory may be shared between processes, which std::atomic's own `wait` does not allow.
class alignas(64) Signal {
 public:
  uint32_t value() const { return value_; }

  void set(uint32_t value) {
    value_ = value;
    if (num_sleepers_ > 0) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX, nullptr);
  }

  // Both return once the value is no longer `seen`, or after sleeping for `limit`, or sooner.
  void sleep_while(uint32_t seen, const timespec* limit = nullptr) {
    ++num_sleepers_;
    syscall(SYS_futex, &value_, FUTEX_WAIT, seen, limit);
    --num_sleepers_;
  }

  void poll_then_sleep_while(uint32_t seen, const timespec* limit = nullptr) {
    const auto sleep_at = Clock::now() + kPollTime;
    while (!poll([&] { return value_ != seen; })) {
      if (Clock::now() > sleep_at) return sleep_while(seen, limit);
    }
  }

 private:
  // Longer than the gap between two jobs of a step, which a sleep and a wake-up would exceed.
  static constexpr std::chrono::microseconds kPollTime{300};

  std::atomic<uint32_t> value_{0};
  std::atomic<uint32_t> num_sleepers_{0};
};

}  // namespace kvbaton
