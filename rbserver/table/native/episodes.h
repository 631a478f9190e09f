// Walking a stream, one checked hop at a time, within an episode.
#pragma once

#include <cstring>

#include "ring.h"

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
  Walker(const Ring& ring, const EpisodeRule& rule, i64 floor)
      : ring_(ring), rule_(rule), floor_(floor) {}

  [[gnu::always_inline]] bool load(u64 slot, Step& step) {
    ++rows_visited;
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
    return ring_.unchanged(step.seen);
  }

  // Moves `at` only if it returns kMoved; likewise `back`.
  [[gnu::always_inline]] Hop forward(Step& at) {
    if (at.ends || at.next == kCut) return kEdge;
    Step to;
    if (!neighbour(at, at.next, +1, to)) return kUnknown;
    if (to.trajectory != at.trajectory) return kEdge;
    at = to;
    return kMoved;
  }

  Hop back(Step& at) {
    if (at.step == 0) return kEdge;
    Step to;
    if (!neighbour(at, at.previous, -1, to) || to.next != at.seen.id) return kUnknown;
    if (to.ends || to.trajectory != at.trajectory) return kEdge;
    at = to;
    return kMoved;
  }

  u64 rows_visited = 0;

 private:
  static constexpr i64 kAhead = 8;

  [[gnu::always_inline]] bool neighbour(const Step& from, i64 id, i64 direction, Step& to) {
    if (id < 0 || id > kIdMask) return false;
    // Neighbours are usually near and evenly spaced, which saves a division and guides a prefetch.
    const u64 distance = id - from.seen.id;
    u64 slot = from.seen.slot + distance;
    if (slot >= ring_.capacity) slot = ring_.slot_of(id);
    if (const u64 ahead = slot + kAhead * distance; ahead < ring_.capacity) {
      ring_.prefetch(ahead);
      __builtin_prefetch(&ring_.links[ahead]);
    }
    return load(slot, to) && to.seen.id == id && to.stream == from.stream &&
           to.step == from.step + direction;
  }

  const Ring& ring_;
  const EpisodeRule& rule_;
  i64 floor_;
};

}  // namespace rb
