// The binding of Reader. _native.pyi documents it.
#pragma once

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/reader.h"

namespace rb {

template <class... Kinds>
void choose(std::variant<Kinds...>& chosen, const std::string& name, nb::handle args) {
  const bool known =
      ((name == Kinds::kName &&
        (chosen.template emplace<Kinds>(nb::cast<typename Kinds::Args>(args)), true)) ||
       ...);
  if (!known) throw nb::value_error("no sampler or window has that name");
}

using ReaderState = std::tuple<u64, u64, u64, u64, i64>;

inline void bind_reader(nb::module_& module) {
  using Kind = std::pair<std::string, nb::object>;
  nb::class_<Reader>(module, "Reader", nb::dynamic_attr())
      .def("__init__",
           [](Reader* reader, u64 seed, const Kind& sampler, const Kind& window) {
             new (reader) Reader;
             reader->seed = seed;
             choose(reader->sampler, sampler.first, sampler.second);
             choose(reader->window, window.first, window.second);
           })
      .def_prop_rw(
          "threads", [](const Reader& reader) { return reader.threads.load(); },
          [](Reader& reader, size_t threads) { reader.threads = std::max<size_t>(threads, 1); })
      .def_prop_ro("least_mass", [](const Reader& reader) { return reader.least_mass.load(); })
      .def_prop_ro("longest_run", [](const Reader& reader) { return reader.longest_run.load(); })
      .def_rw("hasty", &Reader::hasty)
      .def_rw("joins_steps", &Reader::joins_steps)
      .def_rw("staging", &Reader::staging)
      .def("after_fork",
           [](Reader& reader) {
             new (&reader.mutex) Reader::Mutex;
             std::visit([](auto& sampler) { sampler.forget(true); }, reader.sampler);
           })
      .def_prop_ro("remembers",
                   [](const Reader& reader) {
                     return std::visit([](auto& sampler) { return sampler.remembers(); },
                                       reader.sampler);
                   })
      .def("forget",
           [](Reader& reader) {
             const auto lock = reader.lock_with_gil();
             std::visit([](auto& sampler) { sampler.forget(false); }, reader.sampler);
           })
      .def_prop_rw(
          "state",
          [](Reader& reader) {
            const auto lock = reader.lock_with_gil();
            const Pass& pass = reader.pass;
            return ReaderState{reader.calls.load(), pass.number, pass.size, pass.position,
                               pass.floor};
          },
          [](Reader& reader, const ReaderState& state) {
            const auto lock = reader.lock_with_gil();
            Pass& pass = reader.pass;
            std::tie(std::ignore, pass.number, pass.size, pass.position, pass.floor) = state;
            reader.calls = std::get<0>(state);
          });
}

}  // namespace rb
