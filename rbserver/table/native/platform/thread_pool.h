// Threads that help with long copies. They start when first needed, and a forked child gets its
// own.
#pragma once

#include <functional>
#include <system_error>
#include <thread>

#include "platform/os.h"

namespace rb {

class ThreadPool {
 public:
  // Calls `task` with each number below `count`, on the caller's thread and up to `threads - 1`
  // more. `task` must not throw.
  static void run(size_t count, size_t threads, const std::function<void(size_t)>& task) {
    ThreadPool* pool = threads > 1 && count > 1 ? get() : nullptr;
    if (!pool || pool->taken_.exchange(true)) {
      for (size_t i = 0; i < count; ++i) task(i);
      return;
    }
    pool->lead(count, std::min({threads, count, kMostThreads}) - 1, task);
    pool->taken_ = false;
  }

 private:
  static constexpr size_t kMostThreads = 16;
  static constexpr i64 kSpinNs = 50'000;  // About what a wake costs.

  static ThreadPool* get() {
    static atomic<ThreadPool*> current = (os::after_fork([] { current = nullptr; }), nullptr);
    ThreadPool* pool = current.load();
    if (pool) return pool;
    auto fresh = std::make_unique<ThreadPool>();
    return current.compare_exchange_strong(pool, fresh.get()) ? fresh.release() : pool;
  }

  void lead(size_t count, size_t helpers, const std::function<void(size_t)>& task) {
    hire(helpers);
    task_ = &task;
    finished_ = 0;
    left_ = count;
    for (size_t i = 0; i < std::min(helpers, hired_); ++i) {
      futexes_[i].sequence.fetch_add(1);
      if (futexes_[i].armed.load()) os::wake_all(futexes_[i].sequence);
    }
    work();
    while (finished_.load() < count) os::yield();
  }

  // The leader waits for every task that was taken, so `task_` is the right one for each.
  void work() {
    for (size_t left = left_.load(); left;) {
      if (!left_.compare_exchange_weak(left, left - 1)) continue;
      (*task_)(left - 1);
      finished_.fetch_add(1);
      left = left_.load();
    }
  }

  void hire(size_t helpers) {
    if (hired_ >= helpers) return;
    const os::SignalsBlocked blocked;  // They are for Python's threads.
    try {
      for (; hired_ < helpers; ++hired_)
        std::thread(&ThreadPool::help, this, &futexes_[hired_]).detach();
    } catch (const std::system_error&) {  // Then fewer threads do the work.
    }
  }

  void help(Futex* futex) {
    for (;;) {
      const u32 seen = futex->sequence.load();
      work();
      const i64 until = os::clock_ns() + kSpinNs;
      while (futex->sequence.load() == seen && os::clock_ns() < until) os::yield();
      futex->armed = 1;
      while (futex->sequence.load() == seen) os::sleep_on(futex->sequence, seen, 1e6);
      futex->armed = 0;
    }
  }

  atomic<bool> taken_ = false;
  atomic<size_t> left_ = 0, finished_ = 0;
  const std::function<void(size_t)>* task_ = nullptr;
  size_t hired_ = 0;
  Futex futexes_[kMostThreads] = {};
};

}  // namespace rb
