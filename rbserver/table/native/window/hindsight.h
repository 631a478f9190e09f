// The window of hindsight experience replay.
#pragma once

#include "core/random.h"
#include "window/base.h"
#include "window/shortcuts.h"

namespace rb {

struct HindsightSpec : WindowSpec {
  static constexpr char kName[] = "hindsight";
  using Args = std::tuple<EpisodeArgs, double, bool, std::vector<i64>, u64>;

  explicit HindsightSpec(const Args& args)
      : WindowSpec(1, get<0>(args)),
        ratio(get<1>(args)),
        final_step(get<2>(args)),
        achieved(get<3>(args)),
        shortcuts(std::make_shared<Shortcuts>(get<4>(args))) {
    walks_far = true;
  }

  bool suits(const Ring& ring) const {
    const auto& fields = ring.fields;
    bool suited =
        WindowSpec::suits(ring) && achieved.size() == fields.size() && ratio >= 0 && ratio <= 1;
    for (size_t i = 0; suited && i < fields.size(); ++i) {
      suited = achieved[i] < 0 ||
               (achieved[i] < std::ssize(fields) && fields[achieved[i]].bytes == fields[i].bytes);
    }
    return suited;
  }

  void describe_info(auto add) const { add("hindsight", bool{}, kEachDraw, 0); }

  double ratio;
  bool final_step;
  std::vector<i64> achieved;  // For each field: the one that replaces it, or -1 if it is no goal.
  std::shared_ptr<Shortcuts> shortcuts;
};

// The drawn row. At a share of the batch's places, its goals are what a later step achieved.
class HindsightWindow : public WindowBase {
 public:
  using Spec = HindsightSpec;
  HindsightWindow(const Ring& ring, const Tree* tree, const Spec& spec, const Batch& batch)
      : WindowBase(ring, tree, spec, batch), spec_(spec) {}

  size_t read(std::span<const Draw> draws, size_t place) {
    return read_each(draws, place, [&](const Step& anchor, size_t at) { return copy(anchor, at); });
  }

 private:
  struct Mark {
    i64 step, id;
  };

  // The places are evenly spread from a random start, so any run of them has its fair share.
  bool is_relabelled(size_t place) const {
    const double before = Random(salt, 0).fraction() + place * spec_.ratio;
    const double after = Random(salt, 0).fraction() + (place + 1) * spec_.ratio;
    return spec_.ratio >= 1 || static_cast<u64>(after) > static_cast<u64>(before);
  }

  // Walks to the episode's last known step, leaving a trail of rows at most kSteps apart.
  void walk_to_end(Step at) {
    constexpr i64 kSteps = Shortcuts::kSteps;
    const Shortcuts& shortcuts = *spec_.shortcuts;
    const i64 era = ring_.control->mark_updates.load();
    walker_.prefetch_from(at.seen.slot);
    trail_.assign(1, {at.step, at.seen.id});
    for (i64 from = kNoRow; trail_.size() <= ring_.capacity;) {
      if (at.step % kSteps == 0) {
        if (from != kNoRow) shortcuts.learn(from, era, at.seen.id - from);
        const size_t walked = trail_.size();
        while (const i64 distance = shortcuts.distance(trail_.back().id, era)) {
          trail_.push_back({trail_.back().step + kSteps, trail_.back().id + distance});
        }
        if (trail_.size() > walked && !jump(at, trail_.back())) trail_.resize(walked);
        from = at.seen.id;
      }
      if (walker_.forward(at) != kMoved) return;
      trail_.push_back({at.step, at.seen.id});
    }
  }

  bool jump(Step& at, const Mark& mark) {
    Step to;
    if (!walker_.neighbour(at, mark.id, mark.step - at.step, to)) return false;
    at = to;
    walker_.prefetch_from(at.seen.slot);
    return true;
  }

  // Moves `at` to the step whose achieved goal it gets.
  bool choose_later(Step& at, size_t place) {
    walk_to_end(at);
    const i64 last = trail_.back().step;
    const i64 step =
        spec_.final_step ? last : at.step + Random(salt, place + 1).below(last - at.step + 1);
    if (!jump(at, *(std::ranges::upper_bound(trail_, step, {}, &Mark::step) - 1))) return false;
    while (at.step < step) {
      if (walker_.forward(at) != kMoved) return false;
    }
    return true;
  }

  bool copy(const Step& anchor, size_t place) {
    const bool relabelled = is_relabelled(place);
    Step later = anchor;
    if (relabelled && !choose_later(later, place)) return false;
    const Seen both[] = {anchor.seen, later.seen};
    for (size_t i = 0; i < ring_.fields.size(); ++i) {
      const bool is_goal = relabelled && spec_.achieved[i] >= 0;
      gather_field(ring_, ring_.fields[is_goal ? spec_.achieved[i] : i], &both[is_goal], 1,
                   batch_.columns[i], place);
    }
    if (!all_unchanged(both, 2)) return false;
    label(both, 1, place);
    if (batch_.ids) batch_.info<bool>(0)[place] = relabelled;
    return true;
  }

  std::vector<Mark> trail_;
  const Spec& spec_;
};

}  // namespace rb
