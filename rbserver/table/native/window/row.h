// The window of a row alone.
#pragma once

#include "window/base.h"

namespace rb {

struct RowSpec : WindowSpec {
  static constexpr char kName[] = "row";
  static constexpr bool kLinked = false;
  using Args = std::tuple<>;

  explicit RowSpec(Args = {}) {}
};

class RowWindow : public WindowBase {
 public:
  using Spec = RowSpec;
  using WindowBase::WindowBase;

  size_t read(std::span<const Draw> draws, size_t place) {
    walker_.rows_visited += draws.size();
    for (size_t i = 0; i < std::min(kAhead, draws.size()); ++i) lines_.prefetch(draws[i].slot);
    if (!moves_) return read_any(draws, place);
    return choosy_ ? read_groups<true>(draws, place) : read_groups<false>(draws, place);
  }

  // Every slot counts, so that ranks agree on their shares whatever writers are doing.
  bool fits(u64) const { return true; }

  template <class Found>
  void scan(u64 first, u64 end, Found found) const {
    Seen seen;
    for (u64 slot = first; slot < end; ++slot) {
      if (ring_.see(slot, oldest_, seen)) found(slot);
    }
  }

 private:
  // Small groups spread the prefetches out, so that memory works while rows are copied.
  static constexpr size_t kGroup = Moves::kRowsAtOnce, kAhead = 32;

  template <bool kChoosy>
  [[gnu::noinline]] size_t read_groups(std::span<const Draw> draws, size_t place) {
    const Draw *next = draws.data(), *end = next + draws.size();
    for (; end - next >= i64{kGroup}; next += kGroup) {
      if (end - next >= i64{kAhead + kGroup}) {
        const Draw* soon = next + kAhead;
        lines_.prefetch(soon[0].slot, soon[1].slot, soon[2].slot, soon[3].slot);
      }
      place = read_group<kChoosy>(next, place) ? place + kGroup : read_any({next, kGroup}, place);
    }
    return read_any({next, end}, place);
  }

  // Short rows, all or none.
  template <bool kChoosy>
  [[gnu::always_inline]] bool read_group(const Draw* draws, size_t place) {
    Seen rows[kGroup];
#pragma GCC unroll 4
    for (size_t i = 0; i < kGroup; ++i) {
      if (!ring_.see(draws[i].slot, oldest_, rows[i])) return false;
    }
    moves_.copy(rows, kGroup, place);
#pragma GCC unroll 4
    for (size_t i = 0; i < kGroup; ++i) {
      if ((kChoosy && !is_meant(draws[i], rows[i])) || !ring_.intact(rows[i])) return false;
    }
    label(rows, kGroup, place);
    for (size_t i = 0; kChoosy && batch_.masses && i < kGroup; ++i)
      batch_.masses[place + i] = leaf::mass(draws[i].leaf);
    return true;
  }

  // Passes over the rows that are not whole. The longest are copied alone, which gives a writer
  // the least time to overtake them.
  [[gnu::noinline]] size_t read_any(std::span<const Draw> draws, size_t place) {
    const size_t group = batch_.row_bytes <= 1 << 20 ? kGroup : 1;
    for (size_t next = 0; next < draws.size();) {
      Seen rows[kGroup];
      float masses[kGroup];
      size_t count = 0;
      for (; count < group && next < draws.size(); ++next) {
        if (next + kAhead < draws.size()) lines_.prefetch(draws[next + kAhead].slot);
        const bool found = ring_.see(draws[next].slot, oldest_, rows[count]);
        masses[count] = leaf::mass(draws[next].leaf);
        count += drawn_fairly(draws[next], found, rows[count]);
      }
      gather(rows, count, place);
      for (size_t i = 0; i < count;) {
        if (ring_.intact(rows[i]) || read_again(rows[i], place + i)) {
          ++i;
          continue;
        }
        std::copy(rows + i + 1, rows + count, rows + i);
        std::copy(masses + i + 1, masses + count, masses + i);
        gather(rows + i, --count - i, place + i);
      }
      label(rows, count, place);
      if (batch_.masses) std::copy_n(masses, count, batch_.masses + place);
      place += count;
    }
    return place;
  }

  [[gnu::noinline]] bool read_again(Seen& row, size_t place) const {
    for (Rereading rereading(ring_.control); rereading.go_on() && ring_.see_again(row);) {
      if (!matches(row.slot)) break;
      gather(&row, 1, place);
      if (ring_.intact(row)) return true;
    }
    return false;
  }
};

}  // namespace rb
