// Rewriting some fields of rows that are already in the table.
#pragma once

#include <span>

#include "storage/copy.h"

namespace rb {

struct Update {
  std::span<const i64> targets;  // Row ids, where kNoRow is padding; or slots.
  bool by_slot;
  std::span<const Field> fields;  // None of them shares frames.
  const char* const* columns;     // One for each of `fields`.
};

inline void let_readers_finish(const Ring& ring) {
  const i64 deadline = os::coarse_clock_ms() + kPatienceMs;
  while (ring.control->updates_paused.load()) {
    if (os::coarse_clock_ms() >= deadline) return ring.control->updates_paused.store(0);
    os::yield();
  }
}

// Puts a row's new values into the heap, before any of its fields changes.
inline bool stage_values(const Update& update, size_t place, i64 id, Heap::Lease& lease,
                         std::vector<i64>& positions) {
  positions.resize(update.fields.size());
  for (size_t i = 0; i < positions.size(); ++i) {
    const Field& field = update.fields[i];
    if (field.heap && !scatter_values(field, lease, id, update.columns[i] + place * field.bytes,
                                      reinterpret_cast<char*>(&positions[i])))
      return false;
  }
  return true;
}

// Holds one row at a time, so that a death costs one row at most. Rows that are gone are counted.
inline Status update_rows(const Ring& ring, const Update& update) {
  constexpr size_t kAhead = 8;
  const bool marks =
      std::ranges::any_of(update.fields, [](auto& field) { return field.bytes <= 8; });
  const size_t count = update.targets.size();
  const bool heaped = std::ranges::any_of(update.fields, &Field::heap);
  Heap::Lease lease(heaped ? ring.heap : nullptr);
  lease.spared = std::max<i64>(ring.oldest(), ring.head() - ring.capacity);
  if (heaped && !lease.has_room(heap_bytes(update.fields, update.columns, 0, count), true))
    return kHeapFull;
  std::vector<i64> positions;
  Status status = kOk;
  i64 stale = 0;
  ring.control->update_count.fetch_add(1);  // At both ends, since it may die between them.
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) {
      const u64 soon = ring.slot_of(update.targets[i + kAhead]);
      __builtin_prefetch(&ring.at(soon), 1);
      for (const Field& field : update.fields) __builtin_prefetch(ring.row(soon) + field.offset, 1);
    }
    const i64 target = update.targets[i];
    if (target == kNoRow) continue;
    const u64 slot = ring.slot_of(target);
    if (ring.control->updates_paused.load(kRelaxed)) [[unlikely]]
      let_readers_finish(ring);
    Seen seen;
    u64 held = 0;
    while (!held && ring.see(slot, ring.oldest(), seen) && (update.by_slot || seen.id == target)) {
      held = ring.hold_to_update(seen);
    }
    if (!held) {
      ++stale;
      continue;
    }
    if (heaped && !stage_values(update, i, seen.id, lease, positions)) {
      ring.publish(slot, held, seen.stamp & stamp::kLinked);
      status = kContended;
      break;
    }
    for (size_t column = 0; column < update.fields.size(); ++column) {
      const Field& field = update.fields[column];
      store_field(ring, field, ring.row(slot),
                  field.heap ? reinterpret_cast<char*>(&positions[column])
                             : update.columns[column] + i * field.bytes);
    }
    if (marks) ring.control->mark_updates.fetch_add(1);  // Before any reader can see the change.
    ring.publish(slot, held, seen.stamp & stamp::kLinked);
  }
  ring.control->update_count.fetch_add(1);
  if (stale) ring.control->stale_updates.fetch_add(stale);
  return status;
}

}  // namespace rb
