// The window of consecutive steps.
#pragma once

#include <string>

#include "window/base.h"
#include "window/runs.h"

namespace rb {

enum class Pad { kNone, kShort, kTail };

// TorchRL's rule, in place of a pad: any stored run of an episode counts, and no slice slides.
struct Cuts {
  size_t least_run;   // The steps of the shortest run that counts, or 0 for no such rule.
  size_t overhang;    // How far a slice may start before its run, and be cut there.
  size_t least_left;  // The steps that must remain where a slice starts.
};

struct SliceSpec : WindowSpec {
  static constexpr char kName[] = "slice";
  static constexpr bool kStepAxis = true;
  using Args = std::tuple<u32, EpisodeArgs, std::string, Fillers, u32, bool, bool,
                          std::tuple<u32, u32, u32>>;

  explicit SliceSpec(const Args& args)
      : WindowSpec(size_t{get<0>(args)} + get<4>(args), get<1>(args)),
        pad(get<2>(args) == "short"  ? Pad::kShort
            : get<2>(args) == "tail" ? Pad::kTail
                                     : Pad::kNone),
        own(get<0>(args)),
        before(get<4>(args)),
        edge(get<5>(args)),
        by_episode(get<6>(args)),
        cuts(std::make_from_tuple<Cuts>(get<7>(args))) {
    fillers = get<3>(args), walks_far = by_episode;
  }

  bool suits(const Ring& ring) const {
    return WindowSpec::suits(ring) && own && (cuts.least_left || !cuts.least_run);
  }

  void describe_info(auto add) const {
    add("mask", bool{}, kEachStep, 0);
    add("anchor_id", i64{}, kEachDraw, 0);
  }

  Pad pad;
  size_t own, before;  // The steps that decide whether a slice is valid, and those in front.
  bool edge;           // Padding repeats the nearest real step.
  bool by_episode;     // A draw counts if it is an episode's last row, and gives any of its slices.
  Cuts cuts;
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
      if (spec_.by_episode) return choose_rows(anchor, at) && copy_rows(rows_[0].id, at);
      return find_rows(anchor, spec_.before ? kNowhere : at) && copy_rows(anchor.seen.id, at);
    });
  }

  bool fits(u64 slot) {
    Step anchor;
    return walker_.load(slot, anchor) &&
           (spec_.by_episode ? choose_rows(anchor, 0) : find_rows(anchor));
  }

  // Only under TorchRL's rule: after an update, a list makes draws depend on earlier calls.
  bool lists_episodes() const { return spec_.by_episode && spec_.cuts.least_run && !batch_.filter; }

  // The draws will come from that list.
  void take_runs(Runs& runs) {
    runs.catch_up(ring_, walker_);
    forget_counts(), runs_ = &runs;
  }

  bool sifts() const { return (spec_.by_episode && !runs_) || WindowBase::sifts(); }
  u64 subject() const { return spec_.by_episode ? ~u64{0} : WindowBase::subject(); }

  std::span<Draw> sift(std::span<Draw> draws, size_t most) {
    constexpr uint8_t kGoesOn = 1;
    if (!spec_.by_episode) return WindowBase::sift(draws, most);
    const auto is_unwanted = [](uint8_t note) { return note == kGoesOn; };
    return WindowBase::sift(draws, most, 0, is_unwanted, [&](u64 slot) {
      Step at;
      if (!walker_.load(slot, at)) return false;
      const Seen row = at.seen;
      if (walker_.forward(at, 1) != kMoved) return true;
      // The slots just after it cost little more, and are soon all known.
      for (u64 next = slot + 1; notes_ && next < std::min(slot + 16, length_) && !notes_->of(next);
           ++next) {
        if (!walker_.load(next, at)) continue;
        if (const Seen other = at.seen; walker_.forward(at, 1) == kMoved)
          notes_->note(other, kGoesOn);
      }
      if (notes_) notes_->note(row, kGoesOn);
      return false;
    });
  }

  // Slices follow one another from the episode's start. Its last may be short, if it is padded.
  bool completed_by(u64 slot, EpisodeStarts& starts, u64& anchor) {
    Step at;
    if (!walker_.load(slot, at)) return false;
    size_t steps = (at.step - start_of(at, starts)) % spec_.own + 1;
    if (Step next = at;
        steps < spec_.own && (spec_.pad == Pad::kNone || walker_.forward(next, 1) != kEdge))
      return false;
    while (--steps) {
      if (walker_.back(at) != kMoved) return false;
    }
    return anchor = at.seen.slot, true;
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
      size_t anchors = run >= spec_.own ? run - spec_.own + 1 : whole;
      if (spec_.pad == Pad::kTail || (tree_ && anchors)) anchors = run;
      if (const auto [least_run, _, least_left] = spec_.cuts; least_run) {
        anchors = run >= least_left ? run - least_left + 1 : least_run == 1;
        if (spec_.by_episode) anchors = run >= least_run;
      }
      if (spec_.by_episode && anchors) found(rows_.back().slot);
      for (size_t i = 0; !spec_.by_episode && i < anchors; ++i) found(rows_[i].slot);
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
  static constexpr u64 kHopsPerMiss = 32;  // As a walk's cost to that of a read at random.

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
    const Hop end = collect(at, spec_.own, place);
    if (rows_.size() == spec_.own || spec_.pad == Pad::kTail) return true;
    if (const auto [least_run, _, least_left] = spec_.cuts; least_run) {
      between_edges_ = end == kEdge;
      return rows_.size() >= least_left || (least_run == 1 && walker_.back(at) != kMoved);
    }
    const bool may_be_whole = spec_.pad == Pad::kShort && end == kEdge;
    if (!tree_) return may_be_whole && walker_.back(at) == kEdge;

    const size_t ahead = rows_.size();
    Hop start = kMoved;
    copied_ = 0;
    while (rows_.size() < spec_.own && (start = walker_.back(at)) == kMoved) {
      remember(at);
    }
    std::reverse(rows_.begin() + ahead, rows_.end());
    std::rotate(rows_.begin(), rows_.begin() + ahead, rows_.end());
    between_edges_ = start == kEdge && end == kEdge;
    return rows_.size() == spec_.own || (may_be_whole && start == kEdge);
  }

  i64 start_of(const Step& at, EpisodeStarts& starts) {
    if (spec_.episodes.ends.empty() && !spec_.episodes.trajectory.bytes) return 0;
    auto& [start, last] = starts.of(at.stream);
    if (start <= at.step && at.step <= last) return start;
    Step earlier = at;
    while (earlier.step != last && walker_.back(earlier) == kMoved) {
    }
    if (earlier.step != last) start = earlier.step;
    return last = at.step, start;
  }

  // Within an episode that is known to be so long. A stream's ids are usually evenly spaced.
  bool go_back(Step& at, i64 steps) {
    Step to;
    if (walker_.neighbour(at, at.seen.id - steps * u64(at.seen.id - at.previous), -steps, to))
      return at = to, true;
    while (steps && walker_.back(at) == kMoved) --steps;
    return !steps;
  }

  // If `at` is the last stored row of an episode, sets `rows_` to one of its valid slices.
  bool choose_rows(Step at, size_t place) {
    Step next = at;
    const Hop end = walker_.forward(next, 1);
    if (end == kMoved) return false;
    if (const Run* run = runs_ ? runs_->find(ring_, walker_, at) : nullptr) {
      if (size_t(at.step - run->first_step + 1) < rule().least_run) return false;
      if (choose_in(*run, at, place)) return true;
    }
    const i64 last_id = at.seen.id;
    if (notes_ && notes_->runs.contains(last_id) &&
        notes_->runs[last_id].first_id >= oldest_stored(ring_)) {
      const size_t run = notes_->runs[last_id].steps;
      const auto [skipped, steps] = choose_part(run, place);
      if (Step first = at; go_back(first, run - 1 - skipped)) {
        collect(first, steps);
        return rows_.size() == steps;
      }
    }
    rows_.assign(1, at.seen);
    Hop start;
    while ((start = walker_.back(at)) == kMoved && rows_.size() < ring_.capacity) remember(at);
    const size_t run = rows_.size();
    const bool whole = spec_.pad == Pad::kShort && start == kEdge && end == kEdge;
    if (run < rule().least_run && !whole) return false;
    if (notes_ && run >= spec_.own) notes_->runs[last_id] = {rows_.back().id, run};
    const auto [skipped, steps] = choose_part(run, place);
    std::ranges::reverse(rows_);
    rows_.erase(rows_.begin(), rows_.begin() + skipped);
    rows_.resize(steps);
    return copied_ = 0, true;
  }

  // As that, without a walk of the whole run, which may be the whole table.
  bool choose_in(const Run& run, const Step& last, size_t place) {
    const size_t length = last.step - run.first_step + 1;
    auto [skipped, steps] = choose_part(length, place);
    const i64 behind = length - 1 - skipped, span = run.last_id - run.first_id + 1;
    Step first;
    const auto is_in_run = [&](i64 id) {
      return walker_.load(ring_.slot_of(id), first) && first.seen.id == id &&
             first.stream == last.stream;
    };
    const i64 evenly = run.first_id + (length > 1 ? (span - 1) / (length - 1) * skipped : 0);
    const bool is_even = (span - 1) % std::max<size_t>(length - 1, 1) == 0;
    if (!skipped || is_even || length < 4 * spec_.own ||
        u64(span) / length * kHopsPerMiss > length) {
      const bool guessed = is_in_run(evenly) && first.step == last.step - behind;
      if (!guessed && !go_back(first = last, behind)) return false;
    } else {  // Writers took turns. Any start but the first is as likely, so draw one among the
              // ids.
      const i64 last_start = last.step + 1 - std::min({rule().least_left, spec_.own, length});
      Random random(~salt, place);
      for (u64 tries = 0; !is_in_run(run.first_id + random.below(span)) ||
                          first.step <= run.first_step || first.step > last_start;) {
        if (++tries > u64(span)) return false;
      }
      steps = std::min<size_t>(spec_.own, last.step - first.step + 1);
    }
    collect(first, steps);
    return rows_.size() == steps;
  }

  Cuts rule() const {
    const size_t least = spec_.pad == Pad::kTail ? 1 : spec_.own;
    return spec_.cuts.least_run ? spec_.cuts : Cuts{least, 0, least};
  }

  // One of a run's slices: the steps before it, and its own.
  std::pair<size_t, size_t> choose_part(size_t run, size_t place) const {
    const size_t most = std::min(run, spec_.own), overhang = std::min(rule().overhang, most - 1);
    const size_t start =
        Random(salt, place).below(overhang + run - std::min(rule().least_left, most) + 1);
    if (start < overhang) return {0, most - (overhang - start)};
    return {start - overhang, std::min(most, run - (start - overhang))};
  }

  // Puts the steps in front before `rows_`, and returns how many there are.
  size_t look_back() {
    const size_t own = rows_.size();
    Step at;
    if (!spec_.before || !walker_.load(rows_[0].slot, at) || at.seen.id != rows_[0].id) return 0;
    while (rows_.size() < own + spec_.before && walker_.back(at) == kMoved) remember(at);
    std::reverse(rows_.begin() + own, rows_.end());
    std::rotate(rows_.begin(), rows_.begin() + own, rows_.end());
    return rows_.size() - own;
  }

  void pad(size_t place, size_t count, size_t nearest) const {
    for (size_t i = 0; count && i < ring_.fields.size(); ++i) {
      char* const column = batch_.columns[i];
      const size_t bytes = ring_.fields[i].bytes;
      if (column && !spec_.edge) pad_field(i, place, count);
      for (size_t n = 0; column && spec_.edge && n < count; ++n)
        std::copy_n(column + nearest * bytes, bytes, column + (place + n) * bytes);
    }
    if (!batch_.ids) return;
    std::fill_n(batch_.slots + place, count, kNoRow);
    std::fill_n(batch_.ids + place, count, kNoRow);
    std::fill_n(batch_.info<bool>(0) + place, count, false);
  }

  bool copy_rows(i64 anchor_id, size_t place) {
    const size_t behind = look_back(), missing = spec_.before - behind;
    const size_t first = place * spec_.length + missing, count = rows_.size();
    if (const size_t threads = threads_for(batch_, count); threads > 1) {
      const size_t each = (kTaskBytes / batch_.row_bytes / kStreams + 1) * kStreams;
      ThreadPool::run((count + each - 1) / each, threads, [&](size_t task) {
        const size_t at = task * each;
        gather(rows_.data() + at, std::min(each, count - at), first + at);
      });
    } else {
      gather(rows_.data() + copied_, count - copied_, first + copied_);
    }
    // The slice may still be valid if only a step in front has gone.
    if (!all_unchanged(rows_.data(), count)) return updated_ |= behind > 0, false;
    if (count < spec_.length) {
      pad(first - missing, missing, first);
      pad(first + count, spec_.length - missing - count, first + count - 1);
    }
    label(rows_.data(), count, first);
    if (!batch_.ids) return true;
    std::fill_n(batch_.info<bool>(0) + first, count, true);
    batch_.info<i64>(1)[place] = anchor_id;
    return true;
  }

  size_t copied_ = 0;  // Of `rows_`.
  bool between_edges_ = false;
  Runs* runs_ = nullptr;
  const Spec& spec_;
};

}  // namespace rb
