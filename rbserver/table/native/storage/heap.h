// Values at their real size, in a ring of bytes. A row holds their positions, which only rise.
//
// Each segment of the ring knows the newest row that has a value there. Whoever moves the cursor
// first raises the table's `evicted` past the rows in its way, so a reader checks that one word.
// A writer announces the bytes that it is copying, and a later lap goes round them while it lives.
#pragma once

#include "storage/arena.h"
#include "storage/frames.h"

namespace rb {

class Heap {
 public:
  // At least `bytes` of room. `shared` is how many values that rows share it is expected to hold.
  struct Shape {
    // With a `block`, that is the size of a segment, and tasks/blocks.h hands them out.
    Shape(u64 bytes, u64 shared, u64 block)
        : has_blocks(block),
          segment(block ? block : std::max<u64>(std::bit_floor(bytes / 4096), 512)),
          segments((bytes + segment - 1) / segment + 4),
          size(segment * segments),
          hints(shared ? FrameRing::hints_for(shared) : 0),
          oldest_shared(
              shared ? std::min<u64>(size / shared * FrameRing::oldest_shared(shared), size / 4)
                     : 0) {}

    size_t index_bytes() const {
      return (4096 + kWriters * sizeof(Writer) + 8 * (users() + hints) + 4095) & ~size_t{4095};
    }

    i64 users() const { return has_blocks ? segments : 2 * segments; }

    bool has_blocks;
    i64 segment, segments, size, hints, oldest_shared;
  };

  Heap(const Ring& rows, char* memory, Shape shape)
      : shape(shape),
        control(*reinterpret_cast<Control*>(memory)),
        rows_(rows),
        writers_(reinterpret_cast<Writer*>(memory + 4096)),
        users_(reinterpret_cast<atomic<i64>*>(writers_ + kWriters)),
        hints_(users_ + shape.users()),
        bytes_(memory + shape.index_bytes()) {}

  const Shape shape;
  Control& control;  // Of which `cursor`, `clients_used` and `backed` are used.
  const Backing* backing = nullptr;

  i64 cursor() const { return control.cursor.load() & kIdMask; }
  const char* address(i64 position) const { return bytes_ + u64(position) % shape.size; }
  bool could_hold(i64 bytes) const { return bytes <= shape.size - 3 * shape.segment; }

  atomic<i64>& owner_at(i64 position) const {
    return users_[position / shape.segment % shape.segments];
  }

  // Into room that the caller has to itself.
  void store(i64 position, Bytes value) const {
    const u32 size = value.size();
    write(position - kPrefix, {reinterpret_cast<const char*>(&size), kPrefix});
    RB_STEP("heap begun");
    write(position, value);
  }

  // Any position is safe. The copy counts only if its row is intact afterwards.
  i64 copy_out(i64 position, size_t most, Arena& arena) const {
    if (!position) return 0;
    if (position < i64(kPrefix) || position > cursor()) return kDamaged;
    RB_STEP("about to read the heap");
    u32 size;
    read(position - kPrefix, reinterpret_cast<char*>(&size), kPrefix);
    if (!size || size > most || position + size > cursor()) return kDamaged;
    char* to = nullptr;
    const i64 reference = arena.add(size, to);
    read(position, to, size);
    return reference;
  }

  // After a power cut, with the table to itself: this, and `adopt` for each row's values.
  void repair() const {
    for (Writer& writer : writers()) writer.owner = 0, writer.end = 0, writer.wants = 0;
  }

  void adopt(i64 position, size_t most, i64 row) const {
    if (shape.has_blocks || position < i64(kPrefix) || position > kIdMask) return;
    if (backing && !backing->reach(position)) return;
    u32 size;
    read(position - kPrefix, reinterpret_cast<char*>(&size), kPrefix);
    const i64 end = position + std::min<size_t>(size, most);
    if (!backing || backing->reach(end)) raise_to(control.cursor, end);
    raise_to(user_at(position - kPrefix), row + 1);
  }

  class Lease;

 private:
  static constexpr size_t kWriters = 1024;

  // Held for one call. A holder that dies leaves it as it was, and the next taker resets it.
  struct alignas(64) Writer {
    atomic<u64> owner;       // As in a held stamp, or 0.
    atomic<i64> start, end;  // What it is copying into; `end` is 0 between copies.
    atomic<i64> wants;       // In a queue, the bytes that its write has yet to take.
  };

  std::span<Writer> writers() const {
    return {writers_, std::min<size_t>(control.clients_used.load(), kWriters)};
  }

  bool is_alive(const Writer& writer) const {
    const u64 owner = writer.owner.load();
    return owner && !rows_.holder_is_dead(owner);
  }

  // There are two laps of them, so that a segment's new rows are not evicted with its old ones.
  atomic<i64>& user_at(i64 position) const {
    return users_[position / shape.segment % (2 * shape.segments)];
  }

  // The newest row, plus one, that would lose a value if the cursor went from `start` to `end`.
  i64 user_in_the_way(i64 start, i64 end) const {
    i64 newest = 0;
    for (i64 at = std::max<i64>(start - start % shape.segment - shape.size, 0);
         at < end - shape.size; at += shape.segment) {
      newest = std::max(newest, user_at(at).load() & kIdMask);
    }
    return newest;
  }

  // Calls `copy(address, bytes before it, bytes)` for each part of a range that may wrap.
  void each_part(i64 position, size_t bytes, auto copy) const {
    const size_t at = position % shape.size, first = std::min<size_t>(bytes, shape.size - at);
    copy(bytes_ + at, 0, first);
    if (first < bytes) copy(bytes_, first, bytes - first);
  }

  void read(i64 position, char* to, size_t bytes) const {
    each_part(position, bytes, [&](char* at, size_t done, size_t n) { memcpy(to + done, at, n); });
  }

  void write(i64 position, Bytes value) const {
    each_part(position, value.size(),
              [&](char* at, size_t done, size_t n) { memcpy(at, value.data() + done, n); });
  }

  // Either an evicter sees this row among the segment's users, or this sees the cursor near it.
  bool share(i64 position, Bytes value, i64 row, i64 oldest) const {
    const auto is_recent = [&](i64 now) {
      return position + i64(value.size()) <= now && now - position <= oldest;
    };
    if (position < i64(kPrefix) || !is_recent(cursor())) return false;
    u32 size;
    read(position - kPrefix, reinterpret_cast<char*>(&size), kPrefix);
    bool same = size == value.size();
    each_part(position, same ? size : 0, [&](char* at, size_t done, size_t bytes) {
      same = same && std::memcmp(at, value.data() + done, bytes) == 0;
    });
    if (!same) return false;
    RB_STEP("frame compared");
    raise_to(user_at(position - kPrefix), row + 1);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return is_recent(cursor());
  }

  const Ring& rows_;
  Writer* writers_;
  atomic<i64>*
      users_;  // For each segment: the newest row with a value that starts there, plus one.
  atomic<i64>* hints_;  // By hash: the position of a recent value that may have those bytes.
  char* bytes_;
};

// One call's right to add values.
class Heap::Lease {
 public:
  // The heap may be null. Writes evict a segment ahead, so that a load, which does not, has room
  // for the rows that were saved. It also shares older values, since its first rows bring all of
  // their frames.
  explicit Lease(const Heap* heap, bool loading = false) : heap_(heap) {
    if (!heap) return;
    margin_ = loading ? 0 : heap->shape.segment;
    oldest_shared_ = heap->shape.oldest_shared * (1 + loading);
    const u64 owner = heap->rows_.owner | stamp::kHeld;
    for (const bool dead_too : {false, true}) {
      for (Writer& writer : dead_too ? std::span(heap->writers_, kWriters) : heap->writers()) {
        u64 before = writer.owner.load();
        if (before && !(dead_too && heap->rows_.holder_is_dead(before))) continue;
        if (!writer.owner.compare_exchange_strong(before, owner)) continue;
        writer.end = 0, writer.wants = 0, mine_ = &writer;
        raise_to<u64>(heap->control.clients_used, mine_ - heap->writers_ + 1);
        return;
      }
    }
  }
  Lease(const Lease&) = delete;
  ~Lease() {
    if (mine_) mine_->wants = 0, mine_->owner = 0;
  }

  i64 spared = kIdMask;  // No row from this id on may be evicted.

  // Whether so many bytes fit, beside those of other writes that have begun unless `alone`.
  bool has_room(i64 bytes, bool alone) {
    if (!mine_) return !heap_;
    mine_->wants = bytes;
    for (const Writer& other : heap_->writers()) {
      const i64 wants = std::clamp<i64>(other.wants.load(), 0, heap_->shape.size);
      if (!alone && &other != mine_ && wants && heap_->is_alive(other)) bytes += wants;
    }
    const i64 start = heap_->cursor();
    return heap_->could_hold(bytes) &&
           heap_->user_in_the_way(start, start + bytes + margin_) <= spared;
  }

  // Returns the position of these bytes, kept for `row`; kNoRow if there is no room.
  i64 put(Bytes value, i64 row, bool shared) {
    if (value.empty()) return 0;
    if (!mine_) return kNoRow;
    const Heap& heap = *heap_;
    atomic<i64>* hint = nullptr;
    if (shared && heap.shape.hints) {
      hint = &heap.hints_[hash_bytes(value.data(), value.size()) & (heap.shape.hints - 1)];
      if (const i64 known = hint->load(kAcquire) & kIdMask;
          heap.share(known, value, row, oldest_shared_))
        return known;
    }
    const i64 start = reserve(kPrefix + value.size(), row);
    if (start != kNoRow) {
      std::atomic_thread_fence(kRelease);  // Whoever sees a new byte then sees the eviction.
      heap.store(start + kPrefix, value);
      if (hint) hint->store(start + kPrefix, kRelease);
    }
    mine_->end.store(0, kRelease);
    return start == kNoRow ? kNoRow : start + kPrefix;
  }

 private:
  // All that others rely on comes before the swap, so a death at any point leaves nothing undone.
  i64 reserve(i64 bytes, i64 row) {
    const Heap& heap = *heap_;
    for (i64 skipped = 0; skipped < heap.shape.size;) {
      i64 word = heap.control.cursor.load();
      const i64 start = word & kIdMask, copy_end = end_of_copy_in(start, start + bytes);
      const i64 end = copy_end ? copy_end : start + bytes;
      if (heap.backing && !heap.backing->reach(end)) break;
      const i64 user = heap.user_in_the_way(start, end + margin_);
      if (heap.control.cursor.load() != word) continue;  // Those may have been a later lap's rows.
      if (user > spared) break;
      raise_to(heap.rows_.control->evicted, user);
      RB_STEP("rows evicted");
      if (!copy_end) raise_to(heap.user_at(start), row + 1), mine_->start = start, mine_->end = end;
      if (!heap.control.cursor.compare_exchange_strong(word, end)) continue;
      RB_STEP("heap reserved");
      if (!copy_end && !end_of_copy_in(start, end)) {
        if (const i64 wants = mine_->wants.load(kRelaxed)) mine_->wants = wants - bytes;
        return start;
      }
      mine_->end = 0, skipped += end - start;
    }
    return kNoRow;
  }

  // Of a writer of an earlier lap, who may be stopped and go on at any time; or 0.
  i64 end_of_copy_in(i64 start, i64 end) const {
    const i64 size = heap_->shape.size;
    for (const Writer& other : heap_->writers()) {
      const i64 their_end = other.end.load() & kIdMask, theirs = other.start.load() & kIdMask;
      if (!their_end || end - theirs <= size) continue;
      const i64 ahead = (start - theirs) % size,
                bytes = std::clamp<i64>(their_end - theirs, 0, size);
      if ((ahead < bytes || size - ahead < end - start) && heap_->is_alive(other))
        return start - ahead + bytes + (ahead < bytes ? 0 : size);
    }
    return 0;
  }

  const Heap* heap_;
  Writer* mine_ = nullptr;
  i64 margin_ = 0, oldest_shared_ = 0;
};

}  // namespace rb
