// Windows: what is read around each row that a sampler picks. Each has the same three calls:
//
//   read(draws, place)  copies the windows of those draws that are valid to consecutive places
//                       of the batch, and returns the next free place
//   fits(slot)          whether a window can be read there, without copying
//   scan(first, end, found)
//                       over all ranges of slots, calls `found` with every such slot, visiting each
//                       row a bounded number of times
#pragma once

#include <utility>

#include "copy.h"
#include "crew.h"
#include "episodes.h"
#include "meters.h"
#include "moves.h"
#include "shortcuts.h"
#include "tree.h"

namespace rb {

enum class Pad { kNone, kShort, kTail };

struct WindowSpec {
  enum Kind { kRow, kSlice, kNStep, kHindsight } kind = kRow;
  size_t length = 1;
  EpisodeRule episodes;

  // For kSlice.
  Pad pad = Pad::kNone;
  std::vector<std::pair<size_t, std::vector<char>>> fillers;  // Fields not padded with zeros.

  // For kNStep.
  double gamma = 1;
  std::vector<std::pair<size_t, bool>> rewards;  // Each field, and whether it holds doubles.
  Scalar terminated, truncated;  // With no `terminated`, any end that is no truncation is one.
  std::vector<bool> from_last_step;

  // For kHindsight.
  double ratio = 0;
  bool final_step = false;
  std::shared_ptr<Shortcuts> shortcuts;
  std::vector<i64> achieved;  // For each field: the one that replaces it, or -1 if it is no goal.

  // Whether a window can be read by this without leaving the rows.
  bool suits(const Ring& ring) const {
    if (kind == kRow) return true;
    const std::vector<Field>& fields = ring.fields;
    const size_t stored = fields.back().offset + fields.back().stored_bytes();
    const auto inside = [&](const Scalar& scalar) {
      return scalar.bytes <= std::min<size_t>(8, stored) && scalar.offset <= stored - scalar.bytes;
    };
    bool suited = length >= 1 && std::ranges::all_of(episodes.ends, inside) &&
                  inside(episodes.trajectory) && inside(terminated) && inside(truncated);
    for (const auto& [i, element] : fillers) {
      suited &= i < fields.size() && element.size() && fields[i].bytes % element.size() == 0;
    }
    if (kind == kNStep) suited &= from_last_step.size() == fields.size();
    for (const auto& [i, _] : rewards) suited &= i < fields.size() && !fields[i].frames;
    if (kind == kHindsight) suited &= achieved.size() == fields.size() && ratio >= 0 && ratio <= 1;
    for (size_t i = 0; suited && kind == kHindsight && i < fields.size(); ++i) {
      suited = achieved[i] < 0 ||
               (achieved[i] < std::ssize(fields) && fields[achieved[i]].bytes == fields[i].bytes);
    }
    return suited;
  }
};

class WindowBase {
 public:
  // `tree` is set when the draws are prioritized.
  WindowBase(const Ring& ring, const Tree* tree, const WindowSpec& spec, const Batch& batch)
      : ring_(ring),
        tree_(tree),
        spec_(spec),
        batch_(batch),
        floor_(ring.floor()),
        oldest_(ring.oldest()),
        length_(ring.length()),
        lines_(ring, batch),
        walker_(ring, spec.episodes,
                spec.kind == WindowSpec::kHindsight ? std::nullopt : std::optional(lines_),
                oldest_),
        moves_(ring, batch.columns) {}

  u64 rows_visited() const { return walker_.rows_visited; }
  bool outdated() const { return ring_.floor() != floor_ || ring_.oldest() != oldest_; }
  u64 longest_run = 0;  // Set by a Slice's scan.
  Ages ages;            // Of the rows that were read.
  u64 salt = 0;         // For the window's own random choices.

  const Batch& batch() const { return batch_; }
  const WindowSpec& spec() const { return spec_; }

  bool present(const Draw& draw) {
    Seen seen;
    const bool found = ring_.see(draw.slot, oldest_, seen);
    if (drawn_fairly(draw, found, seen)) return true;
    return ++walker_.rows_visited, false;
  }

  // These two suit a window that any linked row can start.
  bool fits(u64 slot) {
    Step anchor;
    return walker_.load(slot, anchor);
  }

  template <class Found>
  void scan(u64 first, u64 end, Found found) {
    for (u64 slot = first; slot < end; ++slot) {
      if (fits(slot)) found(slot);
    }
  }

  // For copies that read on other threads.
  void forget_counts() { walker_.rows_visited = 0, ages = {}; }
  void absorb(const WindowBase& other) {
    walker_.rows_visited += other.rows_visited();
    ages.rows += other.ages.rows, ages.id_sum += other.ages.id_sum;
  }

 protected:
  // A prioritized draw counts only for the row whose mass it was drawn by, and only once
  // `len` includes that row.
  bool drawn_fairly(const Draw& draw, bool found, const Seen& seen) const {
    if (!tree_) return found;
    if (!found) tree_->mend(draw.slot);
    return found && has_its_mass(draw, seen);
  }

  [[gnu::always_inline]] bool has_its_mass(const Draw& draw, const Seen& seen) const {
    return draw.slot < length_ && leaf::mass(draw.leaf) > 0 &&
           tree_->is_tag_of(leaf::tag(draw.leaf), seen);
  }

  // Word by word: copying a Step whole, just after it was stored, stalls the CPU.
  [[gnu::always_inline]] void remember(const Step& at) {
    Seen& row = rows_.emplace_back();
    row.slot = at.seen.slot, row.stamp = at.seen.stamp, row.id = at.seen.id;
  }

  [[gnu::always_inline]] void gather(const Seen* rows, size_t count, size_t place) const {
    if (moves_) return moves_.copy(rows, count, place);
    gather_rows(ring_, rows, count, batch_.columns, place);
  }

  bool all_unchanged(const Seen* rows, size_t count) {
    for (const Seen& row : std::span(rows, count)) {
      if (ring_.unchanged(row)) continue;
      Seen again = row;
      updated_ = ring_.see_again(again);
      return false;
    }
    return ring_.intact(rows[0]);  // The oldest.
  }

  [[gnu::always_inline]] void label(const Seen* rows, size_t count, size_t place) {
    ages.add(rows, count);
    for (size_t i = 0; batch_.ids && i < count; ++i) {
      batch_.slots[place + i] = rows[i].slot;
      batch_.ids[place + i] = rows[i].id;
    }
  }

  template <class ReadOne>
  size_t read_each(std::span<const Draw> draws, size_t place, ReadOne read_one) {
    // Anchors are prefetched first, and then, by their links, the rows that follow them.
    const size_t soon = spec_.length > 8 ? 1 : 3, later = soon + 4;
    for (size_t next = 0; next < draws.size() + later; ++next) {
      if (next < draws.size()) {
        lines_.prefetch(draws[next].slot);
        __builtin_prefetch(&ring_.links[draws[next].slot]);
      }
      if (const size_t i = next - later + soon; i < draws.size())
        walker_.prefetch_from(draws[i].slot, spec_.length - 1);
      if (next < later) continue;
      const size_t i = next - later;
      bool whole;
      Rereading rereading(ring_.control);
      do {
        Step anchor;
        const bool found = walker_.load(draws[i].slot, anchor);
        whole = drawn_fairly(draws[i], found, anchor.seen) && read_one(anchor, place);
      } while (std::exchange(updated_, false) && rereading.go_on());
      if (!whole) continue;
      if (batch_.masses) batch_.masses[place] = leaf::mass(draws[i].leaf);
      ++place;
    }
    return place;
  }

  const Ring& ring_;
  const Tree* tree_;
  const WindowSpec& spec_;
  const Batch& batch_;
  const i64 floor_, oldest_;
  const u64 length_;
  const Lines lines_;
  Walker walker_;
  Moves moves_;
  std::vector<Seen> rows_;
  bool updated_ = false;  // An update spoiled the last copy.
};

// The drawn row alone.
class RowWindow : public WindowBase {
 public:
  using WindowBase::WindowBase;

  size_t read(std::span<const Draw> draws, size_t place) {
    walker_.rows_visited += draws.size();
    for (size_t i = 0; i < std::min(kAhead, draws.size()); ++i) lines_.prefetch(draws[i].slot);
    if (!moves_) return read_any(draws, place);
    const Draw *next = draws.data(), *end = next + draws.size();
    for (; end - next >= i64{kGroup}; next += kGroup) {
      if (end - next >= i64{kAhead + kGroup}) {
        const Draw* soon = next + kAhead;
        lines_.prefetch(soon[0].slot, soon[1].slot, soon[2].slot, soon[3].slot);
      }
      place = read_group(next, place) ? place + kGroup : read_any({next, kGroup}, place);
    }
    return read_any({next, end}, place);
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
  static constexpr size_t kGroup = Moves::kRowsAtOnce, kAhead = 16;

  // Short rows, all or none.
  [[gnu::always_inline]] bool read_group(const Draw* draws, size_t place) {
    Seen rows[kGroup];
#pragma GCC unroll 4
    for (size_t i = 0; i < kGroup; ++i) {
      if (!ring_.see(draws[i].slot, oldest_, rows[i])) return false;
    }
    moves_.copy(rows, kGroup, place);
#pragma GCC unroll 4
    for (size_t i = 0; i < kGroup; ++i) {
      if (!ring_.intact(rows[i]) || (tree_ && !has_its_mass(draws[i], rows[i]))) return false;
    }
    label(rows, kGroup, place);
    for (size_t i = 0; batch_.masses && i < kGroup; ++i)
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
      gather(&row, 1, place);
      if (ring_.intact(row)) return true;
    }
    return false;
  }
};

// Consecutive steps of one episode. A prioritized anchor may stand anywhere in its window; any
// other is the window's first row, so that each window is equally likely.
class SliceWindow : public WindowBase {
 public:
  using WindowBase::WindowBase;

  size_t read(std::span<const Draw> draws, size_t place) {
    return read_each(draws, place, [&](const Step& anchor, size_t at) {
      return find_rows(anchor, at) && copy_rows(anchor, at);
    });
  }

  bool fits(u64 slot) {
    Step anchor;
    return walker_.load(slot, anchor) && find_rows(anchor);
  }

  template <class Found>
  void scan(u64 first, u64 end, Found found) {
    for (u64 slot = first; slot < end; ++slot) {
      Step at;
      if (!walker_.load(slot, at)) continue;
      Step before = at;
      const Hop start = walker_.back(before);
      if (start == kMoved) continue;
      const Hop last = collect(at, ring_.capacity);
      const size_t run = rows_.size();
      longest_run = std::max<u64>(longest_run, run);
      const bool whole = spec_.pad == Pad::kShort && start == kEdge && last == kEdge;
      size_t anchors = run >= spec_.length ? run - spec_.length + 1 : whole;
      if (spec_.pad == Pad::kTail || (tree_ && anchors)) anchors = run;
      for (size_t i = 0; i < anchors; ++i) found(rows_[i].slot);
    }
  }

  // For a prioritized window: the rows around `slot`, if they are too few for a slice, and whether
  // they are a whole episode.
  std::span<const Seen> short_episode(u64 slot, bool& whole) {
    Step at;
    whole = false;
    if (!walker_.load(slot, at) || find_rows(at)) return {};
    whole = between_edges_;
    return rows_;
  }

 private:
  static constexpr size_t kNowhere = SIZE_MAX;

  // Sets `rows_` to at most `limit` rows from `at` on, and says what stopped it. Given a place,
  // it copies short rows there as it goes, while the next ones are on their way from memory.
  Hop collect(Step at, size_t limit, size_t place = kNowhere) {
    constexpr size_t kGroup = Moves::kRowsAtOnce;
    const bool copying = moves_ && place != kNowhere;
    rows_.assign(1, at.seen);
    Hop hop = kMoved;
    size_t count = 1;
    while (count < limit && (hop = walker_.forward(at, limit - count)) == kMoved) {
      remember(at);
      if (++count % kGroup == 0 && copying)
        moves_.copy(&rows_[count - kGroup], kGroup, place * limit + count - kGroup);
    }
    copied_ = copying ? count / kGroup * kGroup : 0;
    return hop;
  }

  bool find_rows(Step at, size_t place = kNowhere) {
    const Hop end = collect(at, spec_.length, place);
    if (rows_.size() == spec_.length || spec_.pad == Pad::kTail) return true;
    const bool may_be_whole = spec_.pad == Pad::kShort && end == kEdge;
    if (!tree_) return may_be_whole && walker_.back(at) == kEdge;

    const size_t ahead = rows_.size();
    Hop start = kMoved;
    copied_ = 0;
    while (rows_.size() < spec_.length && (start = walker_.back(at)) == kMoved) {
      remember(at);
    }
    std::reverse(rows_.begin() + ahead, rows_.end());
    std::rotate(rows_.begin(), rows_.begin() + ahead, rows_.end());
    between_edges_ = start == kEdge && end == kEdge;
    return rows_.size() == spec_.length || (may_be_whole && start == kEdge);
  }

  void pad(size_t place, size_t count) const {
    for (size_t i = 0; i < ring_.fields.size(); ++i) {
      const size_t bytes = ring_.fields[i].bytes;
      if (batch_.columns[i]) std::fill_n(batch_.columns[i] + place * bytes, count * bytes, 0);
    }
    for (const auto& [i, element] : spec_.fillers) {
      const size_t bytes = ring_.fields[i].bytes;
      for (size_t at = 0; batch_.columns[i] && at < count * bytes; at += element.size()) {
        std::ranges::copy(element, batch_.columns[i] + place * bytes + at);
      }
    }
  }

  bool copy_rows(const Step& anchor, size_t place) {
    const size_t first = place * spec_.length, count = rows_.size();
    const size_t padding = spec_.length - count;
    if (const size_t threads = threads_for(batch_, count); threads > 1) {
      const size_t each = (kTaskBytes / batch_.row_bytes / kStreams + 1) * kStreams;
      Crew::run((count + each - 1) / each, threads, [&](size_t task) {
        const size_t at = task * each;
        gather(rows_.data() + at, std::min(each, count - at), first + at);
      });
    } else {
      gather(rows_.data() + copied_, count - copied_, first + copied_);
    }
    if (!all_unchanged(rows_.data(), count)) return false;
    if (padding) pad(first + count, padding);
    label(rows_.data(), count, first);
    if (!batch_.ids) return true;
    std::fill_n(batch_.slots + first + count, padding, kNoRow);
    std::fill_n(batch_.ids + first + count, padding, kNoRow);
    std::fill_n(std::fill_n(batch_.mask + first, count, true), padding, false);
    batch_.anchor_ids[place] = anchor.seen.id;
    return true;
  }

  size_t copied_ = 0;  // Of `rows_`.
  bool between_edges_ = false;
};

// The drawn row, with the rewards of up to n steps summed and the outcome of the last of them.
class NStepWindow : public WindowBase {
 public:
  using WindowBase::WindowBase;

  size_t read(std::span<const Draw> draws, size_t place) {
    return read_each(draws, place, [&](const Step& anchor, size_t at) { return fold(anchor, at); });
  }

 private:
  bool fold(Step at, size_t place) {
    rows_.assign(1, at.seen);
    double discount = spec_.gamma;
    for (u64 left = spec_.length - 1; left && walker_.forward(at, left) == kMoved; --left) {
      remember(at);
      discount *= spec_.gamma;
    }
    for (size_t i = 0; i < ring_.fields.size(); ++i) {
      const Seen& source = spec_.from_last_step[i] ? rows_.back() : rows_.front();
      gather_field(ring_, ring_.fields[i], &source, 1, batch_.columns[i], place);
    }
    for (const auto& [i, doubles] : spec_.rewards) {
      doubles ? sum_rewards<double>(i, place) : sum_rewards<float>(i, place);
    }
    const char* last = ring_.row(at.seen.slot);
    const bool terminated = spec_.terminated.bytes ? spec_.terminated.read(last) != 0
                                                   : at.ends && !spec_.truncated.read(last);
    if (!all_unchanged(rows_.data(), rows_.size())) return false;
    label(rows_.data(), 1, place);
    if (batch_.discounts) batch_.discounts[place] = terminated ? 0 : discount;
    return true;
  }

  template <class Real>
  void sum_rewards(size_t column, size_t place) const {
    const Field& field = ring_.fields[column];
    if (!batch_.columns[column]) return;
    char* out = batch_.columns[column] + place * field.bytes;
    for (size_t at = 0; at + sizeof(Real) <= field.bytes; at += sizeof(Real)) {
      double sum = 0, weight = 1;
      Real value;
      for (const Seen& row : rows_) {
        std::memcpy(&value, ring_.row(row.slot) + field.offset + at, sizeof value);
        sum += weight * value;
        weight *= spec_.gamma;
      }
      value = sum;
      std::memcpy(out + at, &value, sizeof value);
    }
  }
};

}  // namespace rb
