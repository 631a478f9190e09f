// For drawing an episode in one step, where a blind draw finds one in as many as it has rows.
#pragma once

#include <array>
#include <deque>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/random.h"
#include "window/episodes.h"

namespace rb {

// Older rows are dead, or their slots have gone to writers.
inline i64 oldest_stored(const Ring& ring) {
  return std::max<i64>(ring.oldest(), (ring.control->cursor.load() & kIdMask) - ring.capacity);
}

// The stored rows of one episode.
struct Run {
  i64 last_id = kNoRow;
  i64 first_id = kNoRow, first_step = 0;  // The id is kNoRow if it is not known.
};

// One reader's list of them. While writers rest, it depends on the table alone, and not on when it
// was brought up to date, so neither do the draws.
class Runs {
 public:
  static constexpr i64 kQuickRows = 1 << 13, kFreeLooks = 1024;

  // The rows that `catch_up` would visit.
  i64 rows_behind(const Ring& ring) const {
    return ring.head() - std::max(is_current(ring) ? listed_to_ : 0, oldest_stored(ring));
  }

  // After an update, which may have moved any end, blind draws go on until they have cost a scan.
  bool pays(const Ring& ring) {
    if (const i64 era = ring.control->mark_updates.load(); era != latest_era_)
      latest_era_ = era, blind_rows = 0;
    return is_current(ring) || floor_ != ring.floor() ||
           rows_behind(ring) <= kQuickRows + i64(blind_rows);
  }

  void catch_up(const Ring& ring, Walker& walker) {
    if (!is_current(ring)) {
      floor_ = ring.floor(), era_ = ring.control->mark_updates.load(), listed_to_ = 0;
      ended_.clear(), open_.clear(), missing_.clear(), activity_ = {-1, 0, 0};
    }
    const Control& control = *ring.control;
    const std::array activity{ring.head(), control.write_count.load(), control.update_count.load()};
    if (std::exchange(activity_, activity) == activity) return;
    const i64 oldest = oldest_stored(ring), head = activity[0];
    while (!ended_.empty() && ended_.front().last_id < oldest) ended_.pop_front();
    const std::vector<Run> were_open = std::exchange(open_, {});
    std::unordered_map<i64, Run> going_on(were_open.size());  // By stream, up to its next row.
    const auto visit = [&](Run run) {
      Step at;
      if (run.last_id < oldest) return;
      if (!walker.load(ring.slot_of(run.last_id), at) || at.seen.id != run.last_id) {
        if (may_yet_come(ring, run.last_id)) missing_.push_back(run.last_id);
        return;
      }
      Run& carried = going_on[at.stream];
      if (Step before = at; run.first_id == kNoRow) {
        if (carried.last_id == run.last_id && carried.first_id != kNoRow) {
          run = carried;
        } else if (walker.back(before) != kMoved) {
          run = {run.last_id, run.last_id, at.step};
        }
      }
      const Hop hop = walker.forward(at);
      if (hop == kEdge) {
        ended_.insert(place_in(ended_, run.last_id), run);
      } else if (hop == kMoved && at.seen.id < head) {
        carried = {at.seen.id, run.first_id, run.first_step};
      } else {
        open_.insert(place_in(open_, run.last_id), run);
      }
    };
    for (const Run& run : were_open) visit(run);
    // A dead writer's ids never come, so many are looked for again only as new rows pay for it.
    if ((credit_ += kFreeLooks + head - listed_to_) >= i64(missing_.size())) {
      credit_ = 0;
      for (const i64 id : std::exchange(missing_, {})) visit({id});
    }
    for (listed_to_ = std::max(listed_to_, oldest); listed_to_ < head; ++listed_to_)
      visit({listed_to_});
  }

  // A last id.
  i64 draw(Random& random) const {
    if (ended_.empty() && open_.empty()) return 0;
    const u64 place = random.below(ended_.size() + open_.size());
    return (place < ended_.size() ? ended_[place] : open_[place - ended_.size()]).last_id;
  }

  // The run that ends in `last`, from its first row that is still stored; or null.
  const Run* find(const Ring& ring, Walker& walker, const Step& last) {
    Run* run = find_in(ended_, last.seen.id);
    if (!run) run = find_in(open_, last.seen.id);
    if (!run || run->first_id == kNoRow) return nullptr;
    const i64 oldest = oldest_stored(ring);
    if (const i64 steps = last.step - run->first_step; run->first_id < oldest && steps > 0) {
      const i64 gap =
          std::max<i64>((run->last_id - run->first_id) / steps, 1);  // If they are even.
      const i64 id = run->last_id - (run->last_id - oldest) / gap * gap;
      if (Step at; walker.load(ring.slot_of(id), at) && at.seen.id == id &&
                   at.stream == last.stream && at.previous < oldest)
        run->first_id = id, run->first_step = at.step;
    }
    for (i64 id = oldest; run->first_id < oldest; ++id) {
      if (id > run->last_id) return nullptr;
      if (Step at;
          walker.load(ring.slot_of(id), at) && at.seen.id == id && at.stream == last.stream)
        run->first_id = id, run->first_step = at.step;
    }
    return run->first_step <= last.step ? run : nullptr;
  }

  u64 blind_rows = 0;  // That draws have visited since the last update.

 private:
  bool is_current(const Ring& ring) const {
    return floor_ == ring.floor() && era_ == ring.control->mark_updates.load();
  }

  template <class List>
  static typename List::iterator place_in(List& runs, i64 last_id) {
    return std::ranges::lower_bound(runs, last_id, {}, &Run::last_id);
  }

  static Run* find_in(auto& runs, i64 last_id) {
    const auto found = place_in(runs, last_id);
    return found != runs.end() && found->last_id == last_id ? &*found : nullptr;
  }

  // Of a row that was not there a moment ago.
  static bool may_yet_come(const Ring& ring, i64 id) {
    const Slot& slot = ring.at(ring.slot_of(id));
    const u64 now = slot.stamp.load(kAcquire);
    return stamp::held(now) || stamp::ready(now) || i64(slot.id_plus_one.load(kRelaxed)) <= id;
  }

  std::deque<Run> ended_;     // In the order of their last ids, as are the next.
  std::vector<Run> open_;     // Their episodes may go on.
  std::vector<i64> missing_;  // Ids that a slower writer may yet publish.
  std::array<i64, 3> activity_{};
  i64 credit_ = 0, floor_ = -1, era_ = 0, latest_era_ = 0, listed_to_ = 0;
};

}  // namespace rb
