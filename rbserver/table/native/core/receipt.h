// How far one write has got, so that a retry stores the rest of its rows and none of them twice.
// The server keeps one for each remote writer in the table's files. It may be killed between any
// two of these stores, so each leaves the receipt true.
#pragma once

#include <vector>

#include "core/layout.h"

namespace rb {

constexpr u64 kMaxReceipts = 4096;

class alignas(64) Receipt {
 public:
  // False for a call that came before the one on record, or that was marked as finished.
  bool begin(u64 sequence) {
    const u64 now = sequence_.load();
    if (now >= 2 * sequence) return now == 2 * sequence;
    sequence_.store(now | 1);
    restart();
    sequence_.store(2 * sequence);
    return true;
  }

  void finish(u64 sequence) { raise_to(sequence_, 2 * sequence + 1); }

  void restart() {
    progress_.store(0);
    run_count_.store(0);
    counted_.store(0);
  }

  bool begun() const { return progress_.load(kRelaxed); }

  // The rows known to be stored.
  i64 done() const { return progress_.load(kRelaxed) / 2; }

  // Row `index` is about to be published. Whether it was can be told from `id` and `held`.
  void attempt(i64 index, i64 id, u64 held) {
    const u64 count = run_count_.load(kRelaxed);
    Run& last = runs_[(count - 1) % kRuns];
    if (count && last.index.load(kRelaxed) == index) {
      last.id.store(id, kRelease);
    } else if (!count || last.id.load(kRelaxed) + (index - last.index.load(kRelaxed)) != id) {
      runs_[count % kRuns].index.store(index, kRelease);
      runs_[count % kRuns].id.store(id, kRelease);
      run_count_.store(count + 1, kRelease);
    }
    held_.store(held, kRelease);
    progress_.store(2 * index + 1, kRelease);
  }

  void settle(bool stored) { progress_.store(2 * (done() + stored), kRelease); }

  // Settles an attempt that was cut short, and returns how many of `count` rows are stored.
  template <class WasStored>
  i64 resume(i64 count, WasStored was_stored) {
    if (progress_.load(kRelaxed) % 2) settle(was_stored(id_of(done()), held_.load(kRelaxed)));
    return std::min(done(), count);
  }

  // kNoRow if the write's ids have had so many gaps since that this one is forgotten.
  i64 id_of(i64 index) const {
    const u64 count = run_count_.load(kRelaxed);
    for (u64 back = 1; back <= std::min(count, kRuns - 1); ++back) {
      const Run& run = runs_[(count - back) % kRuns];
      if (run.index <= index) return (static_cast<u64>(run.id) + index - run.index) & kIdMask;
    }
    return kNoRow;
  }

  // The ids of all rows that call `sequence` may have stored.
  std::vector<i64> ids_of(u64 sequence) const {
    std::vector<i64> ids;
    const i64 count = sequence_.load() == 2 * sequence ? (progress_.load() + 1) / 2 : 0;
    for (i64 index = 0; index < count; ++index) {
      if (const i64 id = id_of(index); id != kNoRow && id != kIdMask) ids.push_back(id);
    }
    return ids;
  }

  // True once only, so that a write is counted no more than once.
  bool take_count() { return !counted_.exchange(1); }

 private:
  static constexpr u64 kRuns = 28;

  struct Run {
    atomic<i64> index, id;  // The rows from `index` on have consecutive ids.
  };

  [[maybe_unused]] char owner_[32 - 8];  // Python's: the writer's name, and when it last came.
  atomic<u64> sequence_;                 // Twice the call's number, plus one if it is finished.
  atomic<u64> progress_;                 // Twice the rows stored, plus one during an attempt.
  atomic<u64> held_, counted_, run_count_;
  Run runs_[kRuns];
};
static_assert(sizeof(Receipt) == 512);

}  // namespace rb
