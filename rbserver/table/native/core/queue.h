// A queue over the ring: each row is handed out at most once, in the order of the ids.
//
// Every id from the tail to the cursor gets one verdict, by compare-and-swap on its slot's word.
// Its writer accepts it once the row is published; anybody may void it before that, and the writer
// then stores the row again under a new id. So a writer that is dead or stopped holds nobody up.
// The ring has twice as many slots as the queue may hold rows, which leaves room for such holes
// and for a write that a starved reader lets in.
#pragma once

#include "core/receipt.h"
#include "core/ring.h"

namespace rb {

class Queue {
 public:
  enum Fate : u64 { kOpen, kAccepted, kVoid };

  static size_t bytes_for(u64 slots) { return (kMaxReceipts + slots) * sizeof(u64); }

  Queue(const Ring& ring, char* memory, bool drops)
      : limit(ring.capacity / 2),
        drops(drops),
        ring_(ring),
        accepted_(reinterpret_cast<atomic<i64>*>(memory)),
        verdicts_(reinterpret_cast<atomic<u64>*>(memory) + kMaxReceipts) {}

  const i64 limit;
  const bool drops;  // The oldest rows make way, instead of writers waiting.

  // The tail and the cursor at one moment. What is concluded from it holds only if `move` succeeds.
  struct Span {
    i64 word, tail, cursor;
  };

  static Span span(const Ring& ring) {
    constexpr u64 kMostLaps = 4096;  // Of holes. Damaged words must not make a walk endless.
    const i64 word = ring.control->tail.load(), floor = ring.floor();
    const i64 cursor = ring.control->cursor.load() & kIdMask;
    const i64 oldest = cursor - std::max<i64>(kMostLaps * ring.capacity, 1 << 24);
    return {word, std::min(std::max({word & kIdMask, floor, oldest, ring.evicted()}), cursor),
            cursor};
  }

  bool move(Span from, i64 tail) const {
    RB_STEP("about to move the tail");
    return ring_.control->tail.compare_exchange_strong(from.word, tail);
  }

  // An id whose slot holds an earlier row that still waits can never be accepted.
  Fate fate(i64 id, i64 tail) const {
    const Verdict found = read(id);
    if (found.id == id) return found.fate;
    return found.id > id || (found.fate == kAccepted && found.id >= tail) ? kVoid : kOpen;
  }

  bool has_holes(const Span& span) const { return ring_.control->void_end.load() > span.tail; }
  void note_hole(i64 id) const { raise_to(ring_.control->void_end, id + 1); }

  // Rows that wait or are being written.
  i64 occupied(const Span& span) const {
    if (!has_holes(span)) return span.cursor - span.tail;
    i64 count = 0;
    for (i64 id = span.tail; id < span.cursor; ++id) count += fate(id, span.tail) != kVoid;
    return count;
  }

  // The oldest id that is not void.
  i64 front() const {
    const Span now = span(ring_);
    i64 id = now.tail;
    while (has_holes(now) && id < now.cursor && fate(id, now.tail) == kVoid) ++id;
    return id;
  }

  // Writers take no ids without one, so holes cannot pile up while nothing can be stored.
  bool has_free_slot() const {
    const Span now = span(ring_);
    for (i64 id = now.cursor; id < now.cursor + static_cast<i64>(ring_.capacity); ++id) {
      if (fate(id, now.tail) == kOpen && !ring_.being_written(ring_.slot_of(id))) return true;
    }
    return false;
  }

  // Takes `count` ids if there is room for as many rows, or if a reader is starved without them.
  bool reserve(i64 count, i64& first) const {
    if (drops) return first = take_ids(count), true;
    for (;;) {
      const Span now = span(ring_);
      const bool wanted = ring_.control->starved_at.load() == now.cursor + 1;
      if (!wanted && occupied(now) + count > limit) return false;
      first = now.cursor;
      i64 word = ring_.control->cursor.load();
      if ((word & kIdMask) != first) continue;
      if (ring_.control->cursor.compare_exchange_strong(word, first + count)) return true;
    }
  }

  i64 take_ids(i64 count) const {
    const i64 first = ring_.take_ids(count);
    while (drops && !trim()) {
    }
    return first;
  }

  // Counts the rows that have lost their values as dropped.
  void drop_evicted() const {
    for (i64 word = ring_.control->tail.load();;) {
      const i64 end = ring_.evicted(), count = end - std::max(word & kIdMask, ring_.floor());
      if (count <= 0) return;
      if (ring_.control->tail.compare_exchange_strong(word, end))
        return void(ring_.control->dropped.fetch_add(count, kRelaxed));
    }
  }

  bool has_starved_reader() const {
    return ring_.control->starved_at.load() == span(ring_).cursor + 1;
  }

  // Makes `id` the one that its slot's verdict is about. Only then may its writer claim the slot.
  bool open(i64 id) const {
    const Verdict found = read(id);
    const bool in_use = found.fate == kOpen && ring_.being_written(ring_.slot_of(id));
    return !in_use && advance(id, kOpen);
  }

  // `receipt` is the writer's receipt's number plus one, or 0.
  bool accept(i64 id, u64 receipt) const {
    u64 open = word_for(id, kOpen);
    RB_STEP("about to accept");
    return word(id).compare_exchange_strong(open, word_for(id, kAccepted) | receipt << 2);
  }

  void give_up(i64 id) const {
    note_hole(id);
    while (fate(id, span(ring_).tail) == kOpen && !advance(id, kVoid) && id >= span(ring_).tail) {
    }
  }

  // For an accepted row whose slot does not hold it, as after a power cut.
  void disown(i64 id) const {
    const Verdict found = read(id);
    u64 seen = found.word;
    if (found.id == id) word(id).compare_exchange_strong(seen, word_for(id, kVoid));
    note_hole(id);
  }

  // For a row that is removed. A reader that has already copied it may still take it.
  bool withdraw(i64 id) const {
    Verdict found = read(id);
    if (found.id != id || found.fate != kAccepted) return false;
    note_hole(id);
    return word(id).compare_exchange_strong(found.word, word_for(id, kVoid));
  }

  bool lapped(i64 id) const { return read(id).id > id; }

  // For a writer that died in the attempt. `id` is the highest that this receipt has tried.
  bool was_accepted(i64 id, u64 receipt) const {
    give_up(id);
    const Verdict found = read(id);
    if (found.id == id) return found.fate == kAccepted;
    return receipt && accepted_[receipt - 1].load() > id;
  }

 private:
  // A word, from the top: lap plus one (48 bits), receipt number plus one (14), fate (2).
  struct Verdict {
    u64 word;
    i64 id;
    Fate fate;
  };

  atomic<u64>& word(i64 id) const { return verdicts_[ring_.slot_of(id)]; }
  u64 word_for(i64 id, Fate fate) const { return (id / ring_.capacity + 1) << 16 | fate; }

  Verdict read(i64 id) const {
    const u64 found = word(id).load(), lap = found >> 16;
    if (lap == 0) return {found, kNoRow, kVoid};
    const i64 about = ((lap - 1) * ring_.capacity + ring_.slot_of(id)) & kIdMask;
    return {found, about, static_cast<Fate>(std::min<u64>(found & 3, kVoid))};
  }

  // The tail is loaded after the verdict. A reader passes an id without voiding it only together
  // with the row that waits in its slot, so once that row has gone, the tail tells.
  bool advance(i64 id, Fate fate) const {
    for (;;) {
      Verdict found = read(id);
      const i64 tail = span(ring_).tail;
      if (id < tail || found.id > id) return false;
      if (found.id == id && (found.fate != kOpen || fate == kOpen)) return false;
      if (found.fate == kAccepted && found.id >= tail) return false;
      const u64 receipt = (found.word & 0xffff) >> 2;
      if (receipt && receipt <= kMaxReceipts) raise_to(accepted_[receipt - 1], found.id + 1);
      if (word(id).compare_exchange_strong(found.word, word_for(id, fate))) return true;
    }
  }

  // Drops all but the newest rows. False if somebody else moved the tail first.
  bool trim() const {
    const Span now = span(ring_);
    const i64 excess = occupied(now) - limit;
    if (excess <= 0) return true;
    i64 tail = now.tail + excess;
    if (has_holes(now)) {
      tail = now.tail;
      for (i64 left = excess; left && tail < now.cursor; ++tail) {
        left -= fate(tail, now.tail) != kVoid;
      }
    }
    if (!move(now, tail)) return false;
    ring_.control->dropped.fetch_add(excess, kRelaxed);
    return true;
  }

  const Ring& ring_;
  atomic<i64>* accepted_;  // For each receipt, the end of its ids whose verdicts were written over.
  atomic<u64>* verdicts_;
};

}  // namespace rb
