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
    constexpr u64 kFruitlessRounds = 64, kFruitlessPicks = 1024;  // It gives up after both.
    for (u64 round = 0, fruitless = 0; call.left(); ++round) {
      if (fruitless >= kFruitlessRounds && fruitless * call.left() >= kFruitlessPicks)
        return explain_nothing(call.ring, kStarved);
      window.only_anchors(0, window.batch().in_order ? first_unwritten(call.ring) : INT64_MAX);
      std::vector<Draw> draws = ask(call, round);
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

  // A writer that has stopped or died leaves whole rows past the head, which `pick` sees too.
  static i64 first_unwritten(const Ring& ring) {
    i64 id = ring.head();
    for (Seen seen; ring.see(ring.slot_of(id), id, seen);) id = seen.id + 1;
    return id;
  }

  // Each step that can meet the interpreter's exit is parked before any destructor runs.
  std::vector<Draw> ask(const Call& call, u64 round) const {
    std::optional<nb::gil_scoped_acquire> gil;
    parking_at_exit([&] { gil.emplace(); });
    const nb::tuple args = nb::make_tuple(call.left(), call.reader.seed, call.number, round);
    const nb::object slots =
        nb::steal(parking_at_exit([&] { return PyObject_CallObject(pick.ptr(), args.ptr()); }));
    if (!slots) throw nb::python_error();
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
