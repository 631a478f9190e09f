// Putting rows into a queue, and taking them out.
#pragma once

#include "core/queue.h"
#include "core/write.h"
#include "window/fetching.h"
#include "window/row.h"

namespace rb {

// `write.receipt` must be set: a writer whose ids were voided may find no free slot for the rest
// of its rows, and its caller then tries again.
inline Status enqueue(const Ring& ring, const Queue& queue, const Write& write) {
  const i64 count = write.envs * write.steps;
  if (count == 0) return kOk;
  if (count > queue.limit && !queue.drops) return kTooLarge;
  Receipt& receipt = *write.receipt;
  const auto place_of = [&](i64 i) { return i % write.envs * write.steps + i / write.envs; };
  i64 done = receipt.resume(count, [&](i64 id, u64) {
    return id == kNoRow || queue.was_accepted(id, write.receipt_number);
  });
  for (i64 i = 0; i < done; ++i) write.report(ring, place_of(i), receipt.id_of(i));

  // A write begins once all of it fits the heap, or row by row if a reader is starved without it.
  Heap::Lease lease(ring.heap);
  const bool waits_for_heap = ring.heap && !queue.drops;
  if (waits_for_heap && done < count) {
    const i64 all = heap_bytes(ring.fields, write.columns, 0, count);
    if (!ring.heap->could_hold(all)) return kHeapTooSmall;
    const bool by_row = done || queue.has_starved_reader();
    const size_t next = place_of(done);
    lease.spared = queue.front();
    if (!lease.has_room(by_row ? heap_bytes(ring.fields, write.columns, next, next + 1) : all,
                        by_row))
      return kHeapFull;
  }

  i64 next_id = 0;
  if (!done && !queue.has_free_slot()) return kContended;
  if (!done && !queue.reserve(count, next_id)) return kFull;
  RB_STEP("ids taken");
  i64 end_id = done ? 0 : next_id + count;
  for (u64 failures = 0; done < count;) {
    if (next_id == end_id) {
      if (!queue.has_free_slot()) return flow::wake(ring.control->futexes[kReaders]), kContended;
      next_id = queue.take_ids(count - done);
      end_id = next_id + count - done;
    }
    const i64 id = next_id++;
    const u64 slot = ring.slot_of(id);
    bool stored = count - done > queue.limit;  // This same write would drop it.
    const u64 held = !stored && queue.open(id) ? ring.claim(slot, id) : 0;
    if (waits_for_heap) lease.spared = queue.front();
    if (held && !scatter_row(ring, slot, id, write.columns, place_of(done), &lease)) {
      ring.abandon(slot, held);
      for (--next_id; next_id < end_id;) queue.give_up(next_id++);
      flow::wake(ring.control->futexes[kReaders]);
      return waits_for_heap ? kHeapFull : kContended;
    }
    if (ring.heap && queue.drops) queue.drop_evicted();
    if (held || stored) receipt.attempt(done, id, held);
    if (held) {
      ring.publish(slot, held, false);
      stored = queue.accept(id, write.receipt_number) || (queue.drops && queue.lapped(id));
      RB_STEP("accepted");
    }
    receipt.settle(stored);
    if (stored) {
      write.report(ring, place_of(done++), id);
      failures = 0;
      continue;
    }
    queue.give_up(id);
    if (++failures < 2 * ring.capacity + 8) continue;
    while (next_id < end_id) queue.give_up(next_id++);
    flow::wake(ring.control->futexes[kReaders]);
    return kContended;
  }
  raise_to(ring.control->head, receipt.id_of(count - 1) + 1);
  if (receipt.take_count()) ring.control->write_count.fetch_add(count);
  flow::wake(ring.control->futexes[kReaders]);
  return kOk;
}

// Tells when the id at the front of the queue has gone without a verdict for too long.
class Patience {
 public:
  // The end of the ids that were taken before this one got stuck, or 0 while there is time.
  i64 overdue(const Ring& ring, i64 id, i64 cursor) {
    constexpr i64 kWaitMs = 200, kLoadMs = 10'000, kSlowestBytesPerMs = 50'000;
    const i64 now = os::coarse_clock_ms();
    if (id_.load() != id) {
      since_ms_ = now, cursor_ = cursor, id_ = id;
      return 0;
    }
    const i64 wait = ring.control->load_end.load() > id ? kLoadMs : kWaitMs;
    i64 bytes = ring.stride;
    for (const Field& field : ring.fields) bytes += field.heap ? field.stack * field.most : 0;
    return now - since_ms_ > wait + bytes / kSlowestBytesPerMs ? cursor_.load() : 0;
  }

 private:
  atomic<i64> id_ = kNoRow, cursor_ = 0, since_ms_ = 0;
};

// Fills the batch with the `count` oldest rows, or takes none.
inline Status dequeue(const Ring& ring, const Queue& queue, Patience& patience, Batch batch,
                      size_t count) {
  constexpr int kTries = 64;
  Futex& writers = ring.control->futexes[kWriters];
  std::vector<i64> wanted, labels(batch.ids ? 0 : 2 * count);
  if (!batch.ids) batch.slots = labels.data(), batch.ids = labels.data() + count;
  std::vector<Draw> draws;
  const WindowSpec rows;
  for (int tries = 0; tries < kTries; ++tries) {
    const Queue::Span span = Queue::span(ring);
    wanted.clear(), draws.clear();
    i64 id = span.tail;
    for (; id < span.cursor && wanted.size() < count; ++id) {
      const Queue::Fate fate = queue.fate(id, span.tail);
      if (fate == Queue::kOpen) break;
      if (fate == Queue::kAccepted) wanted.push_back(id), draws.push_back({ring.slot_of(id), 0});
    }

    if (wanted.size() == count) {
      // Writers that drop rows move the tail all the time, so there the rows are taken first.
      if (queue.drops && !queue.move(span, id)) continue;
      RowWindow window(ring, nullptr, rows, batch);
      const size_t copied = fetch(ring, window, draws, 0);
      const size_t right =
          std::mismatch(batch.ids, batch.ids + copied, wanted.begin()).first - batch.ids;
      if (right == count && (queue.drops || queue.move(span, id))) {
        meter::ages(ring, window.ages);
        ring.control->sample_count.fetch_add(count, kRelaxed);
        flow::wake(writers);
        return kOk;
      }
      if (queue.drops) ring.control->dropped.fetch_add(count, kRelaxed);
      if (right < count && Queue::span(ring).tail == span.tail) queue.disown(wanted[right]);
      continue;
    }

    // The move also shows that the tail has stood still while the verdicts were read.
    if (!queue.move(span, wanted.empty() ? id : wanted.front())) continue;
    if (id == span.cursor) {
      if (!queue.drops && ring.control->starved_at.load() <= id) {
        raise_to(ring.control->starved_at, id + 1);
        flow::wake(writers);
      }
      return kTooFew;
    }
    const i64 end = patience.overdue(ring, id, span.cursor);
    if (!end) return span.cursor - span.tail >= static_cast<i64>(count) ? kContended : kTooFew;
    for (; id < end; ++id) {
      if (queue.fate(id, span.tail) == Queue::kOpen) queue.give_up(id);
    }
    flow::wake(writers);
  }
  return kContended;
}

}  // namespace rb
