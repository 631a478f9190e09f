// Fields whose frames are stored once, in a ring of their own. Such a field holds frame ids.
//
// Each frame's slot knows the newest row that uses it. Whoever writes over a frame first raises the
// table's `evicted` past that row, so a reader checks that one word instead of every frame.
#pragma once

#include <bit>
#include <cstring>
#include <memory>

#include "core/ring.h"
#include "storage/hash.h"

namespace rb {

class FrameRing {
 public:
  // Older frames are stored afresh, or a row would die long before its neighbours.
  static u64 oldest_shared(u64 slots) {
    return std::max<u64>({slots / 64, std::min<u64>(slots / 6, 2560), 128});
  }
  static u64 hints_for(u64 slots) { return std::bit_ceil(16 * oldest_shared(slots)); }
  static size_t stride_for(size_t bytes) {
    const size_t step = bytes >= 512 ? 64 : 8;
    return (sizeof(Slot) + bytes + step - 1) / step * step;
  }
  static size_t index_bytes(u64 slots) {
    return (4096 + 8 * (hints_for(slots) + slots) + 4095) & ~size_t{4095};
  }
  static size_t bytes_for(u64 slots, size_t bytes) {
    return (index_bytes(slots) + slots * stride_for(bytes) + 4095) & ~size_t{4095};
  }

  FrameRing(const Ring& rows, char* memory, u64 slots, size_t bytes)
      : bytes(bytes),
        rows_(rows),
        hints_(reinterpret_cast<atomic<i64>*>(memory + 4096)),
        users_(hints_ + hints_for(slots)) {
    ring_.control = reinterpret_cast<Control*>(memory);
    ring_.clients = rows.clients;
    ring_.capacity = slots;
    ring_.slots = memory + index_bytes(slots);
    ring_.stride = stride_for(bytes);
    follow_join();
  }

  const size_t bytes;

  void follow_join() { ring_.owner = rows_.owner, ring_.probe_fd = rows_.probe_fd; }

  Ring& ring() { return ring_; }

  // Any id names some frame, so a row that is changing can be followed safely.
  const char* frame(i64 id) const {
    const u64 slot = ring_.slot_of(id);
    return ring_.row(ring_.is_backed(slot) ? slot : 0);
  }

  // Returns the id of a frame with these bytes, kept for `row`; kNoRow if there is no slot for it.
  i64 keep(const char* data, i64 row) const {
    atomic<i64>& hint = hints_[hash_bytes(data, bytes) & (hints_for(ring_.capacity) - 1)];
    if (const i64 id = hint.load(kRelaxed) & kIdMask; share(id, data, row)) return id;
    for (u64 failures = 0; failures < 2 * ring_.capacity; ++failures) {
      const i64 id = ring_.take_ids(1);
      if (!ring_.back(ring_.slot_of(id))) break;
      const u64 slot = ring_.slot_of(id), held = ring_.claim(slot, id);
      if (!held) continue;
      std::atomic_thread_fence(std::memory_order_seq_cst);  // Pairs with the one in `share`.
      raise_to(rows_.control->evicted, users_[slot].load() & kIdMask);
      RB_STEP("rows evicted");
      raise_to(users_[slot], row + 1);
      std::atomic_thread_fence(kRelease);  // Whoever sees a new byte then sees the eviction.
      std::memcpy(ring_.row(slot), data, bytes);
      ring_.publish(slot, held, false);
      hint.store(id, kRelaxed);
      return id;
    }
    return kNoRow;
  }

  // After a power cut. No slot stays held, and the cursor is past every frame.
  void repair() const {
    for (u64 slot = 0; slot < ring_.capacity && ring_.is_backed(slot); ++slot) {
      Seen seen;
      if (!ring_.see(slot, 0, seen)) ring_.at(slot).stamp = 0;
      raise_to(ring_.control->cursor, seen.id + 1);
    }
  }

 private:
  // Either this sees the slot claimed, or its claimer sees this row among its users.
  bool share(i64 id, const char* data, i64 row) const {
    Seen seen;
    const u64 age = (ring_.control->cursor.load(kRelaxed) & kIdMask) - id;
    if (age > oldest_shared(ring_.capacity) || !ring_.see(ring_.slot_of(id), id, seen) ||
        seen.id != id || std::memcmp(ring_.row(seen.slot), data, bytes) != 0) {
      return false;
    }
    RB_STEP("frame compared");
    raise_to(users_[seen.slot], row + 1);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return ring_.unchanged(seen);
  }

  const Ring& rows_;
  Ring ring_;
  atomic<i64>* hints_;  // By hash: the id of a recent frame that may have those bytes.
  atomic<i64>* users_;  // For each slot: the newest row that has used it, plus one.
};

}  // namespace rb
