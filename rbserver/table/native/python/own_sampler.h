// A sampler that is written in Python.
#pragma once

#include "pick/drawing.h"
#include "python/arrays.h"
#include "python/gil.h"

namespace rb {

struct OwnSampler : Sampler {
  static constexpr char kName[] = "own";
  using Args = std::tuple<nb::handle>;

  // The caller keeps `pick(count, seed, call, round)` alive. It gives int64 slots.
  explicit OwnSampler(const Args& args) : pick(get<0>(args)) {}

  Status draw(Call& call, auto& window) const {
    constexpr int kFruitlessRounds = 64;
    for (int round = 0, fruitless = 0; call.left(); ++round) {
      if (fruitless == kFruitlessRounds) return explain_nothing(call.ring, kStarved);
      std::vector<Draw> draws = parking_at_exit([&] { return ask(call, round); });
      const size_t before = call.filled;
      for (size_t first = 0; first < draws.size(); first += kDrawsAtOnce) {
        const auto some =
            std::span(draws).subspan(first, std::min(kDrawsAtOnce, draws.size() - first));
        call.filled = fetch(call.ring, window, some, call.filled);
        go_on_if_long(call, window);
      }
      fruitless = call.filled > before ? 0 : fruitless + 1;
    }
    return kOk;
  }

  std::vector<Draw> ask(const Call& call, int round) const {
    const nb::gil_scoped_acquire gil;
    const nb::object slots = pick(call.left(), call.reader.seed, call.number, round);
    View view;
    if (!view_ids(slots, view) || view.elements > call.left()) throw nb::value_error("bad picks");
    std::vector<Draw> draws;
    for (const i64 slot : std::span(reinterpret_cast<const i64*>(view.data), view.elements)) {
      draws.push_back({call.ring.slot_of(slot), 0});
    }
    return draws;
  }

  nb::handle pick;
};

}  // namespace rb
