// Each row, or each valid window, once a pass.
#pragma once

#include <stdexcept>

#include "pick/drawing.h"

namespace rb {

struct PassSampler : Sampler {
  static constexpr char kName[] = "passes";
  using Args = std::tuple<bool, u64, u64>;

  explicit PassSampler(const Args& args) {
    std::tie(shuffle, rank, world_size) = args;
    if (rank >= world_size) throw std::invalid_argument("rank out of range");
  }

  bool pass_is_over(const Ring& ring, const Pass& pass) const {
    return pass.over(ring, world_size);
  }

  // The next slots of this rank's share. Slots that fit are given to the ranks in turn, and a last
  // round that would not reach every rank is dropped.
  template <class Window>
  size_t next_slots(u64 seed, Pass& pass, Window& window, Draw* draws, size_t count) const {
    const Permutation shuffled(pass.size, Random(seed, pass.number));
    size_t given = 0;
    for (u64 turn = 0; given < count && pass.position < pass.size;) {
      const u64 slot = shuffle ? shuffled(pass.position) : pass.position;
      ++pass.position;
      if (world_size > 1 && !(window.fits(slot) && window.matches(slot))) continue;
      if (turn == rank) draws[given] = {slot, 0};
      if (++turn == world_size) turn = 0, ++given;
    }
    return given;
  }

  // Each slot once a pass. A call that fails leaves the position as it was, so that ranks which
  // waited and ranks which did not stay in step.
  template <class Window>
  Status draw(Call& call, Window& window) const {
    const Ring& ring = call.ring;
    Progress& reader = call.reader;
    const auto lock = reader.lock(call.before_long_work);
    Pass pass = reader.pass;  // A signal handler may save the reader's own meanwhile.
    Draw draws[kDrawsAtOnce];
    bool fruitless = false;  // Whether this call began the pass and has had nothing from it.
    while (call.filled < call.count) {
      if (pass.over(ring, world_size)) {
        if (fruitless) break;
        if (call.one_pass) return reader.pass = pass, kOk;
        pass = {pass.number + 1};
      }
      if (pass.size == 0) {
        fruitless = true;
        pass.floor = ring.floor();
        if (!(pass.size = ring.length())) break;
      }
      const size_t wanted = std::min(call.count - call.filled, kDrawsAtOnce);
      const size_t filled = fetch(
          ring, window, {draws, next_slots(reader.seed, pass, window, draws, wanted)}, call.filled);
      fruitless &= filled == call.filled;
      call.filled = filled;
      if (filled < call.count) go_on_if_long(call, window);
      if (window.rows_visited() <= call.count * window.spec().length + 4096) continue;
      if (reader.hasty && call.filled < call.count) return kContended;
      call.go_on();
    }
    if (call.filled == call.count) return reader.pass = pass, kOk;
    if (reader.hasty) return kContended;
    u64 windows = 0;
    scan(call, window, [&](u64) { ++windows; });
    return windows >= world_size ? kContended : explain_nothing(ring, kStarved);
  }

  bool shuffle;
  u64 rank, world_size;
};

}  // namespace rb
