// Putting rows and their late fields into a queue that has tasks, and saving them.
#pragma once

#include <functional>

#include "core/records.h"
#include "tasks/blocks.h"

namespace rb {

// The room of some rows' values: all that one call needs is claimed before any is copied.
class Values {
 public:
  Values(const Board& board, std::span<const Field> fields, const char* const* columns,
         u32 serial = 0)
      : ring_(board.ring), fields_(fields), columns_(columns) {
    for (const Field& field : fields) {
      if (field.heap) blocks_.emplace_back(board, field, serial);
    }
  }

  // Of the places from `first` to `end`, as `place_of` maps them.
  Status check(i64 first, i64 end, auto place_of) {
    std::vector<i64> totals(blocks_.size());
    Status status = kOk;
    for (i64 i = first; i < end; ++i) {
      each(place_of(i), [&](const Field& field, size_t heap, Bytes value) {
        if ((totals[heap] += blocks_[heap].bytes_for(value)) > field.heap->shape.size)
          status = kHeapTooSmall;
        if (!status && !blocks_[heap].would_fit(value)) status = kHeapFull;
      });
    }
    return status;
  }

  bool claim(size_t place, i64 row) {
    bool found = true;
    each(place, [&](const Field&, size_t heap, Bytes value) {
      found = found && positions_.emplace_back(blocks_[heap].claim(value, row)) != kNoRow;
    });
    return found;
  }

  void give_back() {
    for (Blocks& own : blocks_) own.give_back();
  }

  // Into a slot that the caller holds, in the order of the claims.
  void copy(size_t place, u64 slot) {
    for (size_t i = 0; i < fields_.size(); ++i) {
      const Field& field = fields_[i];
      const char* from = columns_[i] + place * field.bytes;
      if (field.heap) {
        if (positions_[copied_]) field.heap->store(positions_[copied_], value_in(from));
        from = reinterpret_cast<const char*>(&positions_[copied_++]);
      }
      store_field(ring_, field, ring_.row(slot), from);
    }
  }

 private:
  void each(size_t place, auto visit) const {
    for (size_t i = 0, heap = 0; i < fields_.size(); ++i) {
      if (fields_[i].heap)
        visit(fields_[i], heap++, value_in(columns_[i] + place * fields_[i].bytes));
    }
  }

  const Ring& ring_;
  const std::span<const Field> fields_;
  const char* const* columns_;
  std::vector<Blocks> blocks_;
  std::vector<i64> positions_;
  size_t copied_ = 0;
};

constexpr i64 kRefusalLastsMs = 500;  // A writer that waits tries more often.

inline bool has_free_slots(const Board& board, i64 count) {
  Board::Memo memo;
  Seen row;
  for (i64 at = board.cursor(), end = at + board.ring.capacity; count && at < end; ++at)
    count -= board.is_free(board.ring.slot_of(at), row, memo);
  return !count;
}

// With no free slot, or with a write that has waited for a while.
inline bool is_full(const Board& board) {
  const i64 now_ms = os::wall_clock_ms(), since_ms = board.shared.refused_ms.load();
  return (since_ms && since_ms < now_ms - 2 * kRefusalLastsMs &&
          board.shared.last_refused_ms.load() >= now_ms - kRefusalLastsMs) ||
         !has_free_slots(board, 1);
}

// The slot is held before the cursor passes it, so that no task can pass a row that is yet to come.
inline bool claim_free_slot(const Board& board, Seen& claimed) {
  const Ring& ring = board.ring;
  Board::Memo memo;
  for (;;) {
    i64 word = ring.control->cursor.load(), id = word & kIdMask;
    const i64 end = id + 2 * ring.capacity;
    Seen row;
    while (id < end && !(board.is_free(ring.slot_of(id), row, memo) && row.id < id)) ++id;
    if (id == end) return false;
    const u64 held = ring.claim_from(row.slot, row.stamp, id);
    if (!held) continue;
    if (id > (word & kIdMask)) raise_to(board.shared.mixed_end, id);
    if (ring.control->cursor.compare_exchange_strong(word, id + 1))
      return claimed = {row.slot, held, id}, true;
    ring.at(row.slot).id_plus_one.store(row.id + 1, kRelaxed);
    ring.abandon(row.slot, held);
  }
}

// What a row starts with. A snapshot keeps it in a record's `step` and `previous`.
struct Standing {
  u64 flags = 0, done = 0, failures = 0;  // A bit, and four bits, for each task.
};

// Stores all of the rows that its receipt lacks, or none.
inline Status post_rows(const Board& board, const Write& write, const Standing& standing = {}) {
  const Ring& ring = board.ring;
  const i64 count = write.envs * write.steps;
  if (count == 0) return kOk;
  if (count > i64(ring.capacity)) return kTooLarge;
  Receipt& receipt = *write.receipt;
  const auto place_of = [&](i64 i) { return i % write.envs * write.steps + i / write.envs; };
  const i64 done = receipt.resume(count, [&](i64 id, u64) {
    Seen row;
    if (id == kNoRow || (board.look(ring.slot_of(id), row) >= Board::kFilled && row.id == id))
      return true;
    return write.receipt_number && board.shared.stored[write.receipt_number - 1].load() > id;
  });
  for (i64 i = 0; i < done; ++i) write.report(ring, place_of(i), receipt.id_of(i));

  Values values(board, ring.fields, write.columns);
  Status status = values.check(done, count, place_of);
  if (status != kHeapTooSmall && !has_free_slots(board, count - done)) status = kFull;
  std::vector<Seen> claimed;
  for (i64 i = done; !status && i < count; ++i) {
    if (Seen row; !claim_free_slot(board, row)) {
      status = kFull;
    } else if (!values.claim(place_of(i), claimed.emplace_back(row).id)) {
      status = kHeapFull;
    }
  }
  if (status) {
    for (const Seen& row : claimed) ring.abandon(row.slot, row.stamp);
    const i64 now_ms = os::wall_clock_ms();
    if (status != kHeapTooSmall &&
        (board.shared.last_refused_ms.exchange(now_ms) < now_ms - kRefusalLastsMs ||
         !board.shared.refused_ms))
      board.shared.refused_ms = now_ms;
    return status;
  }

  for (size_t i = 0; i < claimed.size(); ++i) {
    const Seen& row = claimed[i];
    values.copy(place_of(done + i), row.slot);
    Board::Note& note = board.note(row.slot);
    const u64 lap = board.lap_of(row.id);
    if (standing.flags || standing.done) raise_to(board.shared.mixed_end, row.id + 1);
    note.flags = lap | u32(standing.flags);
    note.written_ms.store(os::wall_clock_ms(), kRelaxed),
        note.receipt.store(write.receipt_number, kRelaxed);
    for (size_t task = 0; task < board.tasks; ++task) {
      const u64 failures = standing.failures >> 4 * task & 15;
      note.mark(task) = lap | failures * mark::kFailure | (standing.done >> task & 1) * mark::kDone;
    }
  }
  for (size_t i = 0; i < claimed.size(); ++i) {
    const auto [slot, held, id] = claimed[i];
    receipt.attempt(done + i, id, held);
    ring.publish(slot, held, false);
    receipt.settle(true);
    write.report(ring, place_of(done + i), id);
  }
  board.shared.refused_ms = 0;
  raise_to(ring.control->head, receipt.id_of(count - 1) + 1);
  if (receipt.take_count()) ring.control->write_count.fetch_add(count);
  flow::wake(ring.control->futexes[kReaders]);
  return kOk;
}

// Writes late fields of all of a lease's rows. Other tasks see them once it is finished.
inline Status fill_rows(const Board& board, u32 serial, std::span<const i64> ids,
                        std::span<const Field> fields, const char* const* columns) {
  const Ring& ring = board.ring;
  const size_t task = board.leases.at(serial).task % board.tasks;
  u64 wanted = 0;
  for (const Field& field : fields) wanted |= field.late;
  const auto is_leased = [&](const Seen& row, i64 id) {
    return row.id == id && mark::names(board.note(row.slot).mark(task).load(), serial);
  };
  if (board.leases.state_of(serial) != Lease::kHeld) return kLeaseLost;
  for (Seen row; const i64 id : ids) {
    const Board::Use use = board.look(ring.slot_of(id), row);
    if (use < Board::kFilled || !is_leased(row, id)) return kLeaseLost;
    if (use == Board::kFilled && !ring.outwait(row.slot, row.stamp)) return kContended;
    if (board.flags_of(row) & wanted) return kFilledBefore;
  }
  // Two tasks at once would each publish what the other had written.
  for (const Field& field : fields) {
    const u32 filler = board.shared.fillers[std::countr_zero(field.late)].load();
    if (filler && filler != task + 1) return kFilledBefore;
  }
  for (const Field& field : fields) {
    u32 filler = 0;
    board.shared.fillers[std::countr_zero(field.late)].compare_exchange_strong(filler, task + 1);
    if (filler && filler != task + 1) return kFilledBefore;
  }

  Values values(board, fields, columns, serial);
  Status status = values.check(0, ids.size(), std::identity{});
  for (size_t i = 0; !status && i < ids.size(); ++i)
    status = values.claim(i, ids[i]) ? kOk : kHeapFull;
  if (status) return values.give_back(), status;
  for (size_t i = 0; i < ids.size(); ++i) {
    Seen row;
    u64 held = 0;
    while (!held) {
      const Board::Use use = board.look(ring.slot_of(ids[i]), row);
      if (use < Board::kFilled || !is_leased(row, ids[i])) return kLeaseLost;
      if (use == Board::kRow) held = ring.hold_to_update(row);
      if (use == Board::kFilled && !ring.outwait(row.slot, row.stamp)) return kContended;
    }
    // From here on nobody else can write these fields, even if the lease runs out.
    const bool is_held = Lease::state(board.leases.at(serial).status.load()) == Lease::kHeld &&
                         is_leased(row, ids[i]);
    if (is_held) values.copy(i, row.slot);
    ring.publish(row.slot, held, false);
    if (!is_held) return kLeaseLost;
  }
  board.leases.note_filled(serial, wanted);
  return board.leases.state_of(serial) == Lease::kHeld ? kOk : kLeaseLost;
}

// As `export_rows`, of those that some task has yet to do. `ring` is the board's, with an arena.
inline size_t export_unfinished(const Board& board, const Ring& ring, u64 first, u64 count,
                                char* out) {
  size_t saved = 0;
  for (u64 slot = first; slot < first + count; ++slot) {
    // A fill in between does not matter: the fields that it writes are not there yet.
    Seen row, again;
    if (board.look(slot, row) < Board::kFilled || row.id < ring.floor()) continue;
    // A finish sets flags and then marks, so the marks are read between two equal flags.
    Standing standing{~u64{0}};
    while (standing.flags != u32(board.flags_of(row))) {
      Board::Memo memo;
      standing = {u32(board.flags_of(row))};
      for (size_t task = 0; task < board.tasks; ++task) {
        const u64 now = board.resolve(row, task, memo);
        standing.done |= u64{mark::is_over(now)} << task;
        standing.failures |= std::min<u64>(mark::failures(now), 15) << 4 * task;
      }
    }
    const Record record{
        row.id, -1, i64(standing.done << 32 | standing.flags), i64(standing.failures), kNoRow, 0};
    std::memcpy(out, &record, sizeof record);
    char* to = out + sizeof record;
    for (const Field& field : ring.fields) {
      std::fill_n(to, field.bytes, 0);
      if (!(field.late & ~standing.flags)) gather_field(ring, field, &row, 1, to, 0);
      to += field.bytes;
    }
    std::atomic_thread_fence(kAcquire);
    if (standing.done + 1 == u64{1} << board.tasks || board.look(slot, again) < Board::kFilled ||
        again.id != row.id)
      continue;
    out = to, ++saved;
  }
  return saved;
}

// Rows that were saved with no tasks are new to all of them.
inline Status post_records(const Board& board, const Translation& translation, const char* records,
                           size_t count) {
  std::vector<const char*> columns(translation.offsets.size());
  for (; count--; records += sizeof(Record) + board.ring.row_bytes) {
    const auto record = load_unaligned<Record>(records);
    for (size_t i = 0; i < columns.size(); ++i)
      columns[i] = records + sizeof record + translation.offsets[i];
    Standing standing;
    if (translation.has_tasks)
      standing = {u32(record.step), u64(record.step) >> 32, u64(record.previous)};
    Receipt receipt{};
    receipt.take_count();  // The snapshot's count has them.
    i64 slot;
    const Write write{columns.data(), 1, 1, nullptr, nullptr, false, &receipt, 0, &slot, nullptr};
    if (const Status status = post_rows(board, write, standing)) return status;
  }
  return kOk;
}

}  // namespace rb
