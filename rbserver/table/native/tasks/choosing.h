// Choosing the rows of a take, leasing them, and removing rows, in a queue that has tasks.
#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "tasks/board.h"

namespace rb {

// A unit is a whole group, or a row where there are no groups.
struct Wanted {
  size_t task;
  u64 late, group_late;  // The late fields that must be there, and the group's if it is one.
  Filter filter;
  std::optional<Number> group, cost;
  size_t unit_rows, units;
  u64 budget;
  bool
      isolates;  // A unit that has one attempt left is taken alone, so that no other fails with it.
};

struct Chosen {
  std::vector<i64> positions, ids;  // Unit by unit.
  std::vector<u64> costs;           // Of each unit.
  bool is_complete = false;         // No more units are wanted, or fit.
  i64 too_large_id = kNoRow;
  u64 too_large = 0;  // The cost of a first unit that is above the budget.
  u64 incomplete = 0, unfilled = 0, unmatched = 0, busy = 0;  // The rows that were passed over.
  u64 abandoned = 0;  // The late fields for lack of which rows were set aside.
  u64 missing = 0;    // The late fields that they lack.
};

inline u64 key_in(const Board& board, const Number& number, const Seen& row) {
  return number.key_at(board.ring.row(row.slot) + number.offset);
}

// Begins `count` leases in a row, and returns the first's serial; or 0 if too many are running.
inline u32 begin_leases(const Board& board, size_t task, u32 count, bool ranked, i64 deadline_ms,
                        i64 first, i64 end) {
  const Leases& leases = board.leases;
  for (u64 tries = 0; tries < 2 * kMaxLeases / count; ++tries) {
    const u32 round = board.shared.serial.fetch_add(count) + 1;
    u32 begun = 0;
    for (; round && round + count > round && begun < count; ++begun) {
      const u32 serial = round + begun;
      Lease& lease = leases.at(serial);
      u64 status = lease.status.load();
      if (const u32 last = Lease::serial(status); status && lease.settled != last) {
        if (Lease::is_running(leases.outcome_of(last))) break;
        board.settle(last);
        if (Lease::serial(status = lease.status.load()) != last) break;
      }
      if (!lease.status.compare_exchange_strong(status,
                                                leases.status_for(serial, Lease::kClaiming)))
        break;
      lease.deadline_ms = deadline_ms, lease.task = task, lease.first = first, lease.end = end;
      lease.round = round, lease.shares = ranked * count;
      lease.filled = u64{serial} << 32;  // Last: until then, its record cannot be taken away.
    }
    if (begun == count) return round;
    while (begun--) leases.move(round + begun, Lease::kClaiming, Lease::kReleased);
  }
  return 0;
}

// Leases each share of (position, id) pairs, all of them or none. Returns the first's serial, or 0.
// Unless they are `ranked`, there is one share, which goes into the state `then`.
inline u32 lease_rows(const Board& board, size_t task,
                      const std::vector<std::vector<std::array<i64, 2>>>& shares, bool ranked,
                      Lease::State then, i64 deadline_ms) {
  const Leases& leases = board.leases;
  i64 first = kIdMask, end = 0;
  for (const auto& share : shares) {
    for (const auto& [position, _] : share)
      first = std::min(first, position), end = std::max(end, position + 1);
  }
  atomic<u64>& newest = board.shared.tasks[task].round;
  u64 last_round = newest.load();
  if (ranked && leases.is_open(last_round >> 32, last_round)) return 0;
  const u32 count = shares.size(),
            round = begin_leases(board, task, count, ranked, deadline_ms, first, end);
  if (!round) return 0;

  raise_to(board.shared.tasks[task].leased_end, end);
  bool taken = true;
  for (u32 share = 0; taken && share < count; ++share) {
    for (const auto& [_, id] : shares[share]) {
      atomic<u64>& word = board.note(board.ring.slot_of(id)).mark(task);
      u64 now = word.load();
      taken = Board::same_lap(now, board.lap_of(id)) && mark::state(now) == mark::kWaiting &&
              word.compare_exchange_strong(now, mark::leased(now, round + share));
      RB_STEP("row leased");
      if (!taken) break;
    }
  }
  if (taken && ranked) taken = newest.compare_exchange_strong(last_round, u64{round} << 32 | count);
  for (u32 share = 0; taken && share < count; ++share)
    taken = leases.move(round + share, Lease::kClaiming, then);
  for (u32 share = 0; !taken && share < count; ++share)
    leases.move(round + share, Lease::kClaiming, Lease::kReleased);
  for (u32 share = 0; (!taken || then == Lease::kDropped) && share < count; ++share) {
    if (!Lease::is_running(leases.outcome_of(round + share))) board.settle(round + share);
  }
  if (ranked || !taken || then == Lease::kDropped) flow::wake_everyone(board.ring);
  return taken ? round : 0;
}

// Goes through the task's rows, oldest first, only as far as it must.
class Chooser {
 public:
  Chooser(const Board& board, const Wanted& wanted) : board_(board), wanted_(wanted) {}

  Chosen choose() && {
    const i64 end = board_.cursor();
    i64 first = board_.first_position(wanted_.task, end);
    // Of the rows that no filler has come to, only some are looked at, to say what is missing.
    constexpr i64 kCounted = 256;
    const u64 late = board_.ring.control->finished ? 0 : wanted_.late | wanted_.group_late;
    const i64 filled_end = board_.filled_end(late);
    i64 position = first;
    for (; position < end && !chosen_.is_complete; ++position) {
      if (position - kCounted > std::max(filled_end, first)) break;
      if (!consider(position) && first == position) ++first;
    }
    if (!chosen_.is_complete && position < end) {
      chosen_.unfilled += end - position;
      if (!chosen_.missing) chosen_.missing = late;
    }
    raise_to(board_.shared.tasks[wanted_.task].first, first);
    for (const auto& [_, unit] : open_) chosen_.incomplete += unit.rows.size();
    return std::move(chosen_);
  }

 private:
  struct Unit {
    std::vector<std::array<i64, 2>> rows;
    u64 cost = 0, flags = ~u64{0}, any_flags = 0, failures = 0;
    bool matches = true, is_busy = false;
  };

  // False if the task has nothing to do there.
  bool consider(i64 position) {
    Seen row;
    const Board::Use use = board_.look(board_.ring.slot_of(position), row);
    if (use == Board::kFree) return false;
    if (use == Board::kWritten) return ++chosen_.busy, true;
    const u64 now = board_.resolve(row, wanted_.task, memo_);
    if (mark::is_over(now)) return false;
    if (mark::state(now) == mark::kLeased) return ++chosen_.busy, true;

    // Only fields that are there are trusted, and those never change. The lease finds a row gone.
    if (const u64 late = wanted_.late | wanted_.group_late;
        late & ~board_.flags_of(row) && board_.lacks_for_good(row, late, wanted_.task, memo_))
      board_.add_flags(row, kSetAside), chosen_.abandoned |= late & ~board_.flags_of(row);
    const u64 flags = board_.flags_of(row);
    if (wanted_.group && wanted_.group_late & ~flags) {
      if (flags & kSetAside) return drop({std::array{position, row.id}}), true;
      return chosen_.missing |= wanted_.group_late, ++chosen_.unfilled, true;
    }
    const u64 key = wanted_.group ? key_in(board_, *wanted_.group, row) : 0;
    Unit& unit = wanted_.unit_rows > 1 ? open_[key] : single_;
    unit.rows.push_back({position, row.id});
    unit.flags &= flags, unit.any_flags |= flags;
    unit.failures = std::max(unit.failures, mark::failures(now));
    unit.matches &= wanted_.filter.matches(board_.ring.row(row.slot));
    unit.is_busy |= use == Board::kFilled;
    if (wanted_.cost) unit.cost += cost_of(row);
    if (unit.rows.size() < wanted_.unit_rows) return true;
    weigh(unit);
    unit.rows.clear();
    unit = {std::move(unit.rows)};
    if (wanted_.unit_rows > 1) open_.erase(key);
    return true;
  }

  u64 cost_of(const Seen& row) const {
    const u64 zero = u64{wanted_.cost->kind == Number::kSigned} << 63,
              key = key_in(board_, *wanted_.cost, row);
    return std::min<u64>(std::max(key, zero) - zero, u64{1} << 40);
  }

  void drop(const std::vector<std::array<i64, 2>>& rows) {
    constexpr i64 kAtOnceMs = 1000;
    chosen_.busy += !lease_rows(board_, wanted_.task, {rows}, false, Lease::kDropped,
                                os::wall_clock_ms() + kAtOnceMs);
  }

  void weigh(const Unit& unit) {
    const size_t rows = unit.rows.size();
    if (unit.any_flags & kSetAside) {
      drop(unit.rows);
    } else if (wanted_.late & ~unit.flags) {
      chosen_.unfilled += rows, chosen_.missing |= wanted_.late & ~unit.flags;
    } else if (!unit.matches) {
      chosen_.unmatched += rows;
    } else if (unit.is_busy) {
      chosen_.busy += rows;
    } else if (spent_ + unit.cost > wanted_.budget) {
      chosen_.too_large = chosen_.costs.empty() ? unit.cost : 0, chosen_.is_complete = true;
      chosen_.too_large_id = unit.rows[0][1];
    } else {
      const bool is_suspect =
          wanted_.isolates && unit.failures && unit.failures + 1 >= board_.attempts;
      if (is_suspect) chosen_.positions.clear(), chosen_.ids.clear(), chosen_.costs.clear();
      for (const auto& [position, id] : unit.rows)
        chosen_.positions.push_back(position), chosen_.ids.push_back(id);
      chosen_.costs.push_back(unit.cost), spent_ += unit.cost;
      chosen_.is_complete =
          is_suspect || chosen_.costs.size() == wanted_.units || spent_ == wanted_.budget;
    }
  }

  const Board& board_;
  const Wanted& wanted_;
  Board::Memo memo_;
  Chosen chosen_;
  std::unordered_map<u64, Unit> open_;  // By their key, the groups that lack members.
  Unit single_;
  u64 spent_ = 0;
};

// In the same order for whoever asks: by group, and then by age.
inline std::vector<i64> rows_of_lease(const Board& board, u32 serial,
                                      const std::optional<Number>& group) {
  const Lease& lease = board.leases.at(serial);
  std::vector<std::pair<u64, i64>> rows;
  board.each_row(lease.first, lease.end, [&](const Seen& row) {
    if (mark::names(board.note(row.slot).mark(lease.task % board.tasks).load(), serial))
      rows.emplace_back(group ? key_in(board, *group, row) : 0, row.id);
  });
  std::ranges::sort(rows);
  std::vector<i64> ids;
  for (const auto& [_, id] : rows) ids.push_back(id);
  return ids;
}

// Drops the rows that `matches`, and any of the same `group`, from each task that has not leased or
// done them. The others go first, so that a removal that is cut short can be made again.
inline u64 remove_rows(const Board& board, const std::optional<Number>& group, u64 group_late,
                       auto matches) {
  std::unordered_set<u64> keys;
  std::vector<Seen> found, others;
  const auto key_of = [&](const Seen& row) {
    return group && !(group_late & ~board.flags_of(row)) ? std::optional(key_in(board, *group, row))
                                                         : std::nullopt;
  };
  const auto is_same = [&](const Seen& row) {
    Seen again;
    return std::atomic_thread_fence(kAcquire),
           board.look(row.slot, again) >= Board::kFilled && again.id == row.id;
  };
  board.each_row([&](const Seen& row) {
    const std::optional<u64> key = key_of(row);
    if (matches(row) && is_same(row)) {
      found.push_back(row);
      if (key) keys.insert(*key);
    } else if (key) {
      others.push_back(row);
    }
  });
  std::erase_if(others, [&](const Seen& row) {
    return !keys.contains(key_of(row).value_or(0)) || !is_same(row);
  });
  u64 count = 0;
  Board::Memo memo;
  for (const auto& rows : {others, found}) {
    for (const Seen& row : rows) {
      count += !(board.flags_of(row) & kRemoved);
      board.add_flags(row, kRemoved);
      for (size_t task = 0; task < board.tasks; ++task) board.resolve(row, task, memo);
      if (stamp::ready(row.stamp)) board.sweep(row, memo);
    }
  }
  flow::wake_everyone(board.ring);
  return count;
}

// For the first take that names groups: the rest of those that were removed in part before, if
// those slots have not been used again.
inline void remove_groups_of_removed(const Board& board, const Number& group, u64 group_late,
                                     size_t size) {
  std::unordered_map<u64, size_t> removed;
  for (u64 slot = 0; slot < std::min<u64>(board.cursor(), board.ring.capacity); ++slot) {
    Seen row;
    board.look(slot, row);
    const u64 flags = board.flags_of(row), key = key_in(board, group, row);
    if (flags & kRemoved && !(group_late & ~flags) && row.id >= board.ring.floor() &&
        Board::same_lap(flags, board.lap_of(row.id)) && board.ring.unchanged(row))
      ++removed[key];
  }
  if (removed.empty()) return;
  remove_rows(board, std::nullopt, 0, [&](const Seen& row) {
    const u64 flags = board.flags_of(row);
    if (flags & kRemoved || group_late & ~flags) return false;
    size_t& count = removed[key_in(board, group, row)];
    return count % size && ++count;
  });
}

}  // namespace rb
