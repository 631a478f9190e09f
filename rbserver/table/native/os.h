// Every call that the kernels make to the operating system.
#pragma once

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>

#include "layout.h"

namespace rb::os {

// Sleeps until a wake, a signal or the timeout, unless `word` no longer holds `expected`.
inline void sleep_on(atomic<u32>& word, u32 expected, double timeout_s) {
  const auto whole = static_cast<time_t>(timeout_s);
  const timespec timeout{whole, static_cast<long>((timeout_s - whole) * 1e9)};
  syscall(SYS_futex, &word, FUTEX_WAIT, expected, &timeout, nullptr, 0);
}

inline void wake_all(atomic<u32>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// `fd` must hold no lock itself. A failed probe counts as locked: only proof means death.
inline bool byte_is_locked(int fd, u64 byte) {
  struct flock probe{};
  probe.l_type = F_WRLCK;
  probe.l_whence = SEEK_SET;
  probe.l_start = static_cast<off_t>(byte);
  probe.l_len = 1;
  return fcntl(fd, F_OFD_GETLK, &probe) != 0 || probe.l_type != F_UNLCK;
}

inline i64 coarse_clock_ms() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

inline i64 wall_clock_ms() {
  timespec now;
  clock_gettime(CLOCK_REALTIME_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

inline i64 clock_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

// Starts reading the mapped pages from `first` to `end`. Linux may cut a longer request short.
inline void will_need(uintptr_t first, uintptr_t end) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  constexpr uintptr_t kLongest = 128 << 10;
  for (first -= first % page; first < end; first += kLongest) {
    madvise(reinterpret_cast<void*>(first), std::min(end - first, kLongest), MADV_WILLNEED);
  }
}

// Rises whenever this thread reads from a disk.
inline i64 disk_reads() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_inblock + usage.ru_majflt;
}

inline void after_fork(void (*in_child)()) { pthread_atfork(nullptr, nullptr, in_child); }

// Threads that start meanwhile inherit this.
struct SignalsBlocked {
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  sigset_t before;
};

inline void yield() { sched_yield(); }

[[noreturn]] inline void park() {
  for (;;) pause();
}

// Gives a file its blocks, and returns an errno or 0. Where the file system cannot, it only sets
// the size: posix_fallocate would write zeros there, racing with other processes' rows.
inline int reserve(int fd, i64 size) {
  if (fallocate(fd, 0, 0, size) == 0) return 0;
  return errno == EOPNOTSUPP && ftruncate(fd, size) == 0 ? 0 : errno;
}

}  // namespace rb::os
