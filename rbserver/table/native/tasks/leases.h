// Leases on the rows of a queue that has tasks. One swap of a lease's status decides the fate of
// all its rows, whose marks name it; whoever meets a lease whose holder is dead or late ends it.
#pragma once

#include "core/flow.h"

namespace rb {

constexpr u64 kMaxLeases = 4096;

// The leases of one take are a round: one for each rank, with consecutive serials.
struct alignas(64) Lease {
  enum State : u64 {
    kUnknown,
    kClaiming,
    kOffered,
    kHeld,
    kFinished,
    kFailed,
    kReleased,
    kDropped
  };

  atomic<u64> status;  // From the top: serial (32 bits), its owner as in a stamp, and a State.
  atomic<u64> filled;  // Serial << 32 | the late fields that count once it is finished.
  atomic<i64> deadline_ms;
  atomic<i64> first, end;     // Its rows are at these positions of the ring.
  atomic<u32> round, shares;  // The round's first serial, and its size; 0 if it has no ranks.
  atomic<u32> task;
  atomic<u32> settled;  // Its serial, once no mark depends on it.

  static State state(u64 status) { return static_cast<State>(status & 7); }
  static u32 serial(u64 status) { return status >> 32; }
  static bool is_running(State state) { return state >= kClaiming && state <= kHeld; }
};
static_assert(sizeof(Lease) == 64);

class Leases {
 public:
  using State = Lease::State;

  Leases(const Ring& ring, Lease* records) : ring_(ring), records_(records) {}

  Lease& at(u32 serial) const { return records_[serial % kMaxLeases]; }
  u64 status_for(u32 serial, State state) const { return u64{serial} << 32 | ring_.owner | state; }

  // kUnknown if its record has passed to another.
  State state_of(u32 serial) const {
    for (Lease& lease = at(serial);;) {
      u64 status = lease.status.load();
      const State state = Lease::serial(status) == serial ? Lease::state(status) : Lease::kUnknown;
      if (!Lease::is_running(state) || !is_lost(lease, status)) return state;
      const u64 ended =
          (status & ~u64{7}) | (state == Lease::kHeld ? Lease::kFailed : Lease::kReleased);
      if (lease.status.compare_exchange_strong(status, ended)) flow::wake_everyone(ring_);
    }
  }

  // As its rows see it. A rank's rows stay until its round is over, for peers that come late.
  State outcome_of(u32 serial) const {
    const State state = state_of(serial);
    const Lease& lease = at(serial);
    return state == Lease::kFinished && is_open(lease.round, lease.shares) ? Lease::kHeld : state;
  }

  bool is_open(u32 round, u32 shares) const {
    for (u32 share = 0; share < std::min<u64>(shares, kMaxLeases); ++share) {
      if (Lease::is_running(state_of(round + share))) return true;
    }
    return false;
  }

  // This process becomes its owner. False unless it is in the state `from`.
  bool move(u32 serial, State from, State to) const {
    u64 status = at(serial).status.load();
    RB_STEP("about to move a lease");
    return Lease::serial(status) == serial && Lease::state(status) == from &&
           at(serial).status.compare_exchange_strong(status, status_for(serial, to));
  }

  void note_filled(u32 serial, u32 fields) const {
    atomic<u64>& word = at(serial).filled;
    for (u64 seen = word.load(); seen >> 32 == serial;) {
      if (word.compare_exchange_weak(seen, seen | fields)) return;
    }
  }

 private:
  // A share that nobody has taken up is let go once another has failed: the step is off.
  bool is_lost(const Lease& lease, u64 status) const {
    const bool is_described = lease.filled.load() >> 32 == Lease::serial(status);
    if (is_described && os::wall_clock_ms() > lease.deadline_ms.load()) return true;
    if (Lease::state(status) != Lease::kOffered) return ring_.holder_is_dead(status);
    const u32 round = lease.round, shares = std::min<u64>(lease.shares, kMaxLeases);
    for (u32 share = 0; share < shares; ++share) {
      const u64 other = at(round + share).status.load();
      if (Lease::serial(other) != round + share || Lease::state(other) > Lease::kFinished)
        return true;
    }
    return false;
  }

  const Ring& ring_;
  Lease* records_;
};

}  // namespace rb
