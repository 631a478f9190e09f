// A heap whose values stay for as long as their rows do. Each of its segments is a block that names
// the row that has it, and is free once that row is not live: nobody has to give it back. A late
// field's block also names its lease, and is free if that has ended with the field still missing.
#pragma once

#include "storage/heap.h"
#include "tasks/board.h"

namespace rb {

using u16 = std::uint16_t;

// One call's claims, in one heap.
class Blocks {
 public:
  Blocks(const Board& board, const Field& field, u32 serial)
      : board_(board),
        heap_(*field.heap),
        block_(heap_.shape.segment),
        late_(field.late),
        lease_(i64{u16(serial)} << kRowBits) {}

  i64 bytes_for(Bytes value) const {
    return value.empty() ? 0 : (kPrefix + value.size() + block_ - 1) / block_ * block_;
  }

  // Goes on as if the value had been given room. Nothing shared is changed.
  bool would_fit(Bytes value) {
    if (value.empty()) return true;
    const i64 bytes = bytes_for(value), from = planned_end_ ? planned_ : start_of(heap_.cursor());
    const i64 start =
        find(from, bytes, planned_end_ ? planned_end_ : from + heap_.shape.size + bytes);
    if (!planned_end_) planned_end_ = start + heap_.shape.size;
    return planned_ = start + bytes, start != kNoRow;
  }

  // Returns the position that the value will have, or kNoRow. The row must be live.
  i64 claim(Bytes value, i64 row) {
    if (value.empty()) return 0;
    const i64 bytes = bytes_for(value);
    for (;;) {
      i64 word = heap_.control.cursor.load();
      const i64 from = start_of(word & kIdMask);
      const i64 start = find(from, bytes, from + heap_.shape.size + bytes);
      if (start == kNoRow) return kNoRow;
      if (!heap_.control.cursor.compare_exchange_strong(word, start + bytes)) continue;
      RB_STEP("heap reserved");
      Run& run = runs_.emplace_back(Run{start, start, lease_ | (row + 1)});
      for (i64 owner; run.end < start + bytes && is_free(owner = owner_at(run.end).load());
           run.end += block_) {
        if (!owner_at(run.end).compare_exchange_strong(owner, run.owner)) break;
      }
      if (run.end == start + bytes) return start + kPrefix;
      give_back(run), runs_.pop_back();
    }
  }

  void give_back() {
    for (const Run& run : runs_) give_back(run);
  }

 private:
  struct Run {
    i64 start, end, owner;
  };

  static constexpr int kRowBits = 47;

  i64 start_of(i64 position) const { return (position + block_ - 1) / block_ * block_; }
  atomic<i64>& owner_at(i64 position) const { return heap_.owner_at(position); }

  // A value that is no longer needed never is again.
  bool is_free(i64 owner) {
    if (!owner || owner == gone_) return true;
    if (owner == live_) return false;
    const i64 id = (owner - 1) & ((i64{1} << kRowBits) - 1);
    if (board_.is_live(id, memo_) && !(late_ && is_withdrawn(id, owner >> kRowBits)))
      return live_ = owner, false;
    return gone_ = owner, true;
  }

  // In this order: a finish sets the flag before the mark, and a filler holds the row before it
  // looks at its lease.
  bool is_withdrawn(i64 id, u16 lease) {
    Seen row{board_.ring.slot_of(id), 0, id};
    for (size_t task = 0; task < board_.tasks; ++task) {
      const u64 now = board_.resolve(row, task, memo_);
      if (mark::state(now) == mark::kLeased && u16(now >> 8) == lease) return false;
    }
    return !(board_.flags_of(row) & late_) && board_.look(row.slot, row) == Board::kRow;
  }

  i64 find(i64 start, i64 bytes, i64 limit) {
    for (i64 at = start; start + bytes <= limit; at += block_) {
      if (at == start + bytes) return start;
      if (!is_free(owner_at(at).load())) start = at + block_;
    }
    return kNoRow;
  }

  void give_back(const Run& run) const {
    for (i64 at = run.start; at < run.end; at += block_) {
      i64 owner = run.owner;
      owner_at(at).compare_exchange_strong(owner, 0);
    }
  }

  const Board& board_;
  const Heap& heap_;
  const i64 block_;
  const u64 late_;
  const i64 lease_;
  Board::Memo memo_;
  i64 gone_ = 0, live_ = 0, planned_ = 0, planned_end_ = 0;
  std::vector<Run> runs_;
};

}  // namespace rb
