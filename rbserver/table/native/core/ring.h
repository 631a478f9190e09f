// The ring of stamped slots: claiming, publishing and checked reading.
// docs/architecture.md gives the protocol and the reason for each memory ordering.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/layout.h"
#include "core/random.h"
#include "platform/os.h"
#include "storage/backing.h"
#include "storage/field.h"

namespace rb {

constexpr i64 kPatienceMs = 200;  // Then whoever is awaited is taken to be stopped.

// A reader whose copy an update spoils tries again. From its second retry on it asks updaters to
// pause, which they do for a moment at most, so that a reader that dies or stops blocks nobody.
class Rereading {
 public:
  explicit Rereading(Control* control) : paused_(control->updates_paused) {}
  Rereading(const Rereading&) = delete;
  ~Rereading() {
    if (pausing_) paused_.store(0);
  }

  // Call before each retry. False once there have been too many.
  bool go_on() {
    if (++retries_ > 1 && !paused_.exchange(1)) pausing_ = true;
    return retries_ < kMost;
  }

 private:
  static constexpr int kMost = 100;
  atomic<u64>& paused_;
  int retries_ = 0;
  bool pausing_ = false;
};

// A row as a reader found it. What is read from the slot counts only if `unchanged` holds after.
struct Seen {
  u64 slot;
  u64 stamp;
  i64 id;
};

// Claims that this process has waited for in vain, so that it waits for each only once.
inline atomic<u64> stuck_claims[64];
inline atomic<size_t> stuck_claim_count;

struct Ring {
  Control* control = nullptr;
  Client* clients = nullptr;
  u64 capacity = 0;

  // Set once the schema is known.
  char* slots = nullptr;
  Links* links = nullptr;
  size_t stride = 0;
  size_t row_bytes = 0;  // As a row is written and read.
  std::vector<Field> fields;
  os::MappedFile file;
  const Heap* heap = nullptr;
  const Backing* backing = nullptr;  // Only in a lazy table.

  // This process's client number and generation, as they appear in a stamp.
  u64 owner = 0;
  int probe_fd = -1;  // -1 for a table in private memory, where nobody else can die.

  Slot& at(u64 slot) const { return *reinterpret_cast<Slot*>(slots + slot * stride); }
  char* row(u64 slot) const { return slots + slot * stride + sizeof(Slot); }
  u64 slot_of(i64 id) const { return static_cast<u64>(id) % capacity; }
  i64 floor() const { return control->floor.load(kAcquire) & kIdMask; }
  i64 head() const { return control->head.load(kAcquire) & kIdMask; }
  i64 evicted() const { return control->evicted.load(kRelaxed); }
  i64 oldest() const { return std::max(floor(), evicted()); }  // Lower ids are dead.
  i64 take_ids(i64 count) const { return control->cursor.fetch_add(count) & kIdMask; }

  bool is_backed(u64 slot) const { return !backing || slot < backing->backed(); }
  bool back(u64 slot) const { return !backing || backing->reach(slot + 1); }
  u64 stamp_of(u64 slot) const { return is_backed(slot) ? at(slot).stamp.load(kAcquire) : 0; }

  u64 length() const {
    const i64 published = head();  // First: a clear in between then gives 0, never too much.
    return std::clamp<i64>(published - floor(), 0, capacity);
  }

  // Takes over a client number whose lock the caller holds. Its count of tree changes is kept,
  // and returned, so that the repair is still owed if this process dies too.
  u32 join(u64 number) {
    const u64 state = clients[number].state.fetch_add(u64{1} << 32) + (u64{1} << 32);
    raise_to(control->clients_used, number + 1);
    owner = stamp::owner(number, state >> 32);
    return static_cast<u32>(state);
  }

  bool number_is_free(u64 number) const {
    return probe_fd >= 0 && !os::byte_is_locked(probe_fd, number);
  }

  // Call only after loading `held`: a probe made earlier could predate its holder.
  bool holder_is_dead(u64 held) const {
    const u64 holder = held & stamp::kOwnerMask, number = stamp::client(held);
    if (holder == owner) return false;
    const u64 generation = clients[number].state.load() >> 32;
    return holder != stamp::owner(number, generation) || number_is_free(number);
  }

  bool being_written(u64 slot) const {
    const u64 now = stamp_of(slot);
    return stamp::held(now) && !holder_is_dead(now);
  }

  // Waits a moment for the claim `held` to end. False if it has not, so that its holder is
  // probably stopped.
  bool outwait(u64 slot, u64 held) const {
    u64 joined_ms;  // Tells apart the clients of different tables.
    std::memcpy(&joined_ms, clients[stamp::client(held)].identity, sizeof joined_ms);
    const u64 key = mix(mix(mix(held) + slot) + joined_ms);
    if (std::ranges::any_of(stuck_claims, [&](auto& known) { return known == key; })) return false;
    const i64 deadline = os::coarse_clock_ms() + kPatienceMs;
    for (bool late = false; at(slot).stamp.load(kAcquire) == held && !holder_is_dead(held);) {
      if (late) return stuck_claims[stuck_claim_count++ % std::size(stuck_claims)] = key, false;
      late = os::coarse_clock_ms() >= deadline;
      os::yield();
    }
    return true;
  }

  // Returns the stamp now held, or 0 if a live writer holds the slot or a newer row is in it.
  u64 claim(u64 slot, i64 id) const {
    Slot& target = at(slot);
    for (;;) {
      u64 before = target.stamp.load(kAcquire);
      if (stamp::updating(before)) [[unlikely]]
        before = stamp_after_updates(slot, before);
      if (stamp::held(before) && !holder_is_dead(before)) return 0;
      if (target.id_plus_one.load(kRelaxed) > static_cast<u64>(id)) return 0;
      if (const u64 mine = claim_from(slot, before, id)) return mine;
    }
  }

  // The same, or 0 unless the stamp is still `before`.
  [[gnu::always_inline]] u64 claim_from(u64 slot, u64 before, i64 id) const {
    Slot& target = at(slot);
    RB_STEP("about to claim");
    const u64 mine = stamp::next_version(before) | owner | stamp::kHeld;
    if (!target.stamp.compare_exchange_strong(before, mine, std::memory_order_acq_rel)) return 0;
    std::atomic_thread_fence(kRelease);  // Whoever sees a new byte then sees the claim.
    RB_STEP("claimed");
    if (stamp::removed(before) && i64(target.id_plus_one.load(kRelaxed)) > floor()) [[unlikely]]
      control->removed.fetch_sub(1);
    target.id_plus_one.store(id + 1, kRelaxed);
    return mine;
  }

  // Returns the stamp now held, or 0 if the slot has changed since it was seen.
  u64 hold_to_update(Seen seen) const {
    RB_STEP("about to hold");
    const u64 mine = stamp::next_version(seen.stamp) | owner | stamp::kHeld | stamp::kLinked;
    if (!at(seen.slot).stamp.compare_exchange_strong(seen.stamp, mine)) return 0;
    std::atomic_thread_fence(kRelease);  // As after a claim.
    RB_STEP("held");
    return mine;
  }

  void publish(u64 slot, u64 held, bool linked) const {
    RB_STEP("about to publish");
    const u64 flags = stamp::kReady | (linked ? stamp::kLinked : 0);
    at(slot).stamp.store((held & ~(stamp::kStateMask | stamp::kLinked)) | flags, kRelease);
    RB_STEP("published");
  }

  void abandon(u64 slot, u64 held) const {
    at(slot).stamp.store(held & ~stamp::kStateMask, kRelease);
  }

  // The slot's stamp once running updates have let go of it.
  [[gnu::noinline, gnu::cold]] u64 stamp_after_updates(u64 slot, u64 now) const {
    Rereading rereading(control);
    for (u64 waited = 0; stamp::updating(now) && now != waited && rereading.go_on();) {
      outwait(slot, waited = now);
      now = at(slot).stamp.load(kAcquire);
    }
    return now;
  }

  // A row that is being updated is still the table's, so it is waited for and not passed over.
  [[gnu::always_inline]] bool see(u64 slot, i64 floor, Seen& seen) const {
    const Slot& source = at(slot);
    seen.slot = slot;
    if (!is_backed(slot)) [[unlikely]]
      return seen.stamp = 0, seen.id = kNoRow, false;
    seen.stamp = source.stamp.load(kAcquire);
    if (stamp::updating(seen.stamp)) [[unlikely]]
      seen.stamp = stamp_after_updates(slot, seen.stamp);
    seen.id = (source.id_plus_one.load(kRelaxed) & kIdMask) - 1;
    return stamp::ready(seen.stamp) && seen.id >= floor;
  }

  bool unchanged(const Seen& seen) const {
    std::atomic_thread_fence(kAcquire);  // The copy precedes the recheck.
    return at(seen.slot).stamp.load(kRelaxed) == seen.stamp;
  }

  // Also that the frames and values which were copied were the row's own.
  bool intact(const Seen& seen) const { return unchanged(seen) && seen.id >= evicted(); }

  // For a row that changed during its copy: true if it was only updated, and may be read again.
  [[gnu::noinline, gnu::cold]] bool see_again(Seen& seen) const {
    const i64 id = seen.id;
    return see(seen.slot, oldest(), seen) && seen.id == id;
  }

  // Longer rows are left to the hardware, which follows a sequential copy by itself.
  [[gnu::always_inline]] void prefetch_to_write(u64 slot) const {
    const char* start = reinterpret_cast<const char*>(&at(slot));
    for (size_t offset = 0; offset < std::min<size_t>(stride, 512); offset += 64)
      __builtin_prefetch(start + offset, 1);
  }

  // Kills every row, and returns the new floor. Ids never go back, so no writer in flight can
  // bring one to life. The first `reserved` ids from the floor on are the caller's.
  i64 raise_floor(i64 at_least, i64 reserved) const {
    i64 cursor = control->cursor.load(), floor;
    do {
      const u64 lowest = std::max(cursor & kIdMask, at_least);
      floor = ((lowest + capacity - 1) / capacity * capacity) & kIdMask;
    } while (!control->cursor.compare_exchange_weak(cursor, floor + reserved));
    RB_STEP("cursor moved");
    if (reserved) raise_to(control->load_end, floor + reserved);
    raise_to(control->floor, floor);
    return floor;
  }
};

}  // namespace rb
