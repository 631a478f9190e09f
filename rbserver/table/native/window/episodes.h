// Walking a stream, one checked hop at a time, within an episode.
#pragma once

#include <cstring>
#include <optional>

#include "window/batch.h"

namespace rb {

// A number of up to eight bytes within a row. `mask` leaves out a float's sign.
struct Scalar {
  size_t offset = 0, bytes = 0;
  u64 mask = 0;

  u64 read(const char* row) const {
    if (bytes == 1) return static_cast<unsigned char>(row[offset]) & mask;
    u64 value = 0;
    std::memcpy(&value, row + offset, bytes);
    return value & mask;
  }
};

// What ends an episode: any flag of `ends`, or a change of `trajectory`.
struct EpisodeRule {
  std::vector<Scalar> ends;
  Scalar trajectory;
};

// A consistent reading of one row's links and episode marks.
struct Step {
  Seen seen;
  i64 stream, step, previous, next;
  u64 trajectory;
  bool ends;
};

enum Hop {
  kMoved,
  kEdge,     // The episode is known to start or end here.
  kUnknown,  // The neighbour is replaced, lost or not yet written.
};

// A hop is inlined whole, so that a Step stays in registers: copying one that has just been stored
// word by word stalls the CPU.
class Walker {
 public:
  static constexpr u64 kAhead = 16;

  // The rows ahead are prefetched by `lines`, or for their marks alone if there are none.
  Walker(const Ring& ring, const EpisodeRule& rule, std::optional<Lines> lines, i64 floor)
      : ring_(ring), rule_(rule), lines_(lines), floor_(floor) {}

  [[gnu::always_inline]] bool load(u64 slot, Step& step) {
    ++rows_visited;
    for (int reads = 0; reads < 1000; ++reads) {  // These few words are soon read between updates.
      if (!ring_.see(slot, floor_, step.seen) || !(step.seen.stamp & stamp::kLinked)) return false;
      const Links& links = ring_.links[slot];
      step.stream = links.stream.load(kRelaxed);
      step.step = links.step.load(kRelaxed) & kIdMask;
      step.previous = links.previous.load(kRelaxed);
      step.next = links.next.load(kAcquire);
      const char* row = ring_.row(slot);
      step.trajectory = rule_.trajectory.bytes ? rule_.trajectory.read(row) : 0;
      step.ends = false;
      for (const Scalar& flag : rule_.ends) step.ends |= flag.read(row) != 0;
      if (ring_.unchanged(step.seen)) [[likely]]
        return true;
    }
    return false;
  }

  // Moves `at` only if it returns kMoved; likewise `back`. The walk may go on for `hops_left`.
  [[gnu::always_inline]] Hop forward(Step& at, u64 hops_left = ~u64{0}) {
    if (at.ends || at.next == kCut) return kEdge;
    if (at.next < 0 || at.next > kIdMask) return kUnknown;
    if (hops_left > kAhead) prefetch(at.seen.slot + (kAhead + 1) * u64(at.next - at.seen.id));
    Step to;
    if (!neighbour(at, at.next, +1, to)) return kUnknown;
    if (to.trajectory != at.trajectory) return kEdge;
    at = to;
    return kMoved;
  }

  Hop back(Step& at) {
    if (at.step == 0) return kEdge;
    prefetch(at.seen.slot + (kAhead + 1) * (u64(at.previous) - at.seen.id));
    Step to;
    if (!neighbour(at, at.previous, -1, to) || to.next != at.seen.id) return kUnknown;
    if (to.ends || to.trajectory != at.trajectory) return kEdge;
    at = to;
    return kMoved;
  }

  // Loads the row `id`, if it is `steps` along the stream of `from`.
  [[gnu::always_inline]] bool neighbour(const Step& from, i64 id, i64 steps, Step& to) {
    if (id < 0 || id > kIdMask) return false;
    u64 slot = from.seen.slot + (id - from.seen.id);  // Usually near, which saves a division.
    if (slot >= ring_.capacity) slot = ring_.slot_of(id);
    return load(slot, to) && to.seen.id == id && to.stream == from.stream &&
           to.step == from.step + steps;
  }

  // Before a walk from `slot`: the rows that its first hops would find unprefetched. Neighbours are
  // usually evenly spaced, and a wrong guess only wastes a read.
  [[gnu::always_inline]] void prefetch_from(u64 slot, u64 hops = kAhead, u64 most = kAhead) const {
    const i64 next = ring_.links[slot].next.load(kRelaxed);
    const u64 distance = next + u64{1} - ring_.at(slot).id_plus_one.load(kRelaxed);
    for (u64 i = 1; next >= 0 && i <= std::min(hops, most); ++i) prefetch(slot + i * distance);
  }

  u64 rows_visited = 0;

 private:
  [[gnu::always_inline]] void prefetch(u64 slot) const {
    if (slot >= ring_.capacity) return;
    __builtin_prefetch(&ring_.links[slot]);
    if (lines_) return lines_->prefetch(slot);
    __builtin_prefetch(&ring_.at(slot));
    __builtin_prefetch(ring_.row(slot) +
                       (rule_.ends.empty() ? rule_.trajectory : rule_.ends[0]).offset);
  }

  const Ring& ring_;
  const EpisodeRule& rule_;
  std::optional<Lines> lines_;
  i64 floor_;
};

}  // namespace rb
