// Python's calls on a queue that has tasks. _native.pyi documents them.
#pragma once

#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include "python/kernel.h"
#include "python/outputs.h"
#include "tasks/choosing.h"

namespace rb::calls {

inline Status ready_for(const Kernel& self, u64 task) {
  const Status status = self.ready();
  return status || (self.board && task < self.board->tasks) ? status : kMismatch;
}

// Of a filter that `read_filter` has taken.
inline u64 late_fields_of(const Kernel& self, nb::handle where) {
  u64 late = 0;
  for (const nb::handle range : where.is_none() ? nb::tuple() : nb::borrow<nb::tuple>(where))
    late |= self.ring.fields[nb::cast<size_t>(range[0])].late;
  return late;
}

inline nb::object choose(Kernel& self, u64 task, nb::handle places, nb::handle where, i64 group,
                         size_t unit_rows, size_t units, i64 cost, u64 budget, bool isolates) {
  if (const Status status = ready_for(self, task)) return fail(status);
  Wanted wanted{task,      0,     0,      {},      self.number_at(group), self.number_at(cost),
                unit_rows, units, budget, isolates};
  Places read;
  if (!read.read(places, self.columns.size()) ||
      !(where.is_none() || self.read_filter(where, wanted.filter)) ||
      (group >= 0) != bool(wanted.group) || (cost >= 0) != bool(wanted.cost) || !unit_rows ||
      !units) {
    return fail(kMismatch);
  }
  for (size_t i = 0; i < read.size(); ++i) wanted.late |= self.ring.fields[read[i]].late;
  wanted.late |= late_fields_of(self, where) | (wanted.cost ? self.ring.fields[cost].late : 0);
  if (wanted.group) wanted.group_late = self.ring.fields[group].late;
  const Board& board = *self.board;
  meter::call(self.ring);
  const u64 progress = board.progress();
  Chosen chosen;
  {
    const LongWork work((board.cursor() - board.first_position(task, board.cursor())) * 16);
    if (wanted.group && board.shared.group != u64(group + 1) &&
        !board.shared.group.exchange(group + 1))
      remove_groups_of_removed(board, *wanted.group, wanted.group_late, unit_rows);
    chosen = Chooser(board, wanted).choose();
  }
  std::vector<std::array<i64, 2>> rows;
  for (size_t i = 0; i < chosen.ids.size(); ++i)
    rows.push_back({chosen.positions[i], chosen.ids[i]});
  return named(chosen_type, nb::cast(rows), nb::cast(chosen.costs), nb::bool_(chosen.is_complete),
               nb::make_tuple(chosen.too_large, chosen.too_large_id), nb::int_(chosen.incomplete),
               nb::int_(chosen.unfilled), nb::int_(chosen.unmatched), nb::int_(chosen.busy),
               nb::int_(chosen.missing), nb::int_(chosen.abandoned), nb::int_(progress));
}

inline nb::object lease(Kernel& self, u64 task,
                        const std::vector<std::vector<std::array<i64, 2>>>& shares, bool ranked,
                        i64 for_ms) {
  if (const Status status = ready_for(self, task)) return fail(status);
  if (shares.empty() || shares.size() > (ranked ? kMaxLeases / 4 : 1)) return fail(kMismatch);
  const i64 deadline_ms = os::wall_clock_ms() + std::clamp<i64>(for_ms, 0, kIdMask);
  return nb::make_tuple(lease_rows(*self.board, task, shares, ranked,
                                   ranked ? Lease::kOffered : Lease::kHeld, deadline_ms));
}

inline nb::object join_round(Kernel& self, u64 task, u32 rank, u32 last) {
  if (const Status status = ready_for(self, task)) return fail(status);
  const Leases& leases = self.board->leases;
  const u64 newest = self.board->shared.tasks[task].round.load();
  const u32 round = newest >> 32, shares = newest, serial = round + rank;
  if (!leases.is_open(round, shares)) return nb::make_tuple(0, 0);
  if (rank >= shares || serial == last || leases.state_of(round + shares - 1) == Lease::kClaiming)
    return nb::make_tuple(shares, 0);
  Lease::State state;
  while ((state = leases.state_of(serial)) == Lease::kOffered)
    leases.move(serial, state, Lease::kHeld);
  return nb::make_tuple(shares, state == Lease::kHeld || state == Lease::kFinished ? serial : 0);
}

inline nb::object leased_rows(Kernel& self, u32 serial, i64 group) {
  if (const Status status = ready_for(self, 0)) return fail(status);
  const Board& board = *self.board;
  const std::vector<i64> ids = rows_of_lease(board, serial, self.number_at(group));
  const i64 count = ids.size() * Lease::is_running(board.leases.outcome_of(serial));
  i64* to;
  nb::object array = make_array(false, self.int64, {&count, 1}, {}, to);
  std::copy_n(ids.begin(), count, to);
  self.ring.control->sample_count.fetch_add(count, kRelaxed);
  meter::rows(self.ring, kReaders, count);
  return array;
}

inline nb::object end_lease(Kernel& self, u32 serial, u64 how) {
  if (const Status status = ready_for(self, 0)) return fail(status);
  if (how < Lease::kFinished || how > Lease::kReleased) return fail(kMismatch);
  meter::call(self.ring);
  self.ring.control->update_count.fetch_add(1);
  return nb::make_tuple(u64{self.board->end(serial, Lease::State(how))});
}

inline nb::object fill(Kernel& self, u32 serial, nb::handle ids, nb::handle wanted,
                       const nb::list& leaves, bool raw_bits) {
  if (const Status status = ready_for(self, 0)) return fail(status);
  View view;
  Places places;
  if (!view_ids(ids, view) || view.ndim != 1 || !places.read(wanted, self.columns.size()))
    return fail(kMismatch);
  std::vector<Column> columns;
  std::vector<Field> fields;
  for (size_t i = 0; i < places.size(); ++i) {
    columns.push_back(self.columns[places[i]]);
    if (!fields.emplace_back(self.ring.fields[places[i]]).late) return fail(kMismatch);
  }
  const auto with_bits = [](const auto& among, u64 late) {
    return std::ranges::count(among, late, &Field::late);
  };
  for (const Field& field : fields) {  // A ragged field is two.
    if (with_bits(fields, field.late) != with_bits(self.ring.fields, field.late))
      return fail(kMismatch);
  }
  Inputs inputs;
  if (!inputs.match(columns, leaves, 1, raw_bits) || inputs.lead()[0] != view.dims[0])
    return fail(kMismatch);
  const auto* first = reinterpret_cast<const i64*>(view.data);
  const std::vector<i64> copied(first, first + view.elements);
  std::vector<i64> sorted = copied;
  std::ranges::sort(sorted);
  if (sorted != rows_of_lease(*self.board, serial, std::nullopt)) return fail(kLeaseLost);
  meter::call(self.ring);
  Status status;
  {
    const LongWork work;  // It may wait for a filler that has stopped.
    status = fill_rows(*self.board, serial, copied, fields, inputs.pointers());
  }
  return status ? fail(status) : nb::make_tuple(0);
}

// Of the rows that match `where` and have its fields, or else those with these ids or slots.
inline nb::object remove_with_groups(Kernel& self, const std::vector<i64>& targets, bool by_slot,
                                     nb::handle where) {
  if (const Status status = ready_for(self, 0)) return fail(status);
  const Board& board = *self.board;
  Filter filter;
  if (!where.is_none() && !self.read_filter(where, filter)) return fail(kMismatch);
  const u64 late = late_fields_of(self, where);
  const u64 place = board.shared.group.load() - 1;
  const std::optional<Number> group = self.number_at(place);
  const std::unordered_set<i64> named(targets.begin(), targets.end());
  const auto matches = [&](const Seen& row) {
    if (filter.ranges.empty()) return named.contains(by_slot ? row.slot : row.id);
    return !(late & ~board.flags_of(row)) && filter.matches(self.ring.row(row.slot));
  };
  u64 count;
  {
    const LongWork work;
    self.ring.control->update_count.fetch_add(1);
    count = remove_rows(board, group, group ? self.ring.fields[place].late : 0, matches);
  }
  return nb::make_tuple(count);
}

// For each task: rows that wait, rows that are leased, the oldest one's age in milliseconds, and
// the rows that were finished, that failed and that were dropped.
inline std::vector<std::array<i64, 6>> task_figures(const Kernel& self) {
  std::vector<std::array<i64, 6>> figures(self.ring.slots && self.board ? self.board->tasks : 0);
  for (size_t task = 0; task < figures.size(); ++task) {
    const Board& board = *self.board;
    auto& [waiting, leased, age_ms, finished, failed, dropped] = figures[task];
    const i64 end = board.cursor(), now_ms = os::wall_clock_ms();
    Board::Memo memo;
    board.each_row(board.first_position(task, end), end, [&](const Seen& row) {
      const u64 now = board.resolve(row, task, memo);
      if (mark::is_over(now)) return;
      ++(mark::state(now) == mark::kLeased ? leased : waiting);
      age_ms =
          std::max(age_ms, now_ms - (board.note(row.slot).written_ms.load(kRelaxed) & kIdMask));
    });
    const Board::Task& counts = board.shared.tasks[task];
    finished = counts.finished, failed = counts.failed, dropped = counts.dropped;
  }
  return figures;
}

// Notes that this task found no batch. True if the queue is full, and no task can go on.
inline bool is_stuck(const Kernel& self, u64 task, u64 progress) {
  if (ready_for(self, task)) return false;
  const Board& board = *self.board;
  board.shared.tasks[task].starved = progress;
  Board::Memo memo;
  for (const bool starved : {false, true}) {  // The first kind need only have a row, and soon tell.
    if (starved && !is_full(board)) return false;
    for (size_t other = 0; other < board.tasks; ++other) {
      if ((board.shared.tasks[other].starved == progress) != starved) continue;
      Seen row;
      for (i64 end = board.cursor(), at = board.first_position(other, end); at < end; ++at) {
        if (board.look(board.ring.slot_of(at), row) < Board::kFilled) continue;
        const u64 now = board.resolve(row, other, memo);
        if (starved ? mark::state(now) == mark::kLeased : !mark::is_over(now)) return false;
      }
    }
  }
  return board.progress() == progress && board.length();
}

inline nb::object unfinished(const Kernel& self) {
  if (const Status status = ready_for(self, 0)) return fail(status);
  const std::vector<i64> ids = self.board->unfinished();
  return nb::bytes(ids.data(), ids.size() * sizeof(i64));
}

}  // namespace rb::calls

namespace rb {

inline void bind_tasks(nb::module_& module, nb::class_<Kernel>& kernel) {
  using namespace nb::literals;
  module.def("board_bytes", &Board::bytes_for);
  module.attr("MAX_TASKS") = kMaxTasks, module.attr("MAX_LATE_FIELDS") = kMaxLateFields;
  module.attr("LEASE_FINISHED") = u64{Lease::kFinished},
  module.attr("LEASE_FAILED") = u64{Lease::kFailed};
  module.attr("LEASE_RELEASED") = u64{Lease::kReleased};
  kernel.def("have_tasks", &Kernel::have_tasks)
      .def_prop_ro("is_mapped", [](const Kernel& self) { return self.ring.slots != nullptr; })
      .def_prop_ro("slots", [](const Kernel& self) { return self.ring.capacity; })
      .def("choose", &calls::choose, "task"_a, "places"_a, "where"_a.none(), "group"_a,
           "unit_rows"_a, "units"_a, "cost"_a, "budget"_a, "isolates"_a)
      .def("lease", &calls::lease)
      .def("join_round", &calls::join_round)
      .def("leased_rows", &calls::leased_rows)
      .def("end_lease", &calls::end_lease)
      .def("fill", &calls::fill)
      .def("remove_with_groups", &calls::remove_with_groups, "targets"_a, "by_slot"_a,
           "where"_a.none())
      .def("is_stuck", &calls::is_stuck)
      .def("unfinished", &calls::unfinished)
      .def("task_figures", &calls::task_figures);
}

}  // namespace rb
