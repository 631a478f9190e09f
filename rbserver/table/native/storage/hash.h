// A quick hash of bytes. Stored checksums depend on it, so it can never change.
#pragma once

#include <bit>
#include <cstring>

#include "core/layout.h"

namespace rb {

inline u64 hash_bytes(const char* data, size_t bytes) {
  constexpr u64 kOdd = 0x9e3779b97f4a7c15, kOther = 0xd1b54a32d192ed03;
  const auto fold = [](u64 a, u64 b) {
    const auto product = static_cast<unsigned __int128>(a) * b;
    return static_cast<u64>(product) ^ static_cast<u64>(product >> 64);
  };
  u64 lanes[4] = {1, 2, 3, 4};
  const auto absorb = [&](const char* block) {
    u64 words[8];
    std::memcpy(words, block, sizeof words);
    for (int i = 0; i < 4; ++i) {
      lanes[i] = fold(words[2 * i] ^ kOdd, words[2 * i + 1] ^ kOther ^ lanes[i]);
    }
  };
  for (; bytes >= 64; bytes -= 64, data += 64) absorb(data);
  char last[64] = {};
  std::memcpy(last, data, bytes);
  absorb(last);
  return fold(lanes[0] ^ std::rotl(lanes[1], 17) ^ kOdd,
              lanes[2] ^ std::rotl(lanes[3], 31) ^ kOther);
}

}  // namespace rb
