// Each row, or each valid window, as likely as any other.
#pragma once

#include "pick/independent.h"
#include "window/runs.h"

namespace rb {

struct UniformSampler : Sampler {
  static constexpr char kName[] = "uniform";
  using Args = std::tuple<>;

  explicit UniformSampler(Args = {}) {}

  Status draw(Call& call, auto& window) {
    if constexpr (requires { window.lists_episodes(); }) {
      if (window.lists_episodes()) return draw_episodes(call, window);
    }
    const u64 length = call.ring.length();
    return draw_by(call, window, [&](Random& random) { return random.below(length); });
  }

  void forget(bool after_fork) {
    if (after_fork) std::ignore = runs_.release();  // Another thread may have been changing it.
  }

 private:
  static Status draw_by(Call& call, auto& window, auto slot) {
    Random random(call.reader.seed, call.number);
    const auto pick = [&](std::span<Draw> draws) {
      for (Draw& draw : draws) draw = {slot(random), 0};
    };
    return draw_independently(call, window, random, call.ring.length(), pick,
                              [](u64) { return plain_leaf(true); });
  }

  Status draw_episodes(Call& call, auto& window) {
    const Ring& ring = call.ring;
    const auto lock = call.reader.lock(call.before_long_work);
    Runs& runs = *(runs_ ? runs_ : runs_ = std::make_unique<Runs>());
    const bool listed = runs.pays(ring);
    if (listed && runs.rows_behind(ring) > 4096) {
      if (call.reader.hasty) return kContended;
      call.before_long_work();
    }
    if (listed) window.take_runs(runs);
    const u64 length = ring.length();
    const Status status = draw_by(call, window, [&](Random& random) {
      return listed ? ring.slot_of(runs.draw(random)) : random.below(length);
    });
    runs.blind_rows += window.rows_visited();
    return status;
  }

  std::unique_ptr<Runs> runs_;
};

}  // namespace rb
