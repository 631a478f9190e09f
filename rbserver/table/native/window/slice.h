// The window of consecutive steps.
#pragma once

#include <string>

#include "window/base.h"

namespace rb {

enum class Pad { kNone, kShort, kTail };

struct SliceSpec : WindowSpec {
  static constexpr char kName[] = "slice";
  static constexpr bool kStepAxis = true;
  using Fillers = std::vector<std::pair<size_t, std::vector<uint8_t>>>;
  using Args = std::tuple<u32, EpisodeArgs, std::string, Fillers>;

  explicit SliceSpec(const Args& args)
      : WindowSpec(get<0>(args), get<1>(args)),
        pad(get<2>(args) == "short"  ? Pad::kShort
            : get<2>(args) == "tail" ? Pad::kTail
                                     : Pad::kNone),
        fillers(get<3>(args)) {}

  bool suits(const Ring& ring) const {
    return WindowSpec::suits(ring) && std::ranges::all_of(fillers, [&](const auto& filler) {
             const auto& [i, element] = filler;
             return i < ring.fields.size() && element.size() &&
                    ring.fields[i].bytes % element.size() == 0;
           });
  }

  void describe_info(auto add) const {
    add("mask", bool{}, kEachStep);
    add("anchor_id", i64{}, kEachDraw);
  }

  Pad pad;
  Fillers fillers;  // The fields that are not padded with zeros.
};

// Consecutive steps of one episode. A prioritized anchor may stand anywhere in its window; any
// other is the window's first row, so that each window is equally likely.
class SliceWindow : public WindowBase {
 public:
  using Spec = SliceSpec;
  SliceWindow(const Ring& ring, const Tree* tree, const Spec& spec, const Batch& batch)
      : WindowBase(ring, tree, spec, batch), spec_(spec) {}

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
      if (ring_.fields[i].staging) continue;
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
      ThreadPool::run((count + each - 1) / each, threads, [&](size_t task) {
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
    std::fill_n(std::fill_n(batch_.info<bool>(0) + first, count, true), padding, false);
    batch_.info<i64>(1)[place] = anchor.seen.id;
    return true;
  }

  size_t copied_ = 0;  // Of `rows_`.
  bool between_edges_ = false;
  const Spec& spec_;
};

}  // namespace rb
