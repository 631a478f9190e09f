// The counters behind `rbserver status`. Nothing that a table promises depends on them.
#pragma once

#include "core/ring.h"

namespace rb {

#ifdef RB_NO_METERS  // For the benchmark that measures what they cost.
constexpr bool kMetered = false;
#else
constexpr bool kMetered = true;
#endif

// The ages of sampled rows, each being the number of rows that were written after it.
struct Ages {
  u64 rows = 0;
  u64 id_sum = 0;  // It may wrap; the sum of the ages still comes out right.

  void add(const Seen* seen, size_t count) {
    if (!kMetered) return;
    rows += count;
    for (size_t i = 0; i < count; ++i) id_sum += seen[i].id;
  }
};

namespace meter {

inline Client& own(const Ring& ring) { return ring.clients[stamp::client(ring.owner)]; }

inline void call(const Ring& ring) {
  if (kMetered) own(ring).active_ms.store(os::wall_clock_ms(), kRelaxed);
}

inline void rows(const Ring& ring, Side side, u64 count) {
  if (kMetered) own(ring).rows[side].fetch_add(count, kRelaxed);
  call(ring);
}

inline void ages(const Ring& ring, const Ages& ages) {
  if (!kMetered) return;
  const i64 sum = ages.rows * (ring.head() - 1) - ages.id_sum;
  ring.control->aged_rows.fetch_add(ages.rows, kRelaxed);
  ring.control->age_sum.fetch_add(std::max<i64>(sum, 0), kRelaxed);
}

// Call after each slice of a wait.
inline void wait(const Ring& ring, Side side, double seconds) {
  const u64 microseconds = std::clamp(seconds, 0.0, 1e6) * 1e6;
  own(ring).blocked_us[side].fetch_add(microseconds, kRelaxed);
  own(ring).waited.store(os::wall_clock_ms() * 2 + side, kRelaxed);
  ring.control->blocked_us[side].fetch_add(microseconds, kRelaxed);
}

}  // namespace meter
}  // namespace rb
