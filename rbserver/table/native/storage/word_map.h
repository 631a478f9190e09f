// A map between words that only grows. The standard one allocates for each entry, which would cost
// as much as copying a short value.
#pragma once

#include <bit>
#include <utility>
#include <vector>

#include "core/layout.h"

namespace rb {

class WordMap {
 public:
  // A key that is not there has the value 0. The reference lasts until the next call.
  i64& operator[](u64 key) {
    if (2 * (count_ + 1) > entries_.size()) expect(count_ + 8);
    Entry& entry = find(key);
    count_ += !entry.value;
    entry.key = key;
    return entry.value;
  }

  void expect(size_t count) {
    if (2 * count <= entries_.size()) return;
    const auto old = std::exchange(entries_, std::vector<Entry>(std::bit_ceil(2 * count)));
    count_ = 0;
    for (const Entry& entry : old) {
      if (entry.value) find(entry.key) = entry, ++count_;
    }
  }

 private:
  struct Entry {
    u64 key;
    i64 value;
  };

  Entry& find(u64 key) {
    const u64 mask = entries_.size() - 1;
    u64 at = key * 0x9e3779b97f4a7c15 >> std::countl_zero(mask);
    while (entries_[at].value && entries_[at].key != key) at = (at + 1) & mask;
    return entries_[at];
  }

  std::vector<Entry> entries_;
  size_t count_ = 0;  // At least those in use.
};

}  // namespace rb
