// The Python bindings. _native.pyi documents them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/appender.h"
#include "python/bind_encoding.h"
#include "python/bind_kernel.h"
#include "python/bind_messenger.h"
#include "python/bind_reader.h"
#include "python/codec.h"
#include "python/splitting.h"
#include "python/structure.h"

namespace rb {
namespace {

using calls::HeldReceipt;

void bind_streams(nb::module_& module) {
  using Tails = std::vector<Streams::Tail>;
  nb::class_<Streams>(module, "Streams")
      .def(nb::init<>())
      .def_rw("unnamed_envs", &Streams::unnamed_envs)
      .def("__len__", [](const Streams& streams) { return streams.by_env.size(); })
      .def("forget", [](Streams& streams, i64 env) { streams.by_env.erase(env); })
      .def(
          "packed_tails",
          [](const Streams& streams, nb::handle env_ids, size_t count) {
            View ids;
            ids.data = nullptr;
            if (!env_ids.is_none() && !(view_ids(env_ids, ids) && ids.elements == count)) {
              throw nb::value_error("the env ids do not fit");
            }
            const Tails tails = streams.tails(reinterpret_cast<i64*>(ids.data), count);
            return nb::bytes(tails.data(), tails.size() * sizeof(Streams::Tail));
          },
          "env_ids"_a.none(), "count"_a)
      .def("merge",
           [](Streams& streams, nb::handle packed) {
             const Memory memory(packed, 0, 1, PyBUF_SIMPLE);
             Streams::Tail tail;
             for (size_t at = 0; at + sizeof tail <= memory.size(); at += sizeof tail) {
               std::memcpy(&tail, memory.data() + at, sizeof tail);
               streams.set(tail);
             }
           })
      .def_prop_rw(
          "tails",
          [](const Streams& streams) {
            Tails tails;
            for (const auto& [env, stream] : streams.by_env) {
              tails.push_back({env, stream.id, stream.next_step, stream.last_row});
            }
            return tails;
          },
          [](Streams& streams, const Tails& tails) {
            for (const Streams::Tail& tail : tails) streams.set(tail);
          });
}

void bind_receipt(nb::module_& module) {
  nb::class_<HeldReceipt>(module, "Receipt")
      .def(nb::init<>())
      .def(nb::init<nb::handle, u64>())
      .def("begin", [](HeldReceipt& self, u64 sequence) { return self.receipt.begin(sequence); })
      .def("finish", [](HeldReceipt& self, u64 sequence) { self.receipt.finish(sequence); })
      .def("ids_of", [](HeldReceipt& self, u64 sequence) { return self.receipt.ids_of(sequence); })
      .def_prop_ro("done", [](const HeldReceipt& self) { return self.receipt.done(); });
  module.attr("RECEIPT_BYTES") = sizeof(Receipt);
  module.attr("MAX_RECEIPTS") = kMaxReceipts;
}

void bind_codec(nb::module_& module) {
  nb::class_<Codec>(module, "Codec")
      .def("__init__",
           [](Codec* self, const std::vector<ColumnArgs>& fields) {
             new (self) Codec(columns_of(fields));
           })
      .def("pack", &Codec::pack)
      .def("lead_of", &Codec::lead_of)
      .def("stack", &Codec::stack)
      .def("unpack", &Codec::unpack)
      .def("interleave", &Codec::interleave);
  module.def("assign", &assign_places);
}

void bind_translation(nb::module_& module) {
  nb::class_<Translation>(module, "Translation")
      .def(nb::init<std::vector<std::array<i64, 3>>, std::vector<size_t>, double, double>())
      .def_rw("has_tasks", &Translation::has_tasks)
      .def("next_id", &Translation::next_id)
      .def("new_id", &Translation::new_id);
  module.attr("RECORD_BYTES") = sizeof(Record);
}

void bind_mapping(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(Mapping::lend)},
                                      {}};
  nb::class_<Mapping>(module, "Mapping", nb::type_slots(slots), nb::is_weak_referenceable())
      .def(nb::init<size_t, int, bool, bool>(), "size"_a, "fd"_a, "in_memory"_a, "coherent"_a)
      .def("make_huge", &Mapping::make_huge, nb::call_guard<LongWork>());
  module.attr("HUGE_PAGE") = os::kHugePage;
}

void bind_results(nb::module_& module) {
  const auto bind = [&](const char* name, const char* fields) {
    nb::object type = nb::module_::import_("collections").attr("namedtuple")(name, fields);
    module.attr(name) = type;
    return reinterpret_cast<PyTypeObject*>(type.release().ptr());
  };
  sampled_type = bind("Sampled", "fields info rows");
  written_type = bind("Written", "slots row_ids");
  chosen_type = bind("Chosen",
                     "rows costs is_complete too_large incomplete unfilled unmatched busy missing "
                     "abandoned progress");
  indirect_type = bind("Indirect", "references arena");
}

void bind_statuses(nb::module_& module) {
  const std::pair<const char*, Status> statuses[] = {{"CLOSED", kClosed},
                                                     {"FINISHED", kFinished},
                                                     {"FORKED", kForked},
                                                     {"HELD_BACK", kHeldBack},
                                                     {"TOO_FEW", kTooFew},
                                                     {"STARVED", kStarved},
                                                     {"CONTENDED", kContended},
                                                     {"NO_MASS", kNoMass},
                                                     {"UNLINKED", kUnlinked},
                                                     {"MISMATCH", kMismatch},
                                                     {"BAD_STREAMS", kBadStreams},
                                                     {"BAD_PRIORITY", kBadPriority},
                                                     {"NO_SUCH_ROW", kNoSuchRow},
                                                     {"FULL", kFull},
                                                     {"TOO_LARGE", kTooLarge},
                                                     {"HEAP_FULL", kHeapFull},
                                                     {"HEAP_TOO_SMALL", kHeapTooSmall},
                                                     {"UNBACKED", kUnbacked},
                                                     {"LEASE_LOST", kLeaseLost},
                                                     {"FILLED_BEFORE", kFilledBefore}};
  for (const auto& [name, status] : statuses) module.attr(name) = static_cast<int>(status);
}

void explain_bad_alloc(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::bad_alloc&) {
    const nb::object error = nb::module_::import_("rbserver.errors").attr("out_of_memory")();
    PyErr_SetObject(error.type().ptr(), error.ptr());
  }
}

}  // namespace
}  // namespace rb

NB_MODULE(_native, module) {
  using namespace rb;
  nb::set_leak_warnings(false);  // Daemon threads and module globals may hold tables at exit.
  park_in_destructors_at_exit();
  nb::register_exception_translator(explain_bad_alloc);
  module.attr("MAX_CLIENTS") = kMaxClients;
  module.def("use_torch", &use_torch);
  module.def("zero_tensor", [] {
    const i64 one = 1;
    i64* data;
    nb::object tensor = make_array(true, {kInt64, {}}, {&one, 1}, {}, data);
    *data = 0;
    return tensor;
  });
  module.def("reserve", &os::reserve, nb::call_guard<LongWork>());
  module.def("tree_bytes", &Tree::bytes_for);
  module.def("frames_bytes", &FrameRing::bytes_for);
  module.def("frames_index_bytes", &FrameRing::index_bytes);
  module.def("heap_bytes", [](u64 bytes, u64 shared, u64 block) {
    const Heap::Shape shape(bytes, shared, block);
    return std::array<size_t, 2>{shape.index_bytes(), size_t(shape.size)};
  });
  module.def("back", &os::back, nb::call_guard<LongWork>());
  module.def("queue_bytes", &Queue::bytes_for);
  nb::class_<Structure>(module, "Structure")
      .def(nb::init<nb::handle>(), "spec"_a.none())
      .def("flatten", &Structure::flatten, "tree"_a.none(), "tensordict"_a.none())
      .def("build", &Structure::build, "leaves"_a, "wrap"_a.none(), "shape"_a.none());
  bind_mapping(module);
  bind_streams(module);
  bind_receipt(module);
  bind_codec(module);
  bind_messenger(module);
  bind_encoding(module);
  bind_translation(module);
  bind_results(module);
  bind_statuses(module);
  bind_staging(module);
  bind_reader(module);
  bind_kernel(module);
  bind_appender(module);
}
