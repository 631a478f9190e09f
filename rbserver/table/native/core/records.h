// Rows as snapshots hold them: copying them out, putting them back, and auditing the slots.
#pragma once

#include <array>

#include "core/keeping.h"
#include "core/queue.h"
#include "core/write.h"

namespace rb {

// Precedes each row's bytes. `stream` is -1 for a row with no links.
struct __attribute__((packed)) Record {
  i64 id, stream, step, previous, next;
  float mass;
};

// Waits a moment for the slot's writer. False if one is still there, and so probably stopped.
inline bool outwait_writer(const Ring& ring, u64 slot) {
  const u64 held = ring.stamp_of(slot);
  return !stamp::held(held) || ring.outwait(slot, held);
}

inline std::vector<u64> slots_of_stopped_writers(const Ring& ring) {
  std::vector<u64> slots;
  const u64 used = std::min<u64>(ring.control->cursor.load(), ring.capacity);
  for (u64 slot = 0; slot < used; ++slot) {
    if (!outwait_writer(ring, slot)) slots.push_back(slot);
  }
  return slots;
}

// Copies whichever whole row is in each of `count` slots, and returns how many there were.
// Of a queue, it copies the rows that wait.
inline size_t export_rows(const Ring& ring, const Tree* tree, const Queue* queue, u64 first,
                          u64 count, char* out) {
  const i64 floor = queue ? Queue::span(ring).tail : ring.oldest();
  const bool framed =
      std::ranges::any_of(ring.fields, [](const Field& field) { return !field.in_row(); });
  size_t saved = 0;
  for (u64 slot = first; slot < first + count; ++slot) {
    Seen seen;
    Rereading rereading(ring.control);
    while (ring.see(slot, floor, seen) ||
           (outwait_writer(ring, slot) && ring.see(slot, floor, seen))) {
      if (queue && queue->fate(seen.id, floor) != Queue::kAccepted) break;
      Record record{seen.id, -1, 0, kNoRow, kNoRow, 0};
      if (seen.stamp & stamp::kLinked) {
        const Links& links = ring.links[slot];
        record = {seen.id,
                  links.stream.load(kRelaxed),
                  links.step.load(kRelaxed),
                  links.previous.load(kRelaxed),
                  links.next.load(kRelaxed),
                  0};
      }
      if (tree) record.mass = leaf::mass(tree->leaf_at(slot).load(kRelaxed));
      std::memcpy(out, &record, sizeof record);
      char* to = out + sizeof record;
      if (!framed) std::memcpy(to, ring.row(slot), ring.row_bytes);
      for (size_t i = 0; framed && i < ring.fields.size(); to += ring.fields[i++].bytes) {
        gather_field(ring, ring.fields[i], &seen, 1, to, 0);
      }
      if (!ring.intact(seen)) {
        if (seen.id >= ring.evicted() && rereading.go_on()) continue;
        break;
      }
      out += sizeof record + ring.row_bytes;
      ++saved;
      break;
    }
  }
  return saved;
}

// How a snapshot's rows become this table's.
struct Translation {
  std::vector<std::array<i64, 3>> runs;  // Sorted: first old id, count, first new id.
  std::vector<size_t> offsets;           // Where each of the table's fields lies in a saved row.
  double alpha = 0, eps = 0;             // The snapshot's; with alpha 0, its masses say nothing.
  bool has_tasks = false;                // Then its records say what each task has done.

  // kNoRow for a row that is not being restored.
  i64 new_id(i64 old) const {
    const auto after = std::ranges::upper_bound(runs, old, {}, [](auto& run) { return run[0]; });
    if (after == runs.begin()) return kNoRow;
    const auto [first, count, renumbered] = *(after - 1);
    return old - first < count ? renumbered + (old - first) : kNoRow;
  }

  // Of the first row that is being restored from `old` on, or what follows the last.
  i64 next_id(i64 old) const {
    for (const auto& [first, count, renumbered] : runs) {
      if (old - first < count) return renumbered + std::max<i64>(old - first, 0);
    }
    return runs.empty() ? 0 : runs.back()[2] + runs.back()[1];
  }

  float new_mass(const Tree& tree, float mass) const {
    if (alpha == 0) return tree.mass_of(1);
    if (tree.has_exponent(alpha, eps)) return mass > 0 ? std::max(mass, FLT_MIN) : 0;
    const float converted = tree.mass_of(std::max(std::pow(mass, 1 / alpha) - eps, 0.0));
    return std::isnan(converted) ? FLT_MAX : converted;
  }
};

// Claims the slot of `id`, which the caller has reserved. The caller left out the slots of stopped
// writers, but one may have stopped since; rather than lose the row, it then takes a fresh id.
inline bool claim_reserved(const Ring& ring, i64& id, u64& slot, u64& held) {
  slot = ring.slot_of(id);
  if (!ring.back(slot)) return false;
  while (!(held = ring.claim(slot, id))) {
    if (ring.at(slot).id_plus_one.load(kRelaxed) > static_cast<u64>(id)) return false;  // Lapped.
    if (outwait_writer(ring, slot)) continue;
    Claims fresh(ring, 0, 0);
    if (!fresh.next(1)) return false;
    id = fresh.id, slot = fresh.slot, held = fresh.held;
    break;
  }
  return true;
}

// Writes `count` records. Returns the highest id written, plus one; raising `head` is left to the
// caller, so that a load alone shows no row until it has them all. Stream ids stay as they were:
// links name rows by id, so a live writer's stream of the same number is never joined to them.
// Returns kNoRow if other clients got in its way.
inline i64 restore_rows(const Ring& ring, const Tree* tree, const Queue* queue,
                        const Translation& translation, const char* records, size_t count) {
  std::optional<Tree::Change> change;
  if (tree) change.emplace(*tree);
  std::vector<u64> touched;
  std::vector<const char*> columns(ring.fields.size());
  i64 end_id = 0, unlinked_end = 0;
  Heap::Lease lease(ring.heap, true);
  for (; count--; records += sizeof(Record) + ring.row_bytes) {
    Record record;
    std::memcpy(&record, records, sizeof record);
    i64 id = translation.new_id(record.id);
    u64 slot, held;
    if (id == kNoRow) continue;
    if (queue && id < ring.evicted()) continue;
    if (queue && !queue->open(id)) return kNoRow;
    if (!claim_reserved(ring, id, slot, held)) continue;
    if (slot + 8 < ring.capacity) ring.prefetch_to_write(slot + 8);
    for (size_t i = 0; i < columns.size(); ++i) {
      columns[i] = records + sizeof record + translation.offsets[i];
    }
    if (!scatter_row(ring, slot, id, columns.data(), 0, &lease))
      return ring.abandon(slot, held), kNoRow;
    const bool linked = record.stream >= 0;
    if (linked) {
      const i64 next = translation.new_id(record.next);
      set_links(ring.links[slot], record.stream, record.step, translation.new_id(record.previous),
                next != kNoRow        ? next
                : record.next == kCut ? kCut
                                      : open_end(id));
    }
    if (tree) {
      const float mass = translation.new_mass(*tree, record.mass);
      tree->leaf_at(slot).store(leaf::make(tree->tag_of(id), mass), kRelease);
      touched.push_back(slot);
    }
    ring.publish(slot, held, linked);
    if (queue && !queue->accept(id, 0)) return kNoRow;
    end_id = std::max(end_id, id + 1);
    if (!linked) unlinked_end = std::max(unlinked_end, id + 1);
  }
  raise_to(ring.control->unlinked_head, unlinked_end);
  if (tree) tree->propagate(touched);
  return end_id;
}

// For a table that keeps rows by its own rule. Returns its head.
inline i64 offer_records(const Ring& ring, const Tree* tree, Keeper& keeper,
                         const Translation& translation, const char* records, size_t count) {
  std::vector<const char*> columns(ring.fields.size());
  for (; count--; records += sizeof(Record) + ring.row_bytes) {
    Record record;
    std::memcpy(&record, records, sizeof record);
    for (size_t i = 0; i < columns.size(); ++i) {
      columns[i] = records + sizeof record + translation.offsets[i];
    }
    keeper.offer(columns.data(), 0, tree ? translation.new_mass(*tree, record.mass) : 0,
                 [](i64, u64) {});
  }
  return ring.head();
}

// Counts the slots that hold a row, are held, and contradict the rest of the table.
// With `repair`, which needs the table to itself, it also puts them right.
inline std::array<u64, 3> audit_slots(const Ring& ring, const Tree* tree, bool repair) {
  u64 rows = 0, held = 0, wrong = 0;
  for (u64 slot = 0; slot < ring.capacity; ++slot) {
    Seen seen;
    const bool found = ring.see(slot, ring.oldest(), seen);
    const u64 word = tree ? tree->leaf_at(slot).load(kRelaxed) : 0;
    const bool usable = found && ring.slot_of(seen.id) == slot;
    const bool weighed = !tree || (leaf::tag(word) == tree->tag_of(seen.id) &&
                                   leaf::mass(word) >= 0 && leaf::mass(word) <= FLT_MAX);
    const bool sound = usable && weighed && seen.id < ring.control->cursor.load();
    rows += usable;
    held += stamp::held(seen.stamp);
    wrong += found && !sound && ring.unchanged(seen) && seen.id >= ring.oldest();
    if (!repair) continue;
    if (usable) {
      raise_to(ring.control->cursor, seen.id + 1);
      raise_to(ring.control->head, seen.id + 1);
      for (const Field& field : ring.fields) repair_values(field, ring.row(slot), seen.id);
      if (seen.stamp & stamp::kLinked) {
        raise_to(ring.control->stream_count, (ring.links[slot].stream.load() & kIdMask) + 1);
      }
      if (!weighed) tree->leaf_at(slot) = leaf::make(tree->tag_of(seen.id), tree->mass_of(1));
    } else if (seen.stamp || seen.id >= 0 || word) {
      if (ring.is_backed(slot)) ring.at(slot).stamp = 0, ring.at(slot).id_plus_one = 0;
      if (tree) tree->leaf_at(slot) = 0;
    }
  }
  if (repair) raise_to(ring.control->cursor, std::max(ring.head(), ring.floor()));
  if (repair && tree) tree->rebuild();
  for (const Field& field : ring.fields) {
    if (repair) repair_storage(field);
  }
  return {rows, held, wrong};
}

}  // namespace rb
