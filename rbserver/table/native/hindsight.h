// The window of hindsight experience replay.
#pragma once

#include "random.h"
#include "windows.h"

namespace rb {

// The drawn row. At a share of the batch's places, its goals are what a later step achieved.
class HindsightWindow : public WindowBase {
 public:
  using WindowBase::WindowBase;

  size_t read(std::span<const Draw> draws, size_t place) {
    return read_each(draws, place, [&](const Step& anchor, size_t at) { return copy(anchor, at); });
  }

 private:
  // The places are evenly spread from a random start, so any run of them has its fair share.
  bool is_relabelled(size_t place) const {
    const double before = Random(salt, 0).fraction() + place * spec_.ratio;
    const double after = Random(salt, 0).fraction() + (place + 1) * spec_.ratio;
    return spec_.ratio >= 1 || static_cast<u64>(after) > static_cast<u64>(before);
  }

  bool copy(Step at, size_t place) {
    const bool relabelled = is_relabelled(place);
    rows_.assign(1, at.seen);
    if (relabelled) {
      while (rows_.size() < ring_.capacity && walker_.forward(at) == kMoved) remember(at);
    }
    const size_t later =
        spec_.final_step ? rows_.size() - 1 : Random(salt, place + 1).below(rows_.size());
    const Seen both[] = {rows_[0], rows_[later]};
    for (size_t i = 0; i < ring_.fields.size(); ++i) {
      const bool is_goal = relabelled && spec_.achieved[i] >= 0;
      gather_field(ring_, ring_.fields[is_goal ? spec_.achieved[i] : i], &both[is_goal], 1,
                   batch_.columns[i], place);
    }
    if (!all_unchanged(both, 2)) return false;
    label(both, 1, place);
    if (batch_.relabelled) batch_.relabelled[place] = relabelled;
    return true;
  }
};

}  // namespace rb
