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
  }
  return nb::make_tuple(floor);
}

// Fills `out` with the records of `count` slots, and returns (how many there were,).
inline nb::object export_slots(Kernel& self, u64 first, u64 count, nb::handle out) {
  if (const Status status = self.ready()) return fail(status);
  if (first > self.ring.capacity || count > self.ring.capacity - first) return fail(kMismatch);
  const Memory memory(out, count * (sizeof(Record) + self.ring.row_bytes), 1);
  size_t saved;
  {
    const LongWork work;
    saved = export_rows(self.ring, self.tree(), self.queue(), first, count, memory.data());
  }
  return nb::make_tuple(saved);
}

// Returns (the highest id written, plus one,), or (-1,) if other clients cut the load short.
inline nb::object restore(Kernel& self, const Translation& translation, nb::handle records,
                          u32 count) {
  if (const Status status = self.ready()) return fail(status);
  bool fits = translation.offsets.size() == self.ring.fields.size() && count <= 1 << 20;
  for (size_t i = 0; fits && i < self.ring.fields.size(); ++i) {
    fits = translation.offsets[i] <= self.ring.row_bytes - self.ring.fields[i].bytes;
  }
  if (!fits) return fail(kMismatch);
  const Memory memory(records, count * (sizeof(Record) + self.ring.row_bytes), 1);
  i64 end_id;
  {
    const LongWork work;
    end_id =
        self.keeper
            ? offer_records(self.ring, self.tree(), *self.keeper, translation, memory.data(), count)
            : restore_rows(self.ring, self.tree(), self.queue(), translation, memory.data(), count);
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
