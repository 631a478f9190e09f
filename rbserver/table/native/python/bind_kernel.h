// The binding of Kernel. _native.pyi documents it.
#pragma once

#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/bind_staging.h"
#include "python/bind_tasks.h"
#include "python/read_calls.h"
#include "python/table_calls.h"
#include "python/write_calls.h"

namespace rb {

using namespace nb::literals;

inline void map_rows(Kernel& kernel, nb::handle slots, nb::handle links, nb::handle tree,
                     nb::handle verdicts, size_t stride, const std::vector<ColumnArgs>& fields,
                     const std::vector<Kernel::Camera>& cameras,
                     const std::vector<Kernel::HeapArgs>& heaps, double alpha, double eps,
                     i64 score) {
  kernel.map(slots, links, tree, verdicts, stride, columns_of(fields), cameras, heaps, alpha, eps,
             score);
}

template <auto kWord>
void bind_word(nb::class_<Kernel>& kernel, const char* name) {
  using Value = decltype((std::declval<Control>().*kWord).load());
  kernel.def_prop_rw(
      name, [](const Kernel& self) { return (self.ring.control->*kWord).load(); },
      [](Kernel& self, Value value) { (self.ring.control->*kWord).store(value); });
}

inline void bind_kernel(nb::module_& module) {
  nb::class_<Kernel> kernel(module, "Kernel");
  kernel.def(nb::init<nb::handle, nb::handle, u64, int>())
      .def("join", &Kernel::join, "number"_a, "probe_fd"_a, "locks"_a.none())
      .def("map", &map_rows, "slots"_a, "links"_a, "tree"_a.none(), "verdicts"_a.none(), "stride"_a,
           "fields"_a, "cameras"_a, "heaps"_a, "alpha"_a, "eps"_a, "score"_a)
      .def("be_lazy", &Kernel::be_lazy, "data"_a, "fd"_a, "file"_a.none())
      .def("want_room_to_load", &Kernel::wants_room_to_load)
      .def("wanted_bytes", &calls::wanted_bytes)
      .def("backed_bytes", &calls::backed_bytes)
      .def("grant", &calls::grant)
      .def("write", &calls::write, "leaves"_a, "env_axis"_a, "step_axis"_a, "raw_bits"_a,
           "streams"_a.none(), "receipt"_a.none(), "env_ids"_a.none(), "priority"_a.none(),
           "paced"_a, "want_ids"_a, "as_torch"_a)
      .def("sample", &calls::sample, "reader"_a, "places"_a.none(), "count"_a, "beta"_a,
           "one_pass"_a, "paced"_a, "want_info"_a, "as_torch"_a, "out"_a.none(), "where"_a.none())
      .def("extent", [](const Kernel& self) { return self.ring.length(); })
      .def("masses",
           [](const Kernel& self) {
             const Tree* tree = self.tree();
             return tree ? std::array<double, 2>{tree->total(), tree->least_mass()}
                         : std::array{0.0, 0.0};
           })
      .def("evicts_early",
           [](const Kernel& self) {
             const Ring& ring = self.ring;
             const i64 evicted = ring.evicted(), cursor = ring.control->cursor.load() & kIdMask;
             const i64 rows = self.queue() ? self.queue()->limit : ring.capacity;
             return evicted > std::max<i64>(ring.floor(), cursor - rows);
           })
      .def_rw("on_disk", &Kernel::on_disk)
      .def("read", &calls::read)
      .def("get", &calls::get, "ids"_a, "places"_a.none(), "as_torch"_a)
      .def("masses_of", &calls::masses)
      .def("latest", &calls::latest)
      .def("update_priority", &calls::update_priority, "targets"_a.none(), "by_slot"_a,
           "priority"_a.none())
      .def("update", &calls::update, "targets"_a.none(), "by_slot"_a, "places"_a, "leaves"_a,
           "raw_bits"_a)
      .def("remove", &calls::remove, "targets"_a.none(), "by_slot"_a, "where"_a.none())
      .def("removed_slots", &calls::removed_slots)
      .def("match_rate", &calls::match_rate)
      .def("seed_keeper",
           [](Kernel& self, u64 seed) {
             if (self.keeper) self.keeper->seed = seed;
           })
      .def("clear", &calls::clear)
      .def("export_slots", &calls::export_slots)
      .def("restore", &calls::restore)
      .def("stage", &stage)
      .def("audit", &calls::audit)
      .def("raise_head", [](Kernel& self, i64 head) { raise_to(self.ring.control->head, head); })
      .def("raise_max_priority",
           [](Kernel& self, u64 word) { raise_to(self.ring.control->max_priority, word); })
      .def("stuck_slots", &calls::stuck_slots)
      .def("skip_streams",
           [](Kernel& self, i64 count) { raise_to(self.ring.control->stream_count, count); })
      .def("end_load", [](Kernel& self,
                          i64 end) { self.ring.control->load_end.compare_exchange_strong(end, 0); })
      .def("swap_opened",
           [](Kernel& self, u64 expected, u64 value) {
             return self.ring.control->opened.compare_exchange_strong(expected, value);
           })
      .def("cut", &calls::cut, "streams"_a, "env_ids"_a.none())
      .def("status", [](const Kernel& self) { return static_cast<int>(self.usable()); })
      .def("length", &Kernel::length)
      .def("note_wait",
           [](Kernel& self, bool writer, double seconds) {
             if (!self.usable()) meter::wait(self.ring, writer ? kWriters : kReaders, seconds);
           })
      .def_prop_ro("blocked_us",
                   [](const Kernel& self) {
                     const auto& words = self.ring.control->blocked_us;
                     return std::array{words[kReaders].load(), words[kWriters].load()};
                   })
      .def("arm",
           [](Kernel& self, bool writer) { return flow::arm(self.ring.control->futexes[writer]); })
      .def("sleep",
           [](Kernel& self, bool writer, u32 ticket, double timeout_s) {
             const LongWork work;
             os::sleep_on(self.ring.control->futexes[writer].sequence, ticket, timeout_s);
           })
      .def("wake_everyone", [](Kernel& self) { flow::wake_everyone(self.ring); })
      .def_rw("joined", &Kernel::joined)
      .def_rw("left", &Kernel::left);
  bind_tasks(module, kernel);
  bind_word<&Control::closed>(kernel, "closed");
  bind_word<&Control::finished>(kernel, "finished");
  bind_word<&Control::floor>(kernel, "floor");
  bind_word<&Control::min_size>(kernel, "min_size");
  bind_word<&Control::samples_per_insert>(kernel, "samples_per_insert");
  bind_word<&Control::tolerance>(kernel, "tolerance");
  bind_word<&Control::reserved>(kernel, "reserved");
  bind_word<&Control::opened>(kernel, "opened");
  bind_word<&Control::stream_count>(kernel, "stream_count");
  bind_word<&Control::max_priority>(kernel, "max_priority");
  bind_word<&Control::load_end>(kernel, "load_end");
  bind_word<&Control::snapshot_number>(kernel, "snapshot_number");
  bind_word<&Control::cursor>(kernel, "cursor");
  bind_word<&Control::head>(kernel, "head");
  bind_word<&Control::write_count>(kernel, "write_count");
  bind_word<&Control::sample_count>(kernel, "sample_count");
  bind_word<&Control::stale_updates>(kernel, "stale_updates");
  bind_word<&Control::mark_updates>(kernel, "mark_updates");
  bind_word<&Control::rescored>(kernel, "rescored");
  bind_word<&Control::update_count>(kernel, "update_count");
  bind_word<&Control::balance>(kernel, "balance");
  bind_word<&Control::clients_used>(kernel, "clients_used");
  bind_word<&Control::aged_rows>(kernel, "aged_rows");
  bind_word<&Control::age_sum>(kernel, "age_sum");
  bind_word<&Control::evicted>(kernel, "evicted");
  bind_word<&Control::dropped>(kernel, "dropped");
}

}  // namespace rb
