// The window of n-step returns.
#pragma once

#include "window/base.h"

namespace rb {

struct NStepSpec : WindowSpec {
  static constexpr char kName[] = "nstep";
  using Rewards = std::vector<std::pair<size_t, bool>>;
  using Args =
      std::tuple<u32, EpisodeArgs, double, Rewards, ScalarArgs, ScalarArgs, std::vector<bool>>;

  explicit NStepSpec(const Args& args)
      : WindowSpec(get<0>(args), get<1>(args)),
        gamma(get<2>(args)),
        rewards(get<3>(args)),
        terminated(scalar(get<4>(args))),
        truncated(scalar(get<5>(args))),
        from_last_step(get<6>(args)) {}

  bool suits(const Ring& ring) const {
    const auto& fields = ring.fields;
    return WindowSpec::suits(ring) && inside(ring, terminated) && inside(ring, truncated) &&
           from_last_step.size() == fields.size() && std::ranges::all_of(rewards, [&](auto reward) {
             return reward.first < fields.size() && fields[reward.first].in_row();
           });
  }

  void describe_info(auto add) const { add("discount", float{}, kEachDraw); }

  double gamma;
  Rewards rewards;               // Each field, and whether it holds doubles.
  Scalar terminated, truncated;  // With no `terminated`, any end that is no truncation is one.
  std::vector<bool> from_last_step;
};

// The drawn row, with the rewards of up to n steps summed and the outcome of the last of them.
class NStepWindow : public WindowBase {
 public:
  using Spec = NStepSpec;
  NStepWindow(const Ring& ring, const Tree* tree, const Spec& spec, const Batch& batch)
      : WindowBase(ring, tree, spec, batch), spec_(spec) {}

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
    if (batch_.ids) batch_.info<float>(0)[place] = terminated ? 0 : discount;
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
  const Spec& spec_;
};

}  // namespace rb
