// The window of n-step returns.
#pragma once

#include "window/base.h"

namespace rb {

struct NStepSpec : WindowSpec {
  static constexpr char kName[] = "nstep";
  using Rewards = std::vector<std::pair<size_t, bool>>;
  using Args = std::tuple<u32, EpisodeArgs, double, Rewards, ScalarArgs, ScalarArgs,
                          std::vector<bool>, std::vector<size_t>, ScalarArgs, bool>;

  explicit NStepSpec(const Args& args)
      : WindowSpec(get<0>(args), get<1>(args)),
        gamma(get<2>(args)),
        rewards(get<3>(args)),
        terminated(scalar(get<4>(args))),
        truncated(scalar(get<5>(args))),
        from_last_step(get<6>(args)),
        discount(scalar(get<8>(args))),
        counts_steps(get<9>(args)) {
    aliases = get<7>(args);
  }

  bool suits(const Ring& ring) const {
    const auto& fields = ring.fields;
    return WindowSpec::suits(ring) && inside(ring, terminated) && inside(ring, truncated) &&
           inside(ring, discount) && from_last_step.size() == fields.size() + aliases.size() &&
           std::ranges::all_of(rewards, [&](auto reward) {
             return reward.first < fields.size() && fields[reward.first].in_row();
           });
  }

  void describe_info(auto add) const {
    add("discount", float{}, kEachDraw, 0);
    if (counts_steps) add("steps", i64{}, kEachDraw, 0);
  }

  double gamma;
  Rewards rewards;               // Each field, and whether it holds doubles.
  Scalar terminated, truncated;  // With no `terminated`, any end that is no truncation is one.
  std::vector<bool> from_last_step;
  Scalar discount;  // Each step's own, a float or a double. With one, an end is no termination.
  bool counts_steps;
};

// The drawn row, with the rewards of up to n steps summed and the outcome of the last of them.
// With aliases, the outcome is in the row after that, so a row with none after it is not drawn.
class NStepWindow : public WindowBase {
 public:
  using Spec = NStepSpec;
  NStepWindow(const Ring& ring, const Tree* tree, const Spec& spec, const Batch& batch)
      : WindowBase(ring, tree, spec, batch), spec_(spec) {}

  size_t read(std::span<const Draw> draws, size_t place) {
    return read_each(draws, place, [&](const Step& anchor, size_t at) { return fold(anchor, at); });
  }

  bool fits(u64 slot) {
    Step at;
    return walker_.load(slot, at) && (spec_.aliases.empty() || walker_.forward(at, 1) == kMoved);
  }

  void scan(u64 first, u64 end, auto found) {
    for (u64 slot = first; slot < end; ++slot) {
      if (fits(slot)) found(slot);
    }
  }

  bool completed_by(u64 slot, EpisodeStarts&, u64& anchor) {
    Step at;
    if (!walker_.load(slot, at) || (spec_.aliases.size() && walker_.back(at) != kMoved))
      return false;
    return anchor = at.seen.slot, true;
  }

 private:
  [[gnu::always_inline]] double discount_of(const Seen& row) const {
    if (!spec_.discount.bytes) return spec_.gamma;
    const u64 bits = spec_.discount.read(ring_.row(row.slot));
    return spec_.gamma * (spec_.discount.bytes == 8 ? std::bit_cast<double>(bits)
                                                    : std::bit_cast<float>(u32(bits)));
  }

  bool fold(Step at, size_t place) {
    const bool reads_next = spec_.aliases.size();
    rows_.assign(1, at.seen);
    for (u64 left = spec_.length - !reads_next; left && walker_.forward(at, left) == kMoved; --left)
      remember(at);
    const std::span steps(rows_.data(), rows_.size() - reads_next);
    if (steps.empty()) return false;
    double discount = 1;
    for (const Seen& row : steps) discount *= discount_of(row);
    for (size_t i = 0; i < ring_.fields.size(); ++i) {
      const Seen& source = spec_.from_last_step[i] ? rows_.back() : rows_.front();
      gather_field(ring_, ring_.fields[i], &source, 1, batch_.columns[i], place);
    }
    for (const auto& [i, doubles] : spec_.rewards) {
      doubles ? sum_rewards<double>(steps, i, place) : sum_rewards<float>(steps, i, place);
    }
    const char* last = ring_.row(at.seen.slot);
    const bool terminated = spec_.terminated.bytes
                                ? spec_.terminated.read(last) != 0
                                : at.ends && !spec_.truncated.read(last) && !spec_.discount.bytes;
    if (!all_unchanged(rows_.data(), rows_.size())) return false;
    label(rows_.data(), 1, place);
    if (batch_.ids) batch_.info<float>(0)[place] = terminated ? 0 : discount;
    if (batch_.ids && spec_.counts_steps) batch_.info<i64>(1)[place] = steps.size();
    return true;
  }

  template <class Real>
  void sum_rewards(std::span<const Seen> steps, size_t column, size_t place) const {
    const Field& field = ring_.fields[column];
    if (!batch_.columns[column]) return;
    char* out = batch_.columns[column] + place * field.bytes;
    for (size_t at = 0; at + sizeof(Real) <= field.bytes; at += sizeof(Real)) {
      double sum = 0, weight = 1;
      Real value;
      for (const Seen& row : steps) {
        std::memcpy(&value, ring_.row(row.slot) + field.offset + at, sizeof value);
        sum += weight * value;
        weight *= discount_of(row);
      }
      value = sum;
      std::memcpy(out + at, &value, sizeof value);
    }
  }
  const Spec& spec_;
};

}  // namespace rb
