// Reading rows that the caller names, with no sampler.
#pragma once

#include "pick/drawing.h"
#include "window/row.h"

namespace rb {

// Reads the rows in given slots. Returns the place of the first that holds none, or the count.
inline size_t read_slots(const Ring& ring, std::span<const Draw> draws, const Batch& batch,
                         const auto& go_on) {
  constexpr int kTries = 64;
  const RowSpec spec;
  RowWindow window(ring, nullptr, spec, batch);
  const size_t each = std::max(16 * kBytesBetweenChecks / (64 + batch.row_bytes), kDrawsAtOnce);
  for (size_t first = 0; first < draws.size(); first += each) {
    if (first) go_on();
    const size_t end = std::min(first + each, draws.size());
    if (batch.from_disk) read_ahead<RowSpec>(ring, spec, batch, draws.subspan(first, end - first));
    if (window.read(draws.subspan(first, end - first), first) == end) continue;
    for (size_t place = first; place < end; ++place) {
      for (int tries = 0; window.read(draws.subspan(place, 1), place) == place; os::yield()) {
        if (++tries == kTries) return place;
      }
    }
  }
  return draws.size();
}

// Reads the newest whole row whose id is above `newer_than`. `batch.ids` must be set.
inline bool read_latest(const Ring& ring, i64 newer_than, const Batch& batch) {
  constexpr int kTries = 16;
  const RowSpec spec;
  RowWindow window(ring, nullptr, spec, batch);
  i64 head = ring.head();
  for (int tries = 0; tries < kTries; ++tries) {
    const i64 oldest = std::max<i64>({newer_than + 1, ring.floor(), head - i64(ring.capacity)});
    for (i64 id = head - 1; id >= oldest; --id) {
      const Draw draw{ring.slot_of(id), 0};
      Seen seen;
      if (ring.see(draw.slot, id, seen) && window.read({&draw, 1}, 0)) return true;
    }
    const i64 before = std::exchange(head, ring.head());
    if (before == head) break;
  }
  return false;
}

// Reads the rows with these ids. One that is gone gives zeros. `batch.ids` must be set.
inline void read_ids(const Ring& ring, std::span<const i64> ids, const Batch& batch, bool* valid,
                     const auto& go_on) {
  const RowSpec spec;
  RowWindow window(ring, nullptr, spec, batch);
  const size_t between_checks = 16 * kBytesBetweenChecks / (64 + batch.row_bytes) + 1;
  for (size_t place = 0; place < ids.size(); ++place) {
    if ((place + 1) % between_checks == 0) go_on();
    const Draw draw{ring.slot_of(ids[place]), 0};
    valid[place] =
        ids[place] >= 0 && window.read({&draw, 1}, place) > place && batch.ids[place] == ids[place];
    for (size_t i = 0; !valid[place] && i < ring.fields.size(); ++i) {
      const size_t bytes = ring.fields[i].bytes;
      if (batch.columns[i]) std::fill_n(batch.columns[i] + place * bytes, bytes, 0);
    }
  }
}

// The mass of the row with this id, or in this slot; NaN if there is none.
inline float mass_of(const Ring& ring, const Tree& tree, i64 target, bool by_slot) {
  Seen seen;
  if (target < 0 || (by_slot && u64(target) >= ring.capacity)) return NAN;
  if (!ring.see(ring.slot_of(target), ring.oldest(), seen) || !(by_slot || seen.id == target))
    return NAN;
  const u64 word = tree.leaf_at(seen.slot).load(kRelaxed);
  return tree.is_tag_of(leaf::tag(word), seen) ? leaf::mass(word) : NAN;
}

}  // namespace rb
