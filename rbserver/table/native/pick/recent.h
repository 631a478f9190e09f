// Each of the newest rows, or each valid window that starts at one, as likely as any other.
#pragma once

#include "pick/independent.h"

namespace rb {

struct RecentSampler : Sampler {
  static constexpr char kName[] = "recent";
  using Args = std::tuple<u64>;

  explicit RecentSampler(const Args& args) : last(get<0>(args)) {}

  Status draw(Call& call, auto& window) const {
    const Ring& ring = call.ring;
    Random random(call.reader.seed, call.number);
    const u64 choices = std::min(last, ring.length());
    const i64 newest = ring.head() - 1;
    if (!choices) return kContended;  // It has just been cleared.
    const auto pick = [&](std::span<Draw> draws) {
      for (Draw& draw : draws) draw = {ring.slot_of(newest - random.below(choices)), 0};
    };
    window.only_anchors(newest + 1 - choices, INT64_MAX);
    const auto leaf_of = [&](u64 slot) { return plain_leaf(window.present({slot, 0})); };
    return draw_independently(call, window, random, scan_cost(ring, window), pick, leaf_of);
  }

  u64 last;
};

}  // namespace rb
