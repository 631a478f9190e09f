// Windows: what is read around each row that a sampler picks. Each has the same three calls:
//
//   read(draws, place)  copies the windows of those draws that are valid to consecutive places
//                       of the batch, and returns the next free place
//   fits(slot)          whether a window can be read there, without copying
//   scan(first, end, found)
//                       over all ranges of slots, calls `found` with every such slot, visiting each
//                       row a bounded number of times
//
// For `Fresh`, a window that needs later rows also has its own `completed_by`.
#pragma once

#include <ranges>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "core/meters.h"
#include "core/tree.h"
#include "platform/thread_pool.h"
#include "storage/copy.h"
#include "storage/moves.h"
#include "window/episodes.h"
#include "window/notes.h"

namespace rb {

using ScalarArgs = std::tuple<size_t, size_t, u64>;
using EpisodeArgs = std::pair<std::vector<ScalarArgs>, ScalarArgs>;

inline Scalar scalar(const ScalarArgs& args) { return {get<0>(args), get<1>(args), get<2>(args)}; }

enum InfoShape { kEachDraw, kEachStep };

// The fields that are not padded with zeros, each with one element of its padding.
using Fillers = std::vector<std::pair<size_t, std::vector<uint8_t>>>;

// By stream: the step at which an episode starts, and the last step that is known to be in it.
struct EpisodeStarts {
  using Span = std::pair<i64, i64>;

  Span& of(i64 stream) {
    const auto known = kept.find(stream);
    return pending.try_emplace(stream, known == kept.end() ? Span{0, -1} : known->second)
        .first->second;
  }

  std::unordered_map<i64, Span> kept, pending;  // A call that fails forgets the second.
};

// A kind of window has a `Spec` that derives from this, with a `kName` and the `Args` that Python
// makes it from.
struct WindowSpec {
  static constexpr bool kLinked = true;     // It needs rows that were written with a layout.
  static constexpr bool kStepAxis = false;  // A draw gives `length` rows.

  WindowSpec(size_t length = 1, const EpisodeArgs& marks = {}) : length(length) {
    for (const ScalarArgs& end : marks.first) episodes.ends.push_back(scalar(end));
    episodes.trajectory = scalar(marks.second);
  }

  static bool inside(const Ring& ring, const Scalar& scalar) {
    const size_t stored = ring.fields.back().offset + ring.fields.back().stored_bytes();
    return scalar.bytes <= std::min<size_t>(8, stored) && scalar.offset <= stored - scalar.bytes;
  }

  // Whether a window can be read by this without leaving the rows.
  bool suits(const Ring& ring) const {
    return length >= 1 && inside(ring, episodes.trajectory) &&
           std::ranges::all_of(episodes.ends,
                               [&](const Scalar& end) { return inside(ring, end); }) &&
           std::ranges::all_of(aliases, [&](size_t i) { return i < ring.fields.size(); }) &&
           std::ranges::all_of(fillers, [&](const auto& filler) {
             const auto& [i, element] = filler;
             return i < ring.fields.size() && element.size() &&
                    ring.fields[i].bytes % element.size() == 0;
           });
  }

  // Calls `add(name, a value of its type, shape, any last axis or 0)` for each array, which
  // `Batch::info` then finds.
  void describe_info(auto) const {}

  size_t length;
  i64 behind = 0;  // The steps that a draw may visit beside those.
  EpisodeRule episodes;
  Fillers fillers;
  u64 first_hops = Walker::kAhead;  // The most that are prefetched before a draw's turn.
  bool walks_far = false;           // A draw may visit any number of rows.
  std::vector<size_t> aliases;      // The fields that a batch has again, after all the others.
  std::vector<size_t> repeats;      // Empty, or for each field the size of its axis of steps, or 0.
};

class WindowBase {
 public:
  // `tree` is set when the draws are prioritized.
  template <class Spec>
  WindowBase(const Ring& ring, const Tree* tree, const Spec& spec, const Batch& batch)
      : ring_(ring),
        tree_(tree),
        common_(spec),
        batch_(batch),
        floor_(ring.floor()),
        oldest_(ring.oldest()),
        length_(ring.length()),
        lines_(ring, batch, spec.episodes.ends | std::views::transform(&Scalar::offset)),
        walker_(ring, spec.episodes, spec.walks_far ? std::nullopt : std::optional(lines_),
                oldest_),
        moves_(ring, batch.columns) {}

  u64 rows_visited() const { return walker_.rows_visited; }
  bool outdated() const { return ring_.floor() != floor_ || ring_.oldest() != oldest_; }
  u64 longest_run = 0;  // Set by a Slice's scan.
  Ages ages;            // Of the rows that were read.
  u64 salt = 0;         // For the window's own random choices.

  const Batch& batch() const { return batch_; }
  const WindowSpec& spec() const { return common_; }

  // From now on, a draw counts only if its row has one of these ids. A slot can hold another row
  // than the sampler meant: the last lap's, or one that has just replaced it.
  void only_anchors(i64 first, i64 end) {
    choosy_ = true, first_anchor_ = first, end_anchor_ = end;
  }
  i64 first_anchor() const { return first_anchor_; }

  // It is unchecked: the read looks again.
  [[gnu::always_inline]] bool matches(u64 slot) const {
    return !batch_.filter || batch_.filter->matches(ring_.row(slot));
  }

  // Whether most blind draws will miss, and `sift` should go first.
  bool sifts() const { return batch_.filter; }
  u64 subject() const { return batch_.filter->ranges[0].number.offset; }

  void take_notes(Notes* notes) {
    if (!(notes_ = notes) || !batch_.filter) return;
    const auto& [_, lowest, highest] = batch_.filter->ranges[0];
    unwanted_.assign(256, false);
    for (size_t i = 0; i < notes->values.size(); ++i)
      unwanted_[i + 1] = notes->values[i] < lowest || notes->values[i] > highest;
  }

  // Keeps at most `most` draws that match, having read only that part of their rows.
  std::span<Draw> sift(std::span<Draw> draws, size_t most) {
    const auto& [number, lowest, highest] = batch_.filter->ranges[0];
    const auto is_unwanted = [&](uint8_t note) { return unwanted_[note]; };
    return sift(draws, most, sizeof(Slot) + number.offset, is_unwanted, [&](u64 slot) {
      if (Seen row; notes_ && !notes_->of(slot) && ring_.see(slot, oldest_, row)) {
        const u64 key = number.key_at(ring_.row(slot) + number.offset);
        if (ring_.unchanged(row)) {
          const uint8_t note = notes_->note_for(key);
          unwanted_[note] = note && (key < lowest || key > highest);
          notes_->note(row, note);
        }
      }
      return matches(slot);
    });
  }

  // Whether the row in `slot` is the last that some window needs, and if so where that is drawn.
  bool completed_by(u64 slot, EpisodeStarts&, u64& anchor) { return anchor = slot, true; }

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
  std::span<Draw> sift(std::span<Draw> draws, size_t most, size_t offset, auto is_unwanted,
                       auto passes) {
    constexpr size_t kAhead = 24;
    size_t kept = 0, left = notes_ ? 0 : draws.size();
    for (size_t i = 0; notes_ && i < draws.size(); ++i) {
      const uint8_t note = notes_->of(draws[i].slot);
      draws[left] = draws[i];
      left += !is_unwanted(note);
    }
    const auto prefetch = [&](size_t i) __attribute__((always_inline)) {
      if (i >= left) return;
      const char* const slot = reinterpret_cast<const char*>(&ring_.at(draws[i].slot));
      __builtin_prefetch(slot + offset);
      if (notes_) __builtin_prefetch(slot);
    };
    for (size_t i = 0; i < kAhead; ++i) prefetch(i);
    for (size_t i = 0; i < left && kept < most; ++i) {
      prefetch(i + kAhead);
      draws[kept] = draws[i];
      kept += passes(draws[i].slot);
    }
    walker_.rows_visited += draws.size() - kept;
    return draws.first(kept);
  }

  // A prioritized draw counts only for the row whose mass it was drawn by, and only once
  // `len` includes that row.
  bool drawn_fairly(const Draw& draw, bool found, const Seen& seen) const {
    if (!choosy_) return found;
    if (!found && tree_) tree_->mend(draw.slot);
    return found && is_meant(draw, seen);
  }

  [[gnu::always_inline]] bool is_meant(const Draw& draw, const Seen& seen) const {
    if (!matches(draw.slot)) return false;
    if (!tree_) return seen.id >= first_anchor_ && seen.id < end_anchor_;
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

  void pad_field(size_t i, size_t place, size_t count) const {
    const Field& field = ring_.fields[i];
    char* const first = batch_.columns[i] + place * field.bytes;
    std::fill_n(first, count * field.bytes, 0);
    for (const auto& [padded, element] : common_.fillers) {
      for (size_t at = 0; padded == i && !field.staging && at < count * field.bytes;
           at += element.size())
        std::ranges::copy(element, first + at);
    }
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
    const size_t soon = common_.length > 8 ? 1 : 3, later = soon + 4;
    for (size_t next = 0; next < draws.size() + later; ++next) {
      if (next < draws.size()) {
        lines_.prefetch(draws[next].slot);
        __builtin_prefetch(&ring_.links[draws[next].slot]);
      }
      if (const size_t i = next - later + soon; i < draws.size())
        walker_.prefetch_from(draws[i].slot, common_.walks_far ? 0 : common_.length - 1,
                              common_.first_hops);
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
  const WindowSpec& common_;
  const Batch& batch_;
  const i64 floor_, oldest_;
  const u64 length_;
  const Lines lines_;
  Walker walker_;
  Moves moves_;
  std::vector<Seen> rows_;
  Notes* notes_ = nullptr;
  std::vector<uint8_t> unwanted_;         // By note.
  bool choosy_ = tree_ || batch_.filter;  // Whether a whole row may yet be the wrong one.
  i64 first_anchor_ = 0, end_anchor_ = INT64_MAX;
  bool updated_ = false;  // An update spoiled the last copy.
};

}  // namespace rb
