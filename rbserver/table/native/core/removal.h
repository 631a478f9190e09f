// Taking rows out. A removed row's slot is a hole until a writer comes to it.
#pragma once

#include "core/filter.h"
#include "core/queue.h"
#include "core/tree.h"

namespace rb {

// The holes that `len` leaves out. A kill can make the count too high, until the ring has passed
// every row that was removed. `by_age` is false for a table that keeps rows by another rule.
inline i64 removed_rows(const Ring& ring, bool by_age) {
  const i64 end = ring.control->removed_end.load(kRelaxed);
  const bool any = end > ring.oldest() && (!by_age || end > ring.head() - i64(ring.capacity));
  return any ? std::max<i64>(ring.control->removed.load(kRelaxed), 0) : 0;
}

// As that, less those that have lost their frames too, and so are left out already.
inline i64 holes_in_length(const Ring& ring, bool by_age) {
  const i64 count = removed_rows(ring, by_age), first = count ? ring.evicted() : 0;
  if (first <= ring.floor() || first <= ring.head() - i64(ring.capacity) || !ring.slots)
    return count;
  const i64 end = std::min<i64>(ring.control->removed_end.load(), first + ring.capacity);
  i64 live = 0;
  for (i64 id = first; id < end; ++id) {
    Seen row;
    ring.see(ring.slot_of(id), first, row);
    live += stamp::removed(row.stamp) && row.id == id;
  }
  return live;
}

class Remover {
 public:
  Remover(const Ring& ring, const Tree* tree, const Queue* queue, bool by_age)
      : ring_(ring), tree_(tree), queue_(queue) {
    i64 count = ring.control->removed.load();
    if (!removed_rows(ring, by_age)) ring.control->removed.compare_exchange_strong(count, 0);
  }

  // Removes the row in that slot if `wanted(row)`, which may read it.
  bool remove(u64 slot, auto wanted) const {
    for (Seen row; ring_.see(slot, ring_.oldest(), row) && wanted(row);) {
      if (queue_) {
        if (!ring_.unchanged(row)) continue;
        return row.id >= Queue::span(ring_).tail && queue_->withdraw(row.id);
      }
      if (const u64 held = ring_.hold_to_update(row)) return take_out(row, held), true;
    }
    return false;
  }

 private:
  void take_out(const Seen& row, u64 held) const {
    Control& control = *ring_.control;
    raise_to(control.removed_end, row.id + 1);
    control.removed.fetch_add(1);
    control.mark_updates.fetch_add(1);  // It may have been the middle of an episode.
    ring_.at(row.slot).stamp.store((held & ~stamp::kLinked) | stamp::kRemoved, kRelease);
    RB_STEP("removed");
    control.rescored.fetch_add(1);
    if (tree_) tree_->mend(row.slot);
  }

  const Ring& ring_;
  const Tree* tree_;
  const Queue* queue_;
};

}  // namespace rb
