// What one reader has learned about episodes, so that it need not walk them step by step again.
#pragma once

#include <memory>

#include "core/random.h"

namespace rb {

// A cache of facts like "kSteps after row `id`, in the same episode, comes the row `id +
// distance`". An update may rewrite the end flags, so a fact holds only for the count of updates,
// or `era`, in which it was learned. Threads share it: a fact is one word, {check, distance}.
class Shortcuts {
 public:
  static constexpr i64 kSteps = 16;

  explicit Shortcuts(u64 capacity)
      : count_(std::min<u64>(capacity / kSteps * 2 / kWays + 1, 1 << 19)),
        buckets_(new Bucket[count_]) {}

  // 0 if it is not known.
  i64 distance(i64 id, i64 era) const {
    const u64 key = key_of(id, era);
    for (const atomic<u64>& word : bucket_of(key).words) {
      if (const u64 fact = word.load(kRelaxed); fact >> 32 == key >> 32) return u32(fact);
    }
    return 0;
  }

  void learn(i64 id, i64 era, u64 distance) const {
    if (distance >> 32) return;
    const u64 key = key_of(id, era);
    auto& words = bucket_of(key).words;
    size_t way = 0;
    while (way < kWays && words[way].load(kRelaxed)) ++way;
    if (way == kWays) way = mix(key + turn_.fetch_add(1, kRelaxed)) % kWays;
    words[way].store(key >> 32 << 32 | distance, kRelaxed);
  }

 private:
  static constexpr size_t kWays = 8;
  struct alignas(64) Bucket {
    atomic<u64> words[kWays] = {};
  };

  static u64 key_of(i64 id, i64 era) { return mix(mix(~era) + id); }
  Bucket& bucket_of(u64 key) const { return buckets_[u32(key) * count_ >> 32]; }

  u64 count_;
  std::unique_ptr<Bucket[]> buckets_;
  mutable atomic<u64> turn_ = 0;
};

}  // namespace rb
