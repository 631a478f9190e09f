// Memory that a lazy table takes as it fills. Each ring is used from its start, so one shared count
// says how much of it may be touched; beyond that, even a read could be a bus error.
#pragma once

#include <algorithm>
#include <vector>

#include "platform/os.h"

namespace rb {

class Backing {
 public:
  // An array in the data file, with so many bytes for each unit.
  struct Section {
    i64 offset;
    size_t unit_bytes;
  };

  // `fd` is -1 for private memory, which Linux backs by itself.
  Backing(int fd, atomic<u64>& backed, u64 units, std::vector<Section> sections)
      : fd_(fd), backed_(backed), units_(units), sections_(std::move(sections)) {}

  size_t unit() const {
    size_t bytes = 0;
    for (const Section& section : sections_) bytes += section.unit_bytes;
    return bytes;
  }

  u64 backed() const { return std::min(backed_.load(kAcquire), units_); }

  // Before a write. If it is false, Python checks that there is room and calls `grant`.
  bool has(u64 end) const {
    if (std::min(end, units_) <= backed()) return true;
    return raise_to(wanted_, std::min(end, units_)), false;
  }

  size_t wanted_bytes() const { return (std::max(wanted_.load(), backed()) - backed()) * unit(); }

  // Backs what was wanted and up to `more` bytes beyond. Returns an errno or 0.
  int grant(size_t more) const {
    const u64 wanted = wanted_.exchange(0);
    return wanted > backed() ? grow(wanted + more / unit()) : 0;
  }

  void refuse() const { wanted_ = 0; }

  // During a write, which racing writers may have pushed past what it had asked for.
  bool reach(u64 end) const { return std::min(end, units_) <= backed() || grow(end) == 0; }

 private:
  int grow(u64 end) const {
    const u64 first = backed();
    end = std::min(end, units_);
    for (const auto& [offset, bytes] : sections_) {
      if (fd_ < 0 || end <= first) break;
      if (const int error = os::back(fd_, offset + first * bytes, (end - first) * bytes))
        return error;
    }
    return raise_to(backed_, end), 0;
  }

  const int fd_;
  atomic<u64>& backed_;
  const u64 units_;
  const std::vector<Section> sections_;
  mutable atomic<u64> wanted_ = 0;
};

}  // namespace rb
