// Independent draws in proportion to mass.
#pragma once

#include "pick/independent.h"
#include "pick/remainder.h"

namespace rb {

class PrioritizedSampler : public Sampler {
 public:
  static constexpr char kName[] = "prioritized";
  static constexpr bool kByMass = true;
  using Args = std::tuple<>;

  explicit PrioritizedSampler(Args) {}

  Status draw(Call& call, auto& window) {
    constexpr i64 kRepairEveryMs = 50;
    const Tree& tree = *call.tree;
    if (os::coarse_clock_ms() - last_repair_ms_ >= kRepairEveryMs) {
      last_repair_ms_ = os::coarse_clock_ms();
      tree.repair_after_dead(call.before_long_work);
    }
    Random random(call.reader.seed, call.number);
    const auto pick = [&](std::span<Draw> draws) {
      double points[kDrawsAtOnce];
      const double total = tree.total();
      for (size_t i = 0; i < draws.size(); ++i) points[i] = random.fraction() * total;
      tree.descend({points, draws.size()}, draws.data());
    };
    const auto draw_blindly = [&](u64 patience) {
      const auto leaf_of = [&](u64 slot) { return tree.leaf_at(slot).load(kRelaxed); };
      return draw_independently(call, window, random, call.ring.length(), pick, leaf_of, patience);
    };
    if constexpr (requires(bool whole) { window.short_episode(0, whole); }) {
      const u64 patience = 4096 + 4 * call.count * window.spec().length;
      if (const Status status = remembers() ? kOk : draw_blindly(patience)) return status;
      if (call.left() && !draw_from_remainder(call, window, random)) return kContended;
    }
    if (const Status status = draw_blindly(~u64{0})) return status;
    if (float* masses = window.batch().masses) turn_into_weights(call, masses);
    return kOk;
  }

  bool remembers() const { return has_remainder_.load(kRelaxed); }

  void forget(bool after_fork) {
    if (after_fork)
      std::ignore = remainder_.release();  // Another thread may have been changing it.
    remainder_.reset();
    has_remainder_ = false;
  }

 private:
  // Prioritized slices by way of a Remainder, to which each short episode that is met is
  // added. It stops short if draws keep missing for another reason, and is false if a hasty reader
  // has given up.
  bool draw_from_remainder(Call& call, auto& window, Random& random) {
    const Ring& ring = call.ring;
    const Tree& tree = *call.tree;
    Progress& reader = call.reader;
    const auto lock = reader.lock(call.before_long_work);
    if (!remainder_ || remainder_->outdated(ring)) {
      if (reader.hasty) return false;
      call.before_long_work();
      remainder_ = std::make_unique<Remainder>(ring, tree);
      has_remainder_ = true;
    }
    remainder_->catch_up(ring, tree);
    Draw draws[kDrawsAtOnce];
    for (u64 misses = 0, learned = 0; call.filled < call.count && misses < 4096;) {
      if (reader.hasty && misses + learned > kDrawsAtOnce) return false;
      if (!remainder_) break;  // A signal handler has dropped it.
      Remainder& remainder = *remainder_;
      const size_t wanted = call.count - call.filled;
      // The more there is to learn, the more draws share the cost of adding up again.
      const std::span round(draws, std::min(std::max(wanted, learned), kDrawsAtOnce));
      if (!remainder.draw(tree, random, round)) break;
      for (const Draw& draw : round) {
        if (call.filled < call.count && window.read({&draw, 1}, call.filled) > call.filled) {
          ++call.filled, misses = 0;
          continue;
        }
        bool ended;
        const std::span<const Seen> rows = window.short_episode(draw.slot, ended);
        const bool news = remainder.exclude(ring, rows, ended);
        learned += news;
        misses = news ? 0 : misses + 1;
      }
      if (learned > kDrawsAtOnce) call.go_on();
      go_on_if_long(call, window);
    }
    return true;
  }

  static void turn_into_weights(const Call& call, float* masses) {
    // The tree may lag behind a leaf, so the batch's own masses bound the minimum too.
    double least = *std::min_element(masses, masses + call.filled);
    if (const double in_tree = call.tree->least_mass(); in_tree > 0)
      least = std::min(least, in_tree);
    call.reader.least_mass.store(least, kRelaxed);
    for (size_t first = 0; first < call.filled; first += kDrawsAtOnce) {
      const size_t count = std::min(call.filled - first, kDrawsAtOnce);
      double weights[kDrawsAtOnce];
      for (size_t i = 0; i < count; ++i) weights[i] = least / masses[first + i];
      raise_all({weights, count}, call.beta);
      std::copy_n(weights, count, masses + first);
    }
  }

  std::unique_ptr<Remainder> remainder_;  // Once slices have been hard to find.
  atomic<bool> has_remainder_ = false;
  atomic<i64> last_repair_ms_ = 0;
};

}  // namespace rb
