// The binding of Reader. _native.pyi documents it.
#pragma once

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "read_calls.h"

namespace rb {

using ScalarArgs = std::tuple<size_t, size_t, u64>;

inline Scalar scalar(const ScalarArgs& args) {
  return {std::get<0>(args), std::get<1>(args), std::get<2>(args)};
}

using ReaderState = std::tuple<u64, u64, u64, u64, i64>;

inline void bind_reader(nb::module_& module) {
  nb::class_<Reader>(module, "Reader")
      .def(nb::init<>())
      .def_rw("seed", &Reader::seed)
      .def_prop_rw(
          "threads", [](const Reader& reader) { return reader.threads.load(); },
          [](Reader& reader, size_t threads) { reader.threads = std::max<size_t>(threads, 1); })
      .def_prop_ro("least_mass", [](const Reader& reader) { return reader.least_mass.load(); })
      .def_rw("hasty", &Reader::hasty)
      .def("prioritize", [](Reader& reader) { reader.kind = Reader::kPrioritized; })
      .def("make_passes",
           [](Reader& reader, bool shuffle, u64 rank, u64 world_size) {
             if (rank >= world_size) throw nb::value_error("rank out of range");
             reader.kind = Reader::kPasses;
             reader.shuffle = shuffle;
             reader.rank = rank;
             reader.world_size = world_size;
           })
      .def("set_episodes",
           [](Reader& reader, const std::vector<ScalarArgs>& ends, const ScalarArgs& trajectory) {
             for (const ScalarArgs& end : ends) reader.window.episodes.ends.push_back(scalar(end));
             reader.window.episodes.trajectory = scalar(trajectory);
           })
      .def("set_slice",
           [](Reader& reader, u32 length, const std::string& pad) {
             reader.window.kind = WindowSpec::kSlice;
             reader.window.length = length;
             reader.window.pad = pad == "short"  ? Pad::kShort
                                 : pad == "tail" ? Pad::kTail
                                                 : Pad::kNone;
           })
      .def("set_n_step",
           [](Reader& reader, u32 steps, double gamma, std::vector<std::pair<size_t, bool>> rewards,
              const ScalarArgs& terminated, const ScalarArgs& truncated,
              std::vector<bool> from_last) {
             WindowSpec& window = reader.window;
             window.kind = WindowSpec::kNStep;
             window.length = steps;
             window.gamma = gamma;
             window.rewards = std::move(rewards);
             window.terminated = scalar(terminated);
             window.truncated = scalar(truncated);
             window.from_last_step = std::move(from_last);
           })
      .def("pad_with",
           [](Reader& reader, size_t place, const nb::bytes& element) {
             reader.window.fillers.push_back(
                 {place, {element.c_str(), element.c_str() + element.size()}});
           })
      .def("set_hindsight",
           [](Reader& reader, double ratio, bool final_step, std::vector<i64> achieved,
              u64 capacity) {
             reader.window.shortcuts = std::make_shared<Shortcuts>(capacity);
             reader.window.kind = WindowSpec::kHindsight;
             reader.window.ratio = ratio;
             reader.window.final_step = final_step;
             reader.window.achieved = std::move(achieved);
           })
      .def("after_fork",
           [](Reader& reader) {
             new (&reader.mutex) Reader::Mutex;
             std::ignore = reader.remainder.release();  // Another thread may have been changing it.
           })
      .def_prop_ro("knows_episodes",
                   [](const Reader& reader) { return reader.has_remainder.load(); })
      .def("forget_episodes",
           [](Reader& reader) {
             const auto lock = calls::lock_with_gil(reader);
             reader.remainder.reset();
             reader.has_remainder = false;
           })
      .def_prop_rw(
          "state",
          [](Reader& reader) {
            const auto lock = calls::lock_with_gil(reader);
            const Pass& pass = reader.pass;
            return ReaderState{reader.calls.load(), pass.number, pass.size, pass.position,
                               pass.floor};
          },
          [](Reader& reader, const ReaderState& state) {
            const auto lock = calls::lock_with_gil(reader);
            Pass& pass = reader.pass;
            std::tie(std::ignore, pass.number, pass.size, pass.position, pass.floor) = state;
            reader.calls = std::get<0>(state);
          })
      .def_ro("world_size", &Reader::world_size)
      .def_prop_ro("slice_length", [](const Reader& reader) { return reader.window.length; })
      .def_prop_ro("longest_run", [](const Reader& reader) { return reader.longest_run.load(); });
}

}  // namespace rb
