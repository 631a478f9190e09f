// The Python bindings. _native.pyi documents them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "codec.h"
#include "dealing.h"
#include "kernel.h"
#include "structure.h"

namespace rb {
namespace {

using namespace nb::literals;

PyTypeObject* keep_type(nb::object type) {
  return reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

void use_numpy() {
  if (libraries.ndarray) return;
  const nb::module_ numpy = nb::module_::import_("numpy");
  libraries.numpy_empty = nb::object(numpy.attr("empty")).release();
  libraries.numpy_scalar = keep_type(numpy.attr("generic"));
  libraries.ndarray = keep_type(numpy.attr("ndarray"));
}

bool use_torch(nb::handle tensor, nb::handle parameter, nb::handle storage) {
  const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return false;
  const auto* table =
      static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (table->major != 1 || !table->lend || !table->adopt) return false;
  libraries.is_neg = nb::object(tensor.attr("is_neg")).release();
  libraries.is_conj = nb::object(tensor.attr("is_conj")).release();
  libraries.storage = nb::object(tensor.attr("untyped_storage")).release();
  libraries.storage_start = nb::object(storage.attr("data_ptr")).release();
  libraries.storage_bytes = nb::object(storage.attr("nbytes")).release();
  libraries.torch = table;
  libraries.tensor = keep_type(nb::borrow(tensor));
  libraries.parameter = keep_type(nb::borrow(parameter));
  return true;
}

using ColumnArgs = std::tuple<std::tuple<uint8_t, uint8_t, uint16_t>, nb::object, std::vector<i64>>;

std::vector<Column> columns_of(const std::vector<ColumnArgs>& fields) {
  use_numpy();
  const nb::object numpy_dtype = nb::module_::import_("numpy").attr("dtype");
  std::vector<Column> columns;
  for (const auto& [type, carrier, shape] : fields) {
    const auto [code, bits, lanes] = type;
    const nb::object dtype = numpy_dtype(carrier);
    if (nb::cast<int>(dtype.attr("itemsize")) * 8 != bits * lanes) {
      throw nb::value_error("a field's two types differ in width");
    }
    if (shape.size() > pool::kMaxDims - 2) throw nb::value_error("a field has too many axes");
    columns.push_back({{{code, bits, lanes}, dtype}, shape});
  }
  return columns;
}

void map_rows(Kernel& kernel, nb::handle slots, nb::handle links, nb::handle tree,
              nb::handle verdicts, size_t stride, const std::vector<ColumnArgs>& fields,
              const std::vector<Kernel::Camera>& cameras, double alpha, double eps) {
  kernel.map(slots, links, tree, verdicts, stride, columns_of(fields), cameras, alpha, eps);
}

using ScalarArgs = std::tuple<size_t, size_t, u64>;

Scalar scalar(const ScalarArgs& args) {
  return {std::get<0>(args), std::get<1>(args), std::get<2>(args)};
}

using ReaderState = std::tuple<u64, u64, u64, u64, i64>;

void bind_reader(nb::module_& module) {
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
           [](Reader& reader, u32 steps, double gamma, size_t reward_field, bool reward_is_double,
              const ScalarArgs& terminated, const ScalarArgs& truncated,
              std::vector<bool> from_last) {
             WindowSpec& window = reader.window;
             window.kind = WindowSpec::kNStep;
             window.length = steps;
             window.gamma = gamma;
             window.reward_field = reward_field;
             window.reward_is_double = reward_is_double;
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
      .def("after_fork", [](Reader& reader) { new (&reader.pass_mutex) std::mutex; })
      .def_prop_rw(
          "state",
          [](Reader& reader) {
            const std::lock_guard lock(reader.pass_mutex);
            const Pass& pass = reader.pass;
            return ReaderState{reader.calls.load(), pass.number, pass.size, pass.position,
                               pass.floor};
          },
          [](Reader& reader, const ReaderState& state) {
            const std::lock_guard lock(reader.pass_mutex);
            Pass& pass = reader.pass;
            std::tie(std::ignore, pass.number, pass.size, pass.position, pass.floor) = state;
            reader.calls = std::get<0>(state);
          })
      .def_ro("world_size", &Reader::world_size)
      .def_prop_ro("slice_length", [](const Reader& reader) { return reader.window.length; })
      .def_prop_ro("longest_run", [](const Reader& reader) { return reader.longest_run.load(); });
}

template <auto kWord>
void bind_word(nb::class_<Kernel>& kernel, const char* name) {
  using Value = decltype((std::declval<Control>().*kWord).load());
  kernel.def_prop_rw(
      name, [](const Kernel& self) { return (self.ring.control->*kWord).load(); },
      [](Kernel& self, Value value) { (self.ring.control->*kWord).store(value); });
}

void bind_kernel(nb::module_& module) {
  nb::class_<Kernel> kernel(module, "Kernel");
  kernel.def(nb::init<nb::handle, nb::handle, u64, int>())
      .def("join", &Kernel::join, "number"_a, "probe_fd"_a, "locks"_a.none())
      .def("map", &map_rows, "slots"_a, "links"_a, "tree"_a.none(), "verdicts"_a.none(), "stride"_a,
           "fields"_a, "cameras"_a, "alpha"_a, "eps"_a)
      .def("write", &Kernel::write, "leaves"_a, "env_axis"_a, "step_axis"_a, "carriers"_a,
           "streams"_a.none(), "receipt"_a.none(), "env_ids"_a.none(), "priority"_a.none(),
           "paced"_a, "want_ids"_a, "as_torch"_a)
      .def("sample", &Kernel::sample, "reader"_a, "places"_a.none(), "count"_a, "beta"_a,
           "one_pass"_a, "paced"_a, "want_info"_a, "as_torch"_a, "out"_a.none())
      .def("extent", [](const Kernel& self) { return self.ring.length(); })
      .def("masses",
           [](const Kernel& self) {
             const Tree* tree = self.tree();
             return tree ? std::array<double, 2>{tree->total(), tree->least_mass()}
                         : std::array{0.0, 0.0};
           })
      .def("short_of_frames",
           [](const Kernel& self) {
             const Ring& ring = self.ring;
             const i64 evicted = ring.evicted(), cursor = ring.control->cursor.load() & kIdMask;
             return evicted > std::max<i64>(ring.floor(), cursor - ring.capacity);
           })
      .def_rw("on_disk", &Kernel::on_disk)
      .def("read", &Kernel::read)
      .def("latest", &Kernel::latest)
      .def("update_priority", &Kernel::update_priority, "targets"_a.none(), "by_slot"_a,
           "priority"_a.none())
      .def("update", &Kernel::update, "targets"_a.none(), "by_slot"_a, "places"_a, "leaves"_a,
           "carriers"_a)
      .def("clear", &Kernel::clear)
      .def("export_slots", &Kernel::export_slots)
      .def("restore", &Kernel::restore)
      .def("audit", &Kernel::audit)
      .def("raise_head", [](Kernel& self, i64 head) { raise_to(self.ring.control->head, head); })
      .def("stuck_slots", &Kernel::stuck_slots)
      .def("skip_streams",
           [](Kernel& self, i64 count) { raise_to(self.ring.control->stream_count, count); })
      .def("end_load", [](Kernel& self,
                          i64 end) { self.ring.control->load_end.compare_exchange_strong(end, 0); })
      .def("swap_opened",
           [](Kernel& self, u64 expected, u64 value) {
             return self.ring.control->opened.compare_exchange_strong(expected, value);
           })
      .def("cut", &Kernel::cut, "streams"_a, "env_ids"_a.none())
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
           [](Kernel& self, bool writer) { return flow::arm(self.ring.control->bells[writer]); })
      .def("sleep",
           [](Kernel& self, bool writer, u32 ticket, double timeout_s) {
             const LongWork work;
             os::sleep_on(self.ring.control->bells[writer].rings, ticket, timeout_s);
           })
      .def("wake_everyone", [](Kernel& self) { flow::wake_everyone(self.ring); })
      .def_rw("joined", &Kernel::joined)
      .def_rw("left", &Kernel::left);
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
  bind_word<&Control::update_count>(kernel, "update_count");
  bind_word<&Control::balance>(kernel, "balance");
  bind_word<&Control::clients_used>(kernel, "clients_used");
  bind_word<&Control::aged_rows>(kernel, "aged_rows");
  bind_word<&Control::age_sum>(kernel, "age_sum");
  bind_word<&Control::dropped>(kernel, "dropped");
}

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
      .def("unpack", &Codec::unpack)
      .def("interleave", &Codec::interleave);
  module.def("deal", &deal_places);
}

void bind_translation(nb::module_& module) {
  nb::class_<Translation>(module, "Translation")
      .def(nb::init<std::vector<std::array<i64, 3>>, std::vector<size_t>, double, double>())
      .def("new_id", &Translation::new_id);
  module.attr("RECORD_BYTES") = sizeof(Record);
}

void bind_statuses(nb::module_& module) {
  const std::pair<const char*, Status> statuses[] = {
      {"CLOSED", kClosed},          {"FINISHED", kFinished},
      {"FORKED", kForked},          {"HELD_BACK", kHeldBack},
      {"TOO_FEW", kTooFew},         {"STARVED", kStarved},
      {"CONTENDED", kContended},    {"NO_MASS", kNoMass},
      {"UNLINKED", kUnlinked},      {"MISMATCH", kMismatch},
      {"BAD_STREAMS", kBadStreams}, {"BAD_PRIORITY", kBadPriority},
      {"NO_SUCH_ROW", kNoSuchRow},  {"FULL", kFull},
      {"TOO_LARGE", kTooLarge}};
  for (const auto& [name, status] : statuses) module.attr(name) = static_cast<int>(status);
}

}  // namespace
}  // namespace rb

NB_MODULE(_native, module) {
  using namespace rb;
  nb::set_leak_warnings(false);  // Daemon threads and module globals may hold tables at exit.
  module.attr("MAX_CLIENTS") = kMaxClients;
  module.def("use_torch", &use_torch);
  module.def("reserve", &os::reserve, nb::call_guard<LongWork>());
  module.def("tree_bytes", &Tree::bytes_for);
  module.def("frames_bytes", &FrameRing::bytes_for);
  module.def("queue_bytes", &Queue::bytes_for);
  nb::class_<Structure>(module, "Structure")
      .def(nb::init<nb::handle>(), "spec"_a.none())
      .def("flatten", &Structure::flatten, "tree"_a.none(), "tensordict"_a.none())
      .def("build", &Structure::build, "leaves"_a, "wrap"_a.none(), "shape"_a.none());
  bind_streams(module);
  bind_receipt(module);
  bind_codec(module);
  bind_translation(module);
  bind_statuses(module);
  bind_reader(module);
  bind_kernel(module);
}
