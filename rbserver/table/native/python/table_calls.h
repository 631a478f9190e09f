// Python's calls on a table as a whole: clearing, saving, loading and checking it.
#pragma once

#include "core/records.h"
#include "python/kernel.h"

namespace rb::calls {

// Returns (the new floor,).
inline nb::object clear(Kernel& self, i64 at_least, i64 reserved) {
  if (const Status status = self.usable()) return fail(status);
  i64 floor;
  {
    const LongWork work(self.tree() ? self.ring.capacity * sizeof(u64) : 0);
    floor = clear_rows(self.ring, self.tree(), at_least & kIdMask, reserved & kIdMask);
    if (!self.by_age()) self.ring.control->stream_count = 0;
    for (size_t i = 0; self.board && i < kMaxLateFields; ++i) self.board->shared.fillers[i] = 0;
  }
  return nb::make_tuple(floor);
}

// Fills `out` with the records of `count` slots, and returns (how many there were,).
inline nb::object export_slots(Kernel& self, u64 first, u64 count, nb::handle out, Arena& arena) {
  if (const Status status = self.ready()) return fail(status);
  if (first > self.ring.capacity || count > self.ring.capacity - first) return fail(kMismatch);
  const Memory memory(out, count * (sizeof(Record) + self.ring.row_bytes), 1);
  if (arena.sealed) return fail(kMismatch);
  Ring ring = self.ring;
  for (Field& field : ring.fields) field.arena = &arena;
  size_t saved;
  {
    const LongWork work;
    saved = self.board ? export_unfinished(*self.board, ring, first, count, memory.data())
                       : export_rows(ring, self.tree(), self.queue(), first, count, memory.data());
  }
  return nb::make_tuple(saved);
}

// Replaces the references of records by their values' addresses, and sums what those take.
inline bool resolve_records(const Ring& ring, const Translation& translation,
                            std::vector<char>& records, Bytes arena, u64& bytes) {
  for (size_t row = sizeof(Record); row < records.size(); row += sizeof(Record) + ring.row_bytes) {
    for (size_t i = 0; i < ring.fields.size(); ++i) {
      const Field& field = ring.fields[i];
      for (size_t at = 0; field.heap && at < field.bytes; at += sizeof(i64)) {
        char* const word = &records[row + translation.offsets[i] + at];
        if (!resolve(word, arena, field.most)) return false;
        bytes += kPrefix + value_in(word).size();
      }
    }
  }
  return true;
}

// Returns (the highest id written, plus one,), or (-1,) if other clients cut the load short.
inline nb::object restore(Kernel& self, const Translation& translation, nb::handle records,
                          u32 count, nb::handle arena) {
  if (const Status status = self.ready()) return fail(status);
  bool fits = translation.offsets.size() == self.ring.fields.size() && count <= 1 << 20;
  for (size_t i = 0; fits && i < self.ring.fields.size(); ++i) {
    fits = translation.offsets[i] <= self.ring.row_bytes - self.ring.fields[i].bytes;
  }
  if (!fits) return fail(kMismatch);
  const size_t size = count * (sizeof(Record) + self.ring.row_bytes);
  const Memory memory(records, size, 1, PyBUF_SIMPLE), values(arena, 0, 1, PyBUF_SIMPLE);
  std::vector<char> resolved(memory.data(), memory.data() + (self.ring.heap ? size : 0));
  u64 bytes = 0;
  if (!resolve_records(self.ring, translation, resolved, {values.data(), values.size()}, bytes))
    return fail(kMismatch);
  if (self.ring.backing && !self.is_backed_for(0, count, bytes)) return fail(kUnbacked);
  const char* const first = self.ring.heap ? resolved.data() : memory.data();
  i64 end_id;
  if (self.board) {
    const Status status = post_records(*self.board, translation, first, count);
    return nb::make_tuple(status ? kNoRow : self.ring.head());
  }
  {
    const LongWork work;
    end_id = self.keeper
                 ? offer_records(self.ring, self.tree(), *self.keeper, translation, first, count)
                 : restore_rows(self.ring, self.tree(), self.queue(), translation, first, count);
  }
  return nb::make_tuple(end_id);
}

// The slots whose rows were removed, as int64s.
inline nb::object removed_slots(Kernel& self) {
  if (const Status status = self.ready()) return fail(status);
  std::vector<i64> slots;
  for (u64 slot = 0, end = self.ring.length(); slot < end; ++slot) {
    Seen row;
    self.ring.see(slot, 0, row);
    if (stamp::removed(row.stamp) && row.id >= self.ring.oldest()) slots.push_back(slot);
  }
  return nb::bytes(slots.data(), slots.size() * sizeof(i64));
}

inline size_t backed_bytes(const Kernel& self) {
  size_t bytes = 0;
  for (const Backing& backing : self.backings) bytes += backing.backed() * backing.unit();
  return bytes;
}

inline size_t wanted_bytes(const Kernel& self) {
  size_t bytes = 0;
  for (const Backing& backing : self.backings) bytes += backing.wanted_bytes();
  return bytes;
}

// Backs those bytes and up to `more` beyond, or none if that is negative. Returns an errno or 0.
inline int grant(const Kernel& self, i64 more) {
  const LongWork work;
  int error = 0;
  for (const Backing& backing : self.backings) {
    if (more < 0 || error) {
      backing.refuse();
    } else {
      error = backing.grant(more / self.backings.size());
    }
  }
  return error;
}

inline std::vector<u64> stuck_slots(Kernel& self) {
  if (self.ready()) return {};
  const LongWork work;
  return slots_of_stopped_writers(self.ring);
}

inline std::array<u64, 3> audit(Kernel& self, bool repair) {
  if (!self.ring.slots) return {};
  const LongWork work;
  return audit_slots(self.ring, self.tree(), repair);
}

}  // namespace rb::calls
