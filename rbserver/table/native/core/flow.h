// Flow control, and the futexes that waiting processes sleep on.
//
// The limiter is one word, `balance`. Rows past min_size add samples_per_insert to it and sampled
// rows take one away. It reserves nothing, so death leaks nothing, and it admits a whole batch
// whenever that side is not ahead, so both sides can never be held back together.
#pragma once

#include "core/ring.h"

namespace rb::flow {

// Call before the attempt that may fail; sleep on the ticket after it.
inline u32 arm(Futex& futex) {
  const u32 ticket = futex.sequence.load();
  futex.armed.store(1);
  std::atomic_thread_fence(std::memory_order_seq_cst);  // Arming precedes the attempt.
  return ticket;
}

inline void wake(Futex& futex) {
  if (!futex.armed.load()) return;
  futex.armed.store(0);
  futex.sequence.fetch_add(1);
  os::wake_all(futex.sequence);
}

inline void wake_everyone(const Ring& ring) {
  for (Futex& futex : ring.control->futexes) wake(futex);
}

inline bool limited(const Control& control) {
  return control.samples_per_insert.load(kRelaxed) > 0;
}

inline bool enough_rows(const Ring& ring) {
  return static_cast<i64>(ring.length()) >= std::max<i64>(ring.control->min_size, 1);
}

inline Status admit_write(const Ring& ring, bool paced) {
  const Control& control = *ring.control;
  if (control.finished.load(kRelaxed)) return kFinished;
  const bool ahead = paced && limited(control) && control.balance > control.tolerance;
  return ahead && enough_rows(ring) ? kHeldBack : kOk;
}

inline Status admit_sample(const Ring& ring, bool paced) {
  const Control& control = *ring.control;
  if (!enough_rows(ring)) return kTooFew;
  return paced && limited(control) && control.balance < -control.tolerance ? kHeldBack : kOk;
}

// Call once the rows are published, the last of them as `end_id - 1`.
inline void count_write(const Ring& ring, i64 rows, i64 end_id, bool paced) {
  Control& control = *ring.control;
  control.write_count.fetch_add(rows);
  if (paced && limited(control)) {
    const i64 min_size = std::clamp<i64>(control.min_size, 0, ring.capacity);
    const i64 past_min_size = std::clamp<i64>(end_id - ring.floor() - min_size, 0, rows);
    control.balance.fetch_add(past_min_size * control.samples_per_insert);
  }
  Futex& futex = control.futexes[kReaders];
  if (futex.armed.load() && admit_sample(ring, true) == kOk) wake(futex);
}

inline void count_sample(const Ring& ring, i64 rows, bool paced) {
  Control& control = *ring.control;
  control.sample_count.fetch_add(rows, kRelaxed);
  if (!paced || !limited(control)) return;
  if (control.balance.fetch_sub(rows) - rows <= control.tolerance) wake(control.futexes[kWriters]);
}

// A learner that finds nothing to draw cannot pay what it owes, so it lets one more write in.
inline void forgive(const Ring& ring) {
  Control& control = *ring.control;
  double balance = control.balance;
  if (balance > control.tolerance &&
      control.balance.compare_exchange_strong(balance, control.tolerance)) {
    wake(control.futexes[kWriters]);
  }
}

}  // namespace rb::flow
