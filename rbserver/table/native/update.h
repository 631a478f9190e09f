// Rewriting some fields of rows that are already in the table.
#pragma once

#include <span>

#include "copy.h"

namespace rb {

struct Update {
  std::span<const i64> targets;  // Row ids, where kNoRow is padding; or slots.
  bool by_slot;
  std::span<const Field> fields;  // None of them shares frames.
  const char* const* columns;     // One for each of `fields`.
};

// Holds one row at a time, so that a death costs one row at most. Rows that are gone are counted.
inline void update_rows(const Ring& ring, const Update& update) {
  constexpr size_t kAhead = 8;
  const i64 oldest = ring.oldest();
  const size_t count = update.targets.size();
  i64 stale = 0;
  ring.control->update_count.fetch_add(1);
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) {
      const u64 soon = ring.slot_of(update.targets[i + kAhead]);
      __builtin_prefetch(&ring.at(soon), 1);
      for (const Field& field : update.fields) __builtin_prefetch(ring.row(soon) + field.offset, 1);
    }
    const i64 target = update.targets[i];
    if (target == kNoRow) continue;
    const u64 slot = ring.slot_of(target);
    Seen seen;
    u64 held = 0;
    while (!held && ring.see(slot, oldest, seen) && (update.by_slot || seen.id == target)) {
      held = ring.hold_to_update(seen);
    }
    if (!held) {
      ++stale;
      continue;
    }
    for (size_t column = 0; column < update.fields.size(); ++column) {
      const Field& field = update.fields[column];
      store_field(ring, field, ring.row(slot), update.columns[column] + i * field.bytes);
    }
    ring.publish(slot, held, seen.stamp & stamp::kLinked);
  }
  ring.control->update_count.fetch_add(1);
  if (stale) ring.control->stale_updates.fetch_add(stale);
}

}  // namespace rb
