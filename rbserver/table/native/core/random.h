// Random numbers and permutations, in integer arithmetic so that every CPU gives the same ones.
#pragma once

#include <algorithm>
#include <bit>

#include "core/layout.h"

namespace rb {

// The SplitMix64 finaliser.
constexpr u64 mix(u64 x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

class Random {
 public:
  // Each (seed, stream) pair starts an unrelated sequence.
  Random(u64 seed, u64 stream) : state_(mix(mix(seed) + mix(~stream))) {}

  u64 next() { return mix(state_ += 0x9e3779b97f4a7c15); }
  u64 below(u64 bound) { return static_cast<__uint128_t>(next()) * bound >> 64; }
  double fraction() { return (next() >> 11) * 0x1p-53; }

 private:
  u64 state_;
};

// A shuffle of 0..size-1 that is computed, not stored: a Feistel network over the next power of
// two, applied again until the result falls in range.
class Permutation {
 public:
  Permutation(u64 size, Random random) : size_(size) {
    // Short halves mix badly, so they get four bits at least, and more rounds.
    const int bits = std::max<int>(std::bit_width(size - 1), 8);
    low_bits_ = bits / 2;
    high_bits_ = bits - low_bits_;
    rounds_ = bits < 16 ? kMostRounds : 4;
    for (u64& key : keys_) key = random.next();
  }

  u64 operator()(u64 place) const {
    do {
      u64 low = place & ((u64{1} << low_bits_) - 1), high = place >> low_bits_;
      for (int round = 0; round < rounds_; round += 2) {
        high ^= hash(low ^ keys_[round]) >> (64 - high_bits_);
        low ^= hash(high ^ keys_[round + 1]) >> (64 - low_bits_);
      }
      place = high << low_bits_ | low;
    } while (place >= size_);
    return place;
  }

 private:
  static constexpr int kMostRounds = 6;

  static u64 hash(u64 x) {
    x *= 0xbf58476d1ce4e5b9;
    return (x ^ (x >> 32)) * 0x94d049bb133111eb;
  }

  u64 size_;
  int low_bits_, high_bits_, rounds_;
  u64 keys_[kMostRounds];
};

}  // namespace rb
