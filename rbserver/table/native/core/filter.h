// Comparing fields of one number. rbserver/table/filters.py makes the same keys of Python's
// numbers.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "core/layout.h"

namespace rb {

struct Number {
  enum Kind { kUnsigned, kSigned, kFloat };  // A float has 4 or 8 bytes.

  size_t offset, bytes;  // Within the stored row.
  Kind kind;

  // An integer that orders as the value does. NaN's is 0.
  [[gnu::always_inline]] u64 key_at(const char* value) const {
    constexpr u64 kTop = u64{1} << 63;
    const u64 bits = bytes == 8   ? load<u64>(value)
                     : bytes == 4 ? load<u32>(value)
                     : bytes == 2 ? load<uint16_t>(value)
                                  : load<uint8_t>(value);
    if (kind == kUnsigned) return bits;
    const int unused = 64 - 8 * bytes;
    if (kind == kSigned) return (static_cast<i64>(bits << unused) >> unused) ^ kTop;
    const double real = bytes == 8 ? std::bit_cast<double>(bits) : std::bit_cast<float>(u32(bits));
    const u64 wide = std::bit_cast<u64>(real + 0.0);  // Which makes -0 into 0.
    return real != real ? 0 : wide & kTop ? ~wide : wide | kTop;
  }

  template <class T>
  static T load(const char* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }
};

struct Filter {
  struct Range {
    Number number;
    u64 lowest, highest;
  };

  [[gnu::always_inline]] bool matches(const char* row) const {
    bool all = true;
    for (const auto& [number, lowest, highest] : ranges) {
      const u64 key = number.key_at(row + number.offset);
      all &= (key >= lowest) & (key <= highest);
    }
    return all;
  }

  std::vector<Range> ranges;
};

}  // namespace rb
