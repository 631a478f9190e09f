// The window in which each field has steps of its own.
#pragma once

#include "window/base.h"

namespace rb {

struct OffsetsSpec : WindowSpec {
  static constexpr char kName[] = "offsets";
  using Groups = std::vector<std::vector<int32_t>>;
  using Args = std::tuple<EpisodeArgs, Groups, std::vector<i64>, bool, Fillers>;

  explicit OffsetsSpec(const Args& args)
      : WindowSpec(1, get<0>(args)),
        groups(get<1>(args)),
        group_of(get<2>(args)),
        edge(get<3>(args)) {
    fillers = get<4>(args), first_hops = 32;  // The last draw's long copies hide them.
    for (const auto& offsets : groups) {
      for (const i64 offset : offsets) {
        length = std::max<i64>(length, offset + 1), behind = std::max(behind, -offset), ++steps;
      }
    }
    for (const i64 group : group_of) {
      repeats.push_back(u64(group) < groups.size() ? groups[group].size() : 0);
    }
  }

  bool suits(const Ring& ring) const {
    return WindowSpec::suits(ring) && group_of.size() == ring.fields.size();
  }

  void describe_info(auto add) const { add("mask", bool{}, kEachDraw, steps); }

  Groups groups;              // Of offsets.
  std::vector<i64> group_of;  // For each field; -1 if it comes from the drawn row alone.
  bool edge;
  size_t steps = 0;  // Of all groups.
};

class OffsetsWindow : public WindowBase {
 public:
  using Spec = OffsetsSpec;
  OffsetsWindow(const Ring& ring, const Tree* tree, const Spec& spec, const Batch& batch)
      : WindowBase(ring, tree, spec, batch), spec_(spec) {}

  size_t read(std::span<const Draw> draws, size_t place) {
    return read_each(draws, place, [&](const Step& anchor, size_t at) { return copy(anchor, at); });
  }

 private:
  bool copy(const Step& anchor, size_t place) {
    rows_.clear();
    for (Step at = anchor; std::ssize(rows_) < spec_.behind && walker_.back(at) == kMoved;)
      remember(at);
    std::ranges::reverse(rows_);
    const i64 own = rows_.size();
    Step at = anchor;
    remember(at);
    for (u64 left = spec_.length - 1; left && walker_.forward(at, left) == kMoved; --left)
      remember(at);

    for (size_t i = 0; i < ring_.fields.size(); ++i) {
      if (!batch_.columns[i]) continue;
      if (spec_.repeats[i]) {
        copy_steps(i, own, place);
      } else {
        gather_field(ring_, ring_.fields[i], &anchor.seen, 1, batch_.columns[i], place);
      }
    }
    if (!all_unchanged(rows_.data(), rows_.size())) return updated_ |= own > 0, false;
    label(&anchor.seen, 1, place);
    if (!batch_.ids) return true;
    bool* mask = batch_.info<bool>(0) + place * spec_.steps;
    for (const auto& offsets : spec_.groups) {
      for (const i64 offset : offsets) *mask++ = u64(own + offset) < rows_.size();
    }
    return true;
  }

  void copy_steps(size_t field, i64 own, size_t place) {
    const auto& offsets = spec_.groups[spec_.group_of[field]];
    const auto source = [&](size_t step) {
      const i64 row = own + offsets[step];
      return spec_.edge ? std::clamp<i64>(row, 0, rows_.size() - 1) : row;
    };
    for (size_t step = 0, run; step < offsets.size(); step += run) {
      const u64 first = source(step), to = place * offsets.size() + step;
      run = 1;
      if (first >= rows_.size()) {
        pad_field(field, to, 1);
        continue;
      }
      while (step + run < offsets.size() && first + run < rows_.size() &&
             u64(source(step + run)) == first + run)
        ++run;
      gather_field(ring_, ring_.fields[field], &rows_[first], run, batch_.columns[field], to);
    }
  }

  const Spec& spec_;
};

}  // namespace rb
