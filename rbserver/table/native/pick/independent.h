// The loop of samplers whose draws are independent.
#pragma once

#include "pick/drawing.h"

namespace rb {

// An exact list of the rows that can be drawn, for when blind draws rarely find one.
class Candidates {
 public:
  template <class Window>
  Status find(const Call& call, Window& window, auto leaf_of) {
    draws_.clear();
    totals_.clear();
    bool any = false;
    scan(call, window, [&](u64 slot) {
      any = true;
      const u64 word = leaf_of(slot);
      if (!(leaf::mass(word) > 0)) return;
      draws_.push_back({slot, word});
      totals_.push_back((totals_.empty() ? 0 : totals_.back()) + leaf::mass(word));
    });
    return draws_.empty() ? explain_nothing(call.ring, any && call.tree ? kNoMass : kStarved) : kOk;
  }

  bool empty() const { return draws_.empty(); }

  Draw draw(Random& random) const {
    const double point = random.fraction() * totals_.back();
    return draws_[std::upper_bound(totals_.begin(), totals_.end() - 1, point) - totals_.begin()];
  }

 private:
  std::vector<Draw> draws_;
  std::vector<double> totals_;
};

inline u64 plain_leaf(bool can_be_drawn) { return leaf::make(0, can_be_drawn); }

// `pick(draws)` draws slots blindly, and `leaf_of(slot)` gives each one's mass. Draws that miss
// are made again, until the misses have visited as many rows as a scan would: `scan_rows`. If
// they cost more than `patience` rows first, it returns with the batch unfilled.
template <class Window>
Status draw_independently(Call& call, Window& window, Random& random, u64 scan_rows, auto pick,
                          auto leaf_of, u64 patience = ~u64{0}) {
  constexpr int kFruitlessScans = 4;
  Candidates candidates;
  Draw all[kDrawsAtOnce];
  u64 wasted = 0;
  for (int scans = 0; call.left() && wasted <= patience;) {
    if (call.filled) go_on_if_long(call, window);
    const bool sifts = window.sifts() && candidates.empty();
    const std::span draws(all, std::min(sifts ? 8 * call.left() + 64 : call.left(), kDrawsAtOnce));
    if (candidates.empty()) {
      pick(draws);
    } else {
      for (Draw& draw : draws) draw = candidates.draw(random);
    }
    const u64 visited = window.rows_visited(), before = call.filled;
    call.filled = fetch(call.ring, window, sifts ? window.sift(draws, call.left()) : draws, before);
    const u64 hits = call.filled - before;
    if (hits) scans = 0;
    wasted += (window.rows_visited() - visited) * (draws.size() - hits) / draws.size();
    if (wasted > 4096 && call.reader.hasty) return kContended;
    if (wasted > 4096) call.go_on();
    if (wasted <= scan_rows + 16 || !call.left()) continue;

    if (++scans > kFruitlessScans) return kContended;
    if (const Status status = candidates.find(call, window, leaf_of)) return status;
    wasted = 0;
  }
  return kOk;
}

}  // namespace rb
