// Every call that the kernels make to the operating system.
#pragma once

#include <dlfcn.h>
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

#include "core/layout.h"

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

inline bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }

[[noreturn]] inline void park() {
  for (;;) pause();
}

constexpr size_t kHugePage = 2 << 20;

// Null, with errno set, if it fails. Memory that is on no disk is offered for huge pages.
inline char* map(size_t size, int fd, bool in_memory) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  if (size >> 60) return errno = ENOMEM, nullptr;
  size = (size + page - 1) / page * page;
  const size_t slack = size < kHugePage ? 0 : kHugePage;
  constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;  // Python checks for room.
  char* room = static_cast<char*>(mmap(nullptr, size + slack, PROT_NONE, kPrivate, -1, 0));
  if (room == MAP_FAILED) return nullptr;
  const size_t before = slack ? -reinterpret_cast<uintptr_t>(room) % slack : 0;
  char* start = room + before;
  const int flags = MAP_FIXED | (fd < 0 ? kPrivate : MAP_SHARED);
  if (mmap(start, size, PROT_READ | PROT_WRITE, flags, fd, 0) == MAP_FAILED) {
    const int error = errno;
    munmap(room, size + slack);
    return errno = error, nullptr;
  }
  if (before) munmap(room, before);
  if (slack) munmap(start + size, slack - before);
  if (in_memory) madvise(start, size, MADV_HUGEPAGE);
  return start;
}

inline int duplicate(int fd) { return fcntl(fd, F_DUPFD_CLOEXEC, 0); }

inline void unmap(char* start, size_t size, int fd) {
  munmap(start, size);
  if (fd >= 0) close(fd);
}

// From Linux 6.1 on, this works on shared memory even where it gets no huge pages by itself.
inline bool make_huge(char* start) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack.
  return madvise(start, kHugePage, kCollapse) == 0;
}

// A file that is mapped from `start` on.
struct MappedFile {
  int fd = -1;
  const char* start = nullptr;

  // As memcpy into the mapping. If it returns false, any part may have been copied.
  bool write(const char* to, const char* from, size_t bytes) const {
    return fd >= 0 && pwrite(fd, from, bytes, to - start) == static_cast<ssize_t>(bytes);
  }
};

// Gives a file its blocks, and returns an errno or 0. Where the file system cannot, it only sets
// the size: posix_fallocate would write zeros there, racing with other processes' rows.
inline int reserve(int fd, i64 size) {
  if (fallocate(fd, 0, 0, size) == 0) return 0;
  return errno == EOPNOTSUPP && ftruncate(fd, size) == 0 ? 0 : errno;
}

// The same for a part of a file that has its size, and that others may be using.
inline int back(int fd, i64 offset, i64 bytes) {
  const SignalsBlocked blocked;  // Older kernels undo all of it at any signal.
  return fallocate(fd, 0, offset, bytes) == 0 || errno == EOPNOTSUPP ? 0 : errno;
}

// A shared library, which stays loaded. It is false if it, or a function asked of it, is missing.
class Library {
 public:
  explicit Library(const char* name) : handle_(dlopen(name, RTLD_NOW | RTLD_LOCAL)) {}
  explicit operator bool() const { return handle_; }

  template <class Function>
  Function* function(const char* name) const {
    void* const found = handle_ ? dlsym(handle_, name) : nullptr;
    if (!found) handle_ = nullptr;
    return reinterpret_cast<Function*>(found);
  }

 private:
  mutable void* handle_;
};

}  // namespace rb::os
