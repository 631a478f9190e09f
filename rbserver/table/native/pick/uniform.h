// Each row, or each valid window, as likely as any other.
#pragma once

#include "pick/independent.h"

namespace rb {

struct UniformSampler : Sampler {
  static constexpr char kName[] = "uniform";
  using Args = std::tuple<>;

  explicit UniformSampler(Args = {}) {}

  Status draw(Call& call, auto& window) const {
    Random random(call.reader.seed, call.number);
    const u64 length = call.ring.length();
    const auto pick = [&](std::span<Draw> draws) {
      for (Draw& draw : draws) draw = {random.below(length), 0};
    };
    return draw_independently(call, window, random, length, pick,
                              [](u64) { return plain_leaf(true); });
  }
};

}  // namespace rb
