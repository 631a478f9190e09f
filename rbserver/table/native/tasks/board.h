// A queue with tasks: what each task has done with each row.
//
// A row stays in its slot until every task is done with it, and writers go round the rows that
// stay. So a position of the ring is an id, or stands for the older row that was in that id's slot.
// Nothing here is cleaned up by a particular process: each fact follows from shared words, and
// whoever reads them carries out what is left to do.
#pragma once

#include "core/filter.h"
#include "core/receipt.h"
#include "tasks/leases.h"

namespace rb {

constexpr size_t kMaxTasks = 16, kMaxLateFields = 16;

// A task's word for a row, from the top: its lap (32 bits), a lease (24), failures (6), a state
// (2).
namespace mark {
constexpr u64 kWaiting = 0, kLeased = 1, kDone = 2, kDropped = 3, kFailure = 4,
              kLeaseMask = 0xffffff00;

constexpr u64 state(u64 mark) { return mark & 3; }
constexpr bool is_over(u64 mark) { return state(mark) >= kDone; }
constexpr u64 failures(u64 mark) { return mark / kFailure % 64; }
constexpr u64 with_state(u64 mark, u64 state) { return (mark & ~(kLeaseMask | 3)) | state; }
constexpr u64 leased(u64 mark, u32 serial) { return with_state(mark, kLeased) | u32(serial << 8); }
constexpr bool names(u64 mark, u32 serial) { return mark == leased(mark, serial); }
}  // namespace mark

// A row's flags, below its lap: a bit for each late field that is there, and these.
constexpr u64 kSetAside = 1 << 30;  // It has failed too often. Each task drops it, with its group.
constexpr u64 kRemoved = 1u << 31;  // It is dropped wherever it waits.

class Board {
 public:
  struct alignas(128) Task {
    atomic<i64> first;  // No earlier position has a row that this task has yet to do.
    atomic<u64> round;  // Its newest round of ranks: the first serial << 32 | its size.
    atomic<u64> finished, failed, dropped;  // Counts of rows.
    atomic<u64> starved;                    // The `progress` at which it last found no batch.
    atomic<i64> leased_end;                 // It has leased no row at this position or a later one.
  };

  // For each slot. A mark for each task follows. The slot's writer sets them all.
  struct Note {
    atomic<u64> flags;
    atomic<i64> written_ms;
    atomic<u64> receipt;  // The writer's number, plus one.

    atomic<u64>& mark(size_t task) { return reinterpret_cast<atomic<u64>*>(this + 1)[task]; }
  };

  struct Shared {
    alignas(128) atomic<u32> serial;  // Of the last lease.
    atomic<u64> group;                // The field that rows were last grouped by, plus one.
    atomic<i64> refused_ms;           // Since when writers have found no room, or 0.
    atomic<i64> last_refused_ms;
    atomic<u32> fillers[kMaxLateFields];  // For each late field, the task that fills it, plus one.
    atomic<i64> mixed_end;  // From this position on, no row was loaded, or is of an earlier lap.
    Task tasks[kMaxTasks];
    Lease leases[kMaxLeases];
    atomic<i64> stored[kMaxReceipts];  // For each receipt, the end of its ids that have been freed.
  };

  static size_t note_bytes(size_t tasks) { return sizeof(Note) + tasks * sizeof(u64); }
  static size_t bytes_for(u64 slots, size_t tasks) {
    return sizeof(Shared) + slots * note_bytes(tasks);
  }

  Board(const Ring& ring, char* memory, size_t tasks, u64 attempts)
      : ring(ring),
        tasks(tasks),
        attempts(attempts),
        shared(*reinterpret_cast<Shared*>(memory)),
        leases(ring, shared.leases),
        notes_(memory + sizeof(Shared)) {}

  const Ring& ring;
  const size_t tasks;
  const u64 attempts;
  Shared& shared;
  const Leases leases;

  Note& note(u64 slot) const { return *reinterpret_cast<Note*>(notes_ + slot * note_bytes(tasks)); }
  u64 lap_of(i64 id) const { return (id / ring.capacity + 1) << 32; }
  static bool same_lap(u64 one, u64 two) { return (one ^ two) >> 32 == 0; }
  i64 cursor() const { return ring.control->cursor.load() & kIdMask; }

  u64 progress() const { return cursor() + ring.control->update_count.load(); }

  i64 first_position(size_t task, i64 end) const {
    const i64 known = shared.tasks[task].first.load() & kIdMask;
    return std::min(std::max({known, ring.floor(), end - i64(ring.capacity)}), end);
  }

  // From this position on, every row lacks one of these late fields.
  i64 filled_end(u64 late) const {
    i64 end = kIdMask;
    for (; late; late &= late - 1) {
      const u32 filler = shared.fillers[std::countr_zero(late) % kMaxLateFields].load() - 1;
      i64 own = shared.mixed_end.load();
      for (size_t task = 0; task < tasks; ++task) {
        if (filler == task || filler >= tasks)
          own = std::max(own, shared.tasks[task].leased_end.load());
      }
      end = std::min(end, own & kIdMask);
    }
    return end;
  }

  enum Use { kFree, kWritten, kFilled, kRow };  // The two in the middle are being so.

  // Late fields count only once their lease is finished, so a filler's death spoils no row.
  Use look(u64 slot, Seen& row) const {
    for (Slot& at = ring.at(slot);;) {
      row = {slot, at.stamp.load(kAcquire), i64(at.id_plus_one.load(kRelaxed) & kIdMask) - 1};
      if (stamp::held(row.stamp)) {
        RB_STEP("about to probe a holder");
      }
      const bool is_alive = stamp::held(row.stamp) && !ring.holder_is_dead(row.stamp);
      if (at.stamp.load() != row.stamp) continue;  // Its holder may have published, and then left.
      if (is_alive) return stamp::updating(row.stamp) ? kFilled : kWritten;
      if (!stamp::updating(row.stamp))
        return stamp::ready(row.stamp) && row.id >= ring.floor() ? kRow : kFree;
      at.stamp.compare_exchange_strong(row.stamp, stamp::next_version(row.stamp) | stamp::kReady);
    }
  }

  u64 flags_of(const Seen& row) const { return note(row.slot).flags.load(); }

  void add_flags(const Seen& row, u64 flags) const {
    atomic<u64>& word = note(row.slot).flags;
    for (u64 seen = word.load(); same_lap(seen, lap_of(row.id)) && (seen & flags) != flags;) {
      if (word.compare_exchange_weak(seen, seen | flags)) return;
    }
  }

  // What one pass over rows has learned of the last lease that it met.
  struct Memo {
    u64 lease = ~u64{0};
    Lease::State state = Lease::kUnknown;
    u64 filled = 0;
  };

  // The row's mark, brought up to date with its lease and its flags. A row that is gone is done.
  u64 resolve(const Seen& row, size_t task, Memo& memo) const {
    atomic<u64>& word = note(row.slot).mark(task);
    for (u64 now = word.load();;) {
      if (!same_lap(now, lap_of(row.id))) return mark::kDone;
      const u64 next = following(row, now, memo);
      if (next == now) return now;
      RB_STEP("about to settle a row");
      if (!word.compare_exchange_strong(now, next)) continue;
      ++ring.control->update_count;  // So that a server knows to save it again.
      Task& counts = shared.tasks[task];
      if (mark::is_over(next))
        ++(mark::state(next) == mark::kDone ? counts.finished : counts.dropped);
      if (mark::failures(next) != mark::failures(now)) ++counts.failed;
      now = next;
    }
  }

  // Whether one of these late fields is missing, and no task is left to fill it. `asker` does not.
  bool lacks_for_good(const Seen& row, u64 late, size_t asker, Memo& memo) const {
    u64 able = 0;
    for (size_t task = 0; task < tasks; ++task)
      able |= u64{!mark::is_over(resolve(row, task, memo))} << task;
    for (u64 left = late & ~flags_of(row); left; left &= left - 1) {
      const u32 filler = shared.fillers[std::countr_zero(left) % kMaxLateFields].load() - 1;
      if (filler < tasks ? !(able >> filler & 1) : tasks > 1 && able == u64{1} << asker)
        return true;
    }
    return false;
  }

  // Frees the row if every task is done with it.
  bool sweep(Seen row, Memo& memo) const {
    bool dropped = false;
    for (size_t task = 0; task < tasks; ++task) {
      const u64 now = resolve(row, task, memo);
      if (!mark::is_over(now)) return false;
      dropped |= mark::state(now) == mark::kDropped;
    }
    const u64 receipt = note(row.slot).receipt.load();
    if (!ring.unchanged(row)) return false;
    if (receipt - 1 < kMaxReceipts) raise_to(shared.stored[receipt - 1], row.id + 1);
    if (!ring.at(row.slot).stamp.compare_exchange_strong(row.stamp, stamp::next_version(row.stamp)))
      return false;
    if (dropped) ++ring.control->dropped;
    shared.refused_ms = 0;
    return true;
  }

  bool is_free(u64 slot, Seen& row, Memo& memo) const {
    const Use use = look(slot, row);
    return use == kFree || (use == kRow && sweep(row, memo) && look(slot, row) == kFree);
  }

  // Whether that row's slot and values are still needed.
  bool is_live(i64 id, Memo& memo) const {
    Seen row;
    return !is_free(ring.slot_of(id), row, memo) && row.id == id;
  }

  // Calls `visit(row)` for each row at the positions from `first` to `end`.
  void each_row(i64 first, i64 end, auto visit) const {
    first = std::max<i64>(first & kIdMask, (end &= kIdMask) - ring.capacity);
    for (Seen row; first < end; ++first) {
      if (look(ring.slot_of(first), row) >= kFilled && row.id >= ring.floor()) visit(row);
    }
  }

  void each_row(auto visit) const {
    i64 end = cursor(), first = end;
    for (size_t task = 0; task < tasks; ++task) first = std::min(first, first_position(task, end));
    each_row(first, end, visit);
  }

  // At one moment, unless tasks keep ending rows.
  std::vector<i64> unfinished() const {
    for (int tries = 8;; --tries) {
      const u64 before = ring.control->update_count.load();
      std::vector<i64> ids;
      Memo memo;
      each_row([&](const Seen& row) {
        if (!is_done(row, memo)) ids.push_back(row.id);
      });
      if (!tries || u64(ring.control->update_count.load()) == before) return ids;
    }
  }

  u64 length() const {
    Memo memo;
    u64 count = 0;
    each_row([&](const Seen& row) { count += !is_done(row, memo); });
    return count;
  }

  // Carries out the outcome of a lease that has ended, after which its record may be used again.
  void settle(u32 serial) const {
    Lease& lease = leases.at(serial);
    Memo memo;
    const size_t task = lease.task % tasks;
    each_row(lease.first, lease.end, [&](const Seen& row) {
      if (!mark::names(note(row.slot).mark(task).load(), serial)) return;
      resolve(row, task, memo);
      if (stamp::ready(row.stamp)) sweep(row, memo);
    });
    if (Lease::serial(lease.status.load()) == serial) lease.settled = serial;
  }

  // Ends a lease that is held, and returns how it has ended, which may have been decided before.
  Lease::State end(u32 serial, Lease::State how) const {
    if (leases.at(serial).end <= ring.floor()) how = Lease::kReleased;  // A clear has come.
    Lease::State state;
    while ((state = leases.state_of(serial)) == Lease::kHeld) leases.move(serial, state, how);
    RB_STEP("lease ended");
    const u32 shares = std::min<u64>(leases.at(serial).shares, kMaxLeases);
    const u32 first = shares ? leases.at(serial).round.load() : serial;
    for (u32 share = 0; state != Lease::kUnknown && share < std::max(shares, 1u); ++share) {
      if (!Lease::is_running(leases.outcome_of(first + share))) settle(first + share);
    }
    flow::wake_everyone(ring);
    return state;
  }

 private:
  bool is_done(const Seen& row, Memo& memo) const {
    for (size_t task = 0; task < tasks; ++task) {
      if (!mark::is_over(resolve(row, task, memo))) return false;
    }
    return true;
  }

  // Sets the flags that must come first. A mark may name a lease that is long over, if its claimer
  // was stopped; one that was finished is always settled before its record is used again.
  u64 following(const Seen& row, u64 now, Memo& memo) const {
    if (mark::state(now) == mark::kWaiting && flags_of(row) & kRemoved)
      return mark::with_state(now, mark::kDropped);
    if (mark::state(now) != mark::kLeased) return now;
    if (memo.lease != (now & mark::kLeaseMask)) {
      const Lease& lease = leases.at(now >> 8);
      const u32 serial = Lease::serial(lease.status.load());
      const Lease::State state =
          mark::names(now, serial) ? leases.outcome_of(serial) : Lease::kUnknown;
      const u64 filled = lease.filled.load();
      memo = {now & mark::kLeaseMask, state, filled >> 32 == serial ? u32(filled) : 0};
    }
    if (Lease::is_running(memo.state)) return now;
    if (memo.state == Lease::kFinished)
      return add_flags(row, memo.filled), mark::with_state(now, mark::kDone);
    if (memo.state == Lease::kDropped)
      return add_flags(row, kSetAside), mark::with_state(now, mark::kDropped);
    const bool failed = memo.state == Lease::kFailed && mark::failures(now) < 63;
    const u64 next = mark::with_state(now, mark::kWaiting) + failed * mark::kFailure;
    if (mark::failures(next) >= attempts) add_flags(row, kSetAside);
    return next;
  }

  char* notes_;
};

}  // namespace rb
